//! Joins several nodes' replies into the one that a single Redis would give.
//! Invariant: unless one success is all that the command asks, any error is the whole reply.

use bytes::Bytes;

use super::standalone::as_standalone_info;
use crate::redis::{Map, Spread, key_slot};
use crate::resp;

/// A `SCAN` cursor is a node's own, followed by bits for the node's name and its place in the map.
const PLACES: u64 = 1 << 10;
const NAMES: u64 = 1 << 8;

/// Where a `SCAN` stands.
#[derive(Clone, Copy)]
pub struct ScanPlace {
    pub node: usize,
    nodes: usize,
    name: u64,
}

impl ScanPlace {
    /// Gives the node's own cursor too. Another node's would skip keys, so it starts again then.
    pub fn find(map: &Map, cursor: u64) -> (Self, u64) {
        let node = ((cursor % PLACES) as usize).min(map.nodes.len() - 1);
        let name = u64::from(key_slot(map.nodes[node].address.to_string().as_bytes())) % NAMES;
        let own = if cursor / PLACES % NAMES == name { cursor / PLACES / NAMES } else { 0 };
        (Self { node, nodes: map.nodes.len(), name }, own)
    }
}

#[derive(Clone, Copy)]
pub enum Merge {
    /// There is one reply.
    Only,
    Spread(Spread),
    AnyValue,
    Info,
    Scan(ScanPlace),
}

impl Merge {
    pub fn apply(self, mut parts: Vec<Bytes>) -> Bytes {
        let position = |wanted: fn(&[u8]) -> bool| parts.iter().position(|part| wanted(part));
        let chosen = match (self, position(resp::is_error)) {
            (Self::Spread(Spread::OneSucceeded), _) => {
                position(|part| !resp::is_error(part)).unwrap_or(0)
            }
            (_, Some(error)) => error,
            (Self::Only | Self::Spread(Spread::AllSucceeded), _) => 0,
            (Self::AnyValue, _) => {
                fastrand::shuffle(&mut parts);
                parts.iter().position(|part| !resp::is_nil(part)).unwrap_or(0)
            }
            (Self::Info, _) => return as_standalone_info(parts.swap_remove(0)),
            (Self::Spread(Spread::Sum), _) => {
                return format!(":{}\r\n", parts.iter().map(|part| number(part)).sum::<i64>())
                    .into();
            }
            (Self::Spread(Spread::Concatenated), _) => {
                return resp::array(&parts.iter().flat_map(|part| items(part)).collect::<Vec<_>>());
            }
            (Self::Spread(Spread::And), _) => {
                let and = |all: Vec<&'_ [u8]>, next: Vec<&'_ [u8]>| {
                    all.iter().zip(next).map(|(a, b)| number(a).min(number(b))).map(bit).collect()
                };
                return resp::array(
                    &parts.iter().map(|part| items(part)).reduce(and).unwrap_or_default(),
                );
            }
            (Self::Scan(place), _) => {
                return scan(&parts[0], place)
                    .unwrap_or_else(|| resp::error("ERR", "a node's cursor is too large"));
            }
        };
        parts.swap_remove(chosen)
    }
}

fn items(frame: &[u8]) -> Vec<&[u8]> {
    resp::elements(frame).into_iter().flatten().collect()
}

fn number(frame: &[u8]) -> i64 {
    resp::integer(frame[1..].trim_ascii_end()).unwrap_or(0)
}

fn bit(number: i64) -> &'static [u8] {
    if number == 0 { b":0\r\n" } else { b":1\r\n" }
}

fn scan(reply: &[u8], ScanPlace { node, nodes, name }: ScanPlace) -> Option<Bytes> {
    let [cursor, keys] = items(reply)[..] else { return None };
    let next = match str::from_utf8(resp::bulk_body(cursor)?).ok()?.parse::<u64>().ok()? {
        0 => ((node + 1) % nodes) as u64,
        cursor => cursor.checked_mul(PLACES * NAMES)? + name * PLACES + node as u64,
    };
    Some(resp::array(&[&resp::bulk(next.to_string().as_bytes())[..], keys]))
}
