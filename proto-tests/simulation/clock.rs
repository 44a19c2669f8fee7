//! Virtual time. Invariant: no two readings are the same, so they show what came first.

use std::cell::Cell;
use std::time::{Duration, Instant};

pub struct Clock {
    pub began: Instant,
    last: Cell<Instant>,
}

impl Clock {
    /// It needs a runtime whose time is paused.
    pub fn new() -> Self {
        let began = tokio::time::Instant::now().into_std();
        Self { began, last: Cell::new(began) }
    }

    pub fn now(&self) -> Instant {
        self.last.update(|last| {
            (last + Duration::from_nanos(1)).max(tokio::time::Instant::now().into_std())
        });
        self.last.get()
    }
}

pub fn milliseconds(range: std::ops::Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range))
}
