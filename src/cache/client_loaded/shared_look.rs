//! One look at a key and its lease, which all of this sidecar's waiters share.
//!
//! Invariant: a lease that it was granted goes to one of them at most.

use std::sync::atomic::AtomicBool;
use std::time::Instant;

use crate::cache::load::scheduler::Refusal;
use crate::cache::read::answer::StoredValue;

pub struct SharedLook {
    pub outcome: LookOutcome,
    /// It was still true at this time, or later.
    pub as_of: Instant,
}

pub enum LookOutcome {
    Value(StoredValue),
    Granted {
        until: Instant,
        is_unclaimed: AtomicBool,
    },
    Held {
        until: Instant,
    },
    /// Waiting is no use.
    Pass,
}

impl From<Refusal> for SharedLook {
    fn from(_: Refusal) -> Self {
        Self { outcome: LookOutcome::Pass, as_of: Instant::now() }
    }
}
