//! What a read can come to. Invariant: nothing here depends on which command asked, or on its
//! protocol.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bytes::Bytes;

use super::slow_reads::Waits;
use crate::cache::load::scheduler::Refusal;
use crate::cache::routes::route::Route;
use crate::key::Invalid;

/// A value as Redis stores it. Clones share it.
#[derive(Clone)]
pub struct StoredValue(Arc<(Bytes, OnceLock<Bytes>)>);

impl StoredValue {
    pub fn new(bytes: Bytes) -> Self {
        Self(Arc::new((bytes, OnceLock::new())))
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0.0
    }

    /// It is encoded once, however many readers waited for it.
    pub fn encoded(&self, encode: impl FnOnce(&[u8]) -> Bytes) -> Bytes {
        self.0.1.get_or_init(|| encode(self.bytes())).clone()
    }
}

#[derive(Clone)]
pub enum Answer {
    Value(StoredValue),
    Absent,
    Failed(Refusal),
}

/// An answer after the route's `absent`, `invalid`, `stale_for` and `fallback` have had their say.
#[derive(Clone)]
pub enum ReadReply {
    Value(StoredValue),
    Nil,
    InvalidKey(Invalid),
    TryAgain(Refusal),
}

/// How one load of a key ended.
pub struct LoadResult {
    pub answer: Answer,
    /// The answer was still true at this time, or later.
    pub as_of: Instant,
    /// When this sidecar's query for it began, if it made one.
    pub queried_at: Option<Instant>,
    /// Redis had it at the first look, so there was nothing to wait for.
    pub was_cached: bool,
    pub waits: Waits,
    /// Set if this sidecar ran the query or got the lease, until one waiter has claimed that.
    is_unclaimed: AtomicBool,
}

impl LoadResult {
    pub fn new(answer: Answer, as_of: Instant, did_the_work: bool) -> Self {
        Self {
            answer,
            as_of,
            queried_at: None,
            was_cached: false,
            waits: Waits::default(),
            is_unclaimed: AtomicBool::new(did_the_work),
        }
    }

    pub fn failed(refusal: Refusal, now: Instant) -> Self {
        Self::new(Answer::Failed(refusal), now, false)
    }

    /// A reader who joined the load too late for this must wait for the next.
    pub fn is_good_for(&self, asked_at: Instant) -> bool {
        self.as_of >= asked_at
    }

    /// Whether it says "no such row" by a query that may have missed a commit from before the read.
    pub fn is_unconfirmed(&self, route: &Route, asked_at: Instant) -> bool {
        matches!(self.answer, Answer::Absent)
            && self.queried_at < Some(asked_at)
            && route.confirms_absence()
    }

    pub fn queried(self, at: Instant) -> Self {
        Self { queried_at: Some(at), ..self }
    }

    /// True for one waiter at most.
    pub fn claim_work(&self) -> bool {
        self.is_unclaimed.swap(false, SeqCst)
    }
}

impl From<Refusal> for LoadResult {
    fn from(refusal: Refusal) -> Self {
        Self::failed(refusal, Instant::now())
    }
}
