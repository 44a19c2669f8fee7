//! How much of Redis's memory one route's misses may take until their fills come. It does no I/O and
//! reads no clock.
//!
//! Invariant: the records of misses that no fill answers come to at most twice `MOST_BYTES`.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const MOST_BYTES: f64 = 1024.0 * 1024.0;

/// A record and a lease, beside the key in the name of each.
const OVERHEAD: usize = 420;

pub struct RecordAllowance {
    build_timeout: Duration,
    /// The bytes in use, and when that was.
    used: Mutex<Option<(f64, Instant)>>,
}

impl RecordAllowance {
    pub fn new(build_timeout: Duration) -> Self {
        Self { build_timeout, used: Mutex::default() }
    }

    pub fn has_room(&self, now: Instant) -> bool {
        self.add(0.0, now) < MOST_BYTES
    }

    pub fn take(&self, key: &[u8], now: Instant) {
        self.add(size(key), now);
    }

    pub fn give_back(&self, key: &[u8], now: Instant) {
        self.add(-size(key), now);
    }

    /// Records expire, so what is in use drains away, and the faster the more there is.
    fn add(&self, bytes: f64, now: Instant) -> f64 {
        let mut used = self.used.lock();
        let (before, at) = used.unwrap_or((0.0, now));
        let left = before * (-(now - at).div_duration_f64(self.build_timeout)).exp();
        used.insert(((left + bytes).max(0.0), now.max(at))).0
    }
}

fn size(key: &[u8]) -> f64 {
    (2 * key.len() + OVERHEAD) as f64
}
