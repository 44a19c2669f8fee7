//! `CLIENT REPLY`. Invariant: it is kept here, so Redis still answers each request.

use super::words::{NameBuffer, option};
use crate::resp::Request;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReplyMode {
    #[default]
    On,
    Skip,
    Off,
}

impl ReplyMode {
    /// Whether the next request goes unanswered.
    #[inline]
    pub fn next(&mut self) -> bool {
        let was = *self;
        if was == Self::Skip {
            *self = Self::On;
        }
        was != Self::On
    }

    pub fn parse(request: &Request) -> Option<Self> {
        match (option(request.word(2), &mut NameBuffer::default()), request.word_count()) {
            (b"on", 3) => Some(Self::On),
            (b"skip", 3) => Some(Self::Skip),
            (b"off", 3) => Some(Self::Off),
            _ => None,
        }
    }
}
