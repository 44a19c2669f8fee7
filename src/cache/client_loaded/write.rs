//! A client's write to one client-loaded key, and what becomes of it.
//!
//! Invariant: the names here are those that `lua/fill.lua` knows.

use bytes::Bytes;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Effect {
    Set,
    /// It stores only if there is no value.
    Add,
    /// It stores only if the present value passes some other test.
    SetIf,
    /// It changes the TTL, and not the value.
    Expire,
    Delete,
    /// It may write anything, and is not taken to answer a miss.
    Other,
}

impl Effect {
    pub fn is_fill(self) -> bool {
        matches!(self, Self::Set | Self::Add | Self::SetIf)
    }

    pub fn name(self) -> &'static str {
        self.into()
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
    /// The feed spells it otherwise, and so would never delete it.
    Unfollowable,
}

impl KeyHistory {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
