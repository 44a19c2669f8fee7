//! Decides which nodes a command goes to.
//!
//! Invariant: a command is split only where Redis promises nothing across its keys that the
//! split would break, `MSET`'s atomicity aside. The rest get Redis's own `CROSSSLOT`.

use std::sync::Arc;

use bytes::Bytes;

use super::dispatcher::NodeRequest;
use super::merge::{Merge, ScanPlace};
use super::standalone::NO_CLUSTER;
use crate::proxy::command::{ClusterRule, Command};
use crate::redis::{Map, Node, Spec, Spread, key_slot};
use crate::resp::{self, Request};

pub fn request_slots(command: Command, spec: Option<&Spec>, request: &Request) -> Vec<u16> {
    match spec {
        Some(spec) => spec.keys(request).iter().map(|key| key_slot(key.name)).collect(),
        None if let Command::Read(op) = command => op.keys(request).map(key_slot).collect(),
        None => Vec::new(),
    }
}

/// The reply to a command that cannot work through a sidecar on Cluster.
pub fn cluster_refusal(rule: Option<ClusterRule>) -> Option<Bytes> {
    match rule? {
        ClusterRule::KeyspaceEvents => Some(resp::error(
            "ERR",
            "each node of a Redis Cluster announces only its own keys; subscribe on each node",
        )),
        ClusterRule::Hidden => Some(NO_CLUSTER),
        ClusterRule::OfOneNode => Some(resp::error(
            "ERR",
            "this command speaks of one node, and cannot work on Redis Cluster; connect to that node",
        )),
        _ => None,
    }
}

/// Whether the command, outside a transaction, would go to more than one node.
pub fn spans_nodes(rule: Option<ClusterRule>, spec: Option<&Spec>) -> bool {
    match rule {
        Some(ClusterRule::AnyNode) => false,
        Some(ClusterRule::Scan) => true,
        _ => spec.is_some_and(|spec| spec.spread.is_some()),
    }
}

pub fn split_by_node(
    map: &Map,
    rule: Option<ClusterRule>,
    spec: Option<&Spec>,
    slots: &[u16],
    request: &Request,
) -> (Vec<NodeRequest>, Merge) {
    let at_slot = |slot: Option<u16>, request: Request| NodeRequest {
        node: map.node(slot).cloned(),
        slot,
        request,
    };
    let at_node = |node: &Arc<Node>, request: Request| NodeRequest {
        node: Ok(node.clone()),
        slot: None,
        request,
    };
    let whole = |merge: Merge| (vec![at_slot(slots.first().copied(), request.clone())], merge);
    let everywhere = |merge: Merge| {
        (map.nodes.iter().map(|node| at_node(node, request.clone())).collect(), merge)
    };
    let split = |width: usize, spread: Spread| {
        let words: Vec<_> = request.words().collect();
        let part = |(share, slot): (&[&[u8]], &u16)| {
            at_slot(Some(*slot), Request::new(&[&words[..1], share].concat()))
        };
        (words[1..].chunks(width).zip(slots).map(part).collect(), Merge::Spread(spread))
    };
    let spans_slots = slots.iter().any(|slot| *slot != slots[0]);
    match rule {
        _ if map.nodes.is_empty() => whole(Merge::Only),
        Some(ClusterRule::SplitAndList) if spans_slots => split(1, Spread::Concatenated),
        Some(ClusterRule::SplitAndSum) if spans_slots => split(1, Spread::Sum),
        Some(ClusterRule::SplitPairs) if spans_slots => split(2, Spread::AllSucceeded),
        Some(ClusterRule::AnyNode) => whole(Merge::Only),
        Some(ClusterRule::Info) => whole(Merge::Info),
        Some(ClusterRule::RandomKey) => everywhere(Merge::AnyValue),
        Some(ClusterRule::EveryNode) => everywhere(Merge::Spread(Spread::AllSucceeded)),
        Some(ClusterRule::Scan) => {
            let cursor =
                str::from_utf8(request.word(1)).ok().and_then(|text| text.parse::<u64>().ok());
            let Some(cursor) = cursor else { return whole(Merge::Only) };
            let (place, inner) = ScanPlace::find(map, cursor);
            let inner = inner.to_string();
            let words: Vec<_> = [request.word(0), inner.as_bytes()]
                .into_iter()
                .chain(request.words().skip(2))
                .collect();
            (vec![at_node(&map.nodes[place.node], Request::new(&words))], Merge::Scan(place))
        }
        _ => spec
            .and_then(|spec| spec.spread)
            .map_or_else(|| whole(Merge::Only), |spread| everywhere(Merge::Spread(spread))),
    }
}
