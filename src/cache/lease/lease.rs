//! A lease: the right to fill one key. It is held in Redis, so that it counts across the fleet.
//!
//! Invariant: every invalidation removes the lease, and a value is stored only while it stands. So
//! a value from before a change cannot be stored after it.

use std::time::Duration;

use bytes::Bytes;

/// A lease outlives its load's deadline by this much, to cover the fill.
pub const LEASE_MARGIN: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq)]
pub struct Lease {
    pub token: Bytes,
    /// Of the value that a refresh replaces; empty for a miss.
    pub digest: Bytes,
}

impl Lease {
    /// Whether this is a refresh, and storing `found` would change what readers get.
    pub fn would_replace(&self, found: Option<&[u8]>) -> bool {
        let is_the_same =
            |value| sha1_smol::Sha1::from(value).hexdigest().as_bytes() == self.digest;
        !self.digest.is_empty() && !found.is_some_and(is_the_same)
    }
}

#[derive(Debug, PartialEq)]
pub enum Claim {
    Granted(Lease),
    HeldElsewhere,
    /// The value has appeared.
    Value(Bytes),
    /// Another sidecar has just found no row.
    Absent,
    /// The key holds something that is not a string.
    Occupied,
}

#[derive(Clone)]
pub enum Settlement {
    Value(Bytes, Option<Duration>),
    Absent,
    Release,
}

#[derive(Debug, PartialEq)]
pub enum Settled {
    Stored,
    /// The lease still stood, but Redis had no room.
    NotStored,
    Refused,
}
