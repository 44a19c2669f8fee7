//! The commands that are read through: where their keys are, and how their replies are made.
//!
//! Invariant: a read is made of one part for each key, which is what Redis says of that key alone.

use bytes::Bytes;

use super::hash_read::HashRead;
use crate::cache::ReadReply;
use crate::config::{RouteConfig, ValueType};
use crate::resp::{self, Protocol, Request};

const ONE: &[u8] = b":1\r\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReadOp {
    Get,
    Mget,
    Hash(HashRead),
    Exists,
    Getex,
}

impl ReadOp {
    /// Whether snowshed could make its reply. That may take some work to tell.
    #[inline]
    pub fn is_answerable(self, request: &Request) -> bool {
        self != Self::Hash(HashRead::Scan) || HashRead::has_known_pattern(request)
    }

    #[inline]
    pub fn loads(self, route: &RouteConfig) -> bool {
        match self {
            Self::Get | Self::Mget => route.value_type() == ValueType::String,
            Self::Hash(_) => route.redis_type() != Some(ValueType::String),
            Self::Exists if !route.kind.is_sql() => route.kind.is_guarded(),
            Self::Getex if !route.kind.is_sql() => route.value_type() == ValueType::String,
            Self::Exists => route.kind.loading().also_load.exists,
            Self::Getex => route.kind.loading().also_load.getex,
        }
    }

    #[inline]
    pub fn keys(self, request: &Request) -> impl Iterator<Item = &[u8]> {
        request.words().skip(1).take(if self.is_for_one_key() { 1 } else { usize::MAX })
    }

    #[inline]
    pub fn is_for_one_key(self) -> bool {
        !matches!(self, Self::Mget | Self::Exists)
    }

    /// Whether it is the command with which a login's access is proved.
    pub fn is_probed(self) -> bool {
        matches!(self, Self::Get | Self::Hash(HashRead::All))
    }

    /// Each key's part of a reply. None for an error, `QUEUED`, or the sum that `EXISTS` gives.
    #[inline]
    pub fn split(self, frame: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
        let (one, many) = match self {
            Self::Mget | Self::Exists => (None, Some(resp::elements(frame)?)),
            _ => (Some((!matches!(frame, [b'-' | b'!' | b'+', ..])).then_some(frame)?), None),
        };
        Some(one.into_iter().chain(many.into_iter().flatten()))
    }

    #[inline]
    pub fn is_hit(self, part: &[u8]) -> bool {
        match self {
            Self::Hash(read) => read.is_hit(part),
            Self::Exists => part == ONE,
            _ => matches!(part, [b'$', b'0'..=b'9', ..]),
        }
    }

    /// A request whose reply is the part for `key`.
    pub fn request_for(self, request: &Request, key: &[u8]) -> Request {
        match self {
            Self::Mget => Request::new(&[b"GET", key]),
            Self::Exists => Request::new(&[b"EXISTS", key]),
            _ => {
                let mut words: Vec<_> = request.words().collect();
                words[1] = key;
                Request::new(&words)
            }
        }
    }

    /// One key's part.
    pub fn encode(self, request: &Request, reply: ReadReply, protocol: Protocol) -> Bytes {
        match (self, reply) {
            (_, ReadReply::InvalidKey(invalid)) => resp::error("ERR", invalid),
            (_, ReadReply::TryAgain(refusal)) => resp::error("TRYAGAIN", refusal),
            (Self::Hash(read), ReadReply::Value(row)) => {
                read.answer(request, row.bytes(), protocol)
            }
            (Self::Hash(read), ReadReply::Nil) => read.answer(request, b"", protocol),
            (Self::Exists, reply) => resp::number(matches!(reply, ReadReply::Value(_)).into()),
            (_, ReadReply::Value(value)) => value.encoded(resp::bulk),
            (_, ReadReply::Nil) => protocol.nil(),
        }
    }

    /// `MGET` has no way to fail one key, and clients would take an error in its place for a value.
    pub fn join(self, parts: &[Bytes]) -> Bytes {
        match (self, parts, parts.iter().find(|part| resp::is_error(part))) {
            (_, _, Some(error)) => error.clone(),
            (Self::Exists, ..) => resp::number(parts.iter().filter(|it| *it == ONE).count() as i64),
            (_, [whole], _) if self.is_for_one_key() => whole.clone(),
            _ => resp::array(parts),
        }
    }
}
