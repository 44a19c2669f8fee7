//! A client's write to one client-loaded key, and what becomes of it.
//!
//! Invariant: the names here are those that `lua/fill.lua` knows.

use std::time::Duration;

use bytes::Bytes;

use super::open_misses::OwnMisses;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Set,
    /// It stores only if there is no value.
    Add,
    /// It may store, or store a part, as `SET ... XX` and `HSET` do.
    SetIf,
    /// It changes the TTL, and not the value.
    Expire,
    Delete,
    /// It may write anything, or nothing.
    Other,
}

impl Effect {
    pub fn is_fill(self) -> bool {
        matches!(self, Self::Set | Self::Add | Self::SetIf)
    }
}

#[derive(Clone)]
pub struct Write {
    pub effect: Effect,
    /// None if Redis has carried it out already.
    pub words: Vec<Bytes>,
}

/// What a sidecar knows of a key when a fill arrives.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum KeyHistory {
    Unchanged,
    /// It has changed within `build_timeout`, or may have.
    Changed,
    /// The feed spells it otherwise, and so would never delete it. Or the route is strict, and the
    /// leader does not cover it.
    Unfollowable,
}

/// What the sidecar tells the script that judges one key's writes.
#[derive(Clone, Copy, Debug)]
pub struct FillFacts {
    pub history: KeyHistory,
    /// How long the value may stay, should it be capped.
    pub cap: Duration,
    pub own: OwnMisses,
    pub has_unasked_writes: bool,
    /// Whether it comes on a connection that has had nil for the key.
    pub is_from_reader: bool,
}
