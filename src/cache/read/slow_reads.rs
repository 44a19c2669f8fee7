//! The latest reads that took longer than `slow_read`, and what they waited for.
//!
//! Invariant: it holds a few, each with a short key.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::cache::routes::route::Route;

const KEPT: usize = 16;
const LONGEST_KEY: usize = 200;

#[derive(Clone, Copy, Default)]
pub struct Waits {
    /// For the feed to reach a strict read's position.
    pub barrier: Duration,
    /// For someone else's load or build.
    pub lease: Duration,
    /// For the budget and a connection.
    pub queue: Duration,
    pub query: Duration,
}

impl Waits {
    /// Adds a load's waits, for a reader who was there for the last `span` of it.
    pub fn add_last(&mut self, load: Self, mut span: Duration) {
        let stages = [
            (&mut self.query, load.query),
            (&mut self.queue, load.queue),
            (&mut self.lease, load.lease),
        ];
        for (sum, stage) in stages {
            *sum += stage.min(span);
            span = span.saturating_sub(stage);
        }
    }
}

#[derive(Clone)]
pub struct SlowRead {
    pub route: String,
    pub key: String,
    pub ended_at: Instant,
    pub took: Duration,
    pub waits: Waits,
}

#[derive(Default)]
pub struct SlowReads {
    threshold_microseconds: AtomicU64,
    latest: Mutex<VecDeque<SlowRead>>,
}

impl SlowReads {
    pub fn set_threshold(&self, threshold: Duration) {
        self.threshold_microseconds.store(threshold.as_micros() as u64, Relaxed);
    }

    #[inline]
    pub fn is_slow(&self, took: Duration) -> bool {
        took > Duration::from_micros(self.threshold_microseconds.load(Relaxed))
    }

    #[cold]
    pub fn add(&self, route: &Route, key: &[u8], took: Duration, waits: Waits) {
        let key = key[..key.len().min(LONGEST_KEY)].escape_ascii().to_string();
        let mut latest = self.latest.lock();
        latest.truncate(KEPT - 1);
        latest.push_front(SlowRead {
            route: route.name.clone(),
            key,
            ended_at: Instant::now(),
            took,
            waits,
        });
    }

    /// The newest first.
    pub fn list(&self) -> Vec<SlowRead> {
        self.latest.lock().iter().cloned().collect()
    }
}
