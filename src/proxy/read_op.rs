//! The commands that are read through: where their keys are, and how their replies are made.
//!
//! Invariant: nothing else in a read depends on which command it is.

use bytes::Bytes;

use crate::cache::ReadReply;
use crate::resp::{self, Protocol, Request};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReadOp {
    Get,
    Mget,
}

impl ReadOp {
    #[inline]
    pub fn keys(self, request: &Request) -> impl Iterator<Item = &[u8]> {
        request.words().skip(1)
    }

    /// Whether the whole reply is one key's, so that this process may give it without Redis.
    #[inline]
    pub fn is_for_one_key(self) -> bool {
        self == Self::Get
    }

    /// Each key's part of a reply from Redis. None for an error, or `QUEUED`.
    #[inline]
    pub fn split(self, frame: &[u8]) -> Option<impl Iterator<Item = &[u8]>> {
        let (one, many) = match self {
            Self::Get => (Some(matches!(frame, [b'$' | b'_', ..]).then_some(frame)?), None),
            Self::Mget => (None, Some(resp::elements(frame)?)),
        };
        Some(one.into_iter().chain(many.into_iter().flatten()))
    }

    #[inline]
    pub fn is_hit(self, part: &[u8]) -> bool {
        matches!(part, [b'$', b'0'..=b'9', ..])
    }

    /// A request whose reply is the part for `key`.
    pub fn request_for(self, key: &[u8]) -> Request {
        Request::new(&[b"GET", key])
    }

    /// One key's part.
    pub fn encode(self, reply: ReadReply, protocol: Protocol) -> Bytes {
        match reply {
            ReadReply::Value(value) => value.encoded(resp::bulk),
            ReadReply::Nil => protocol.nil(),
            ReadReply::InvalidKey(invalid) => resp::error("ERR", invalid),
            ReadReply::TryAgain(refusal) => resp::error("TRYAGAIN", refusal),
        }
    }

    /// `MGET` has no way to fail one key, and clients would take an error in its place for a value.
    pub fn join(self, parts: &[Bytes]) -> Bytes {
        match (self, parts, parts.iter().find(|part| resp::is_error(part))) {
            (Self::Get, [whole], _) | (_, _, Some(whole)) => whole.clone(),
            _ => resp::array(parts),
        }
    }
}
