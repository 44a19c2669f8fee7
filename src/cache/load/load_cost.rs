//! What loads hold in memory between their query and their fill, and how long that query runs.
//!
//! Invariant: a value's bytes count from when Postgres gives it until its `LoadCost` is dropped.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// Past this, routes with large values start no query.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct LoadsInFlight {
    bytes: AtomicUsize,
    /// Says that the scheduler may have a query to start.
    pub news: Notify,
}

pub struct LoadCost {
    all: Arc<LoadsInFlight>,
    bytes: AtomicUsize,
    queried_at: OnceLock<Instant>,
}

impl LoadsInFlight {
    pub fn is_full(&self) -> bool {
        self.bytes.load(SeqCst) > MOST_BYTES
    }
}

impl LoadCost {
    pub fn new(all: &Arc<LoadsInFlight>) -> Arc<Self> {
        Arc::new(Self { all: all.clone(), bytes: 0.into(), queried_at: OnceLock::new() })
    }

    pub fn hold(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, SeqCst);
        self.all.bytes.fetch_add(bytes, SeqCst);
    }

    pub fn begin_query(&self, now: Instant) {
        self.queried_at.get_or_init(|| now);
    }

    /// Since its first query began, which may not have ended.
    pub fn query_time(&self) -> Duration {
        self.queried_at.get().map_or(Duration::ZERO, Instant::elapsed)
    }
}

impl Drop for LoadCost {
    fn drop(&mut self) {
        if self.all.bytes.fetch_sub(*self.bytes.get_mut(), SeqCst) > MOST_BYTES {
            self.all.news.notify_one();
        }
    }
}
