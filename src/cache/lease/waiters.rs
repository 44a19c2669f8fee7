//! Paces the looks at other sidecars' leases.
//!
//! Invariant: however many keys and sidecars wait, their looks cost Redis about the same, and
//! never more than double a wait.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// One look's part of a second, for all of the fleet together.
const PER_LOOK: Duration = Duration::from_micros(100);

#[derive(Default)]
pub struct LeaseWaiters {
    waiting: AtomicUsize,
    pub other_sidecars: AtomicUsize,
}

/// Counts as one who waits, until it is dropped.
pub struct LeaseWaiter<'a>(&'a LeaseWaiters);

impl LeaseWaiters {
    pub fn count(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn join(&self) -> LeaseWaiter<'_> {
        self.waiting.fetch_add(1, Relaxed);
        LeaseWaiter(self)
    }
}

impl LeaseWaiter<'_> {
    /// The time until its next look, which is `usual` unless many wait.
    pub fn pause(&self, usual: Duration, waited: Duration) -> Duration {
        let looks = self.0.waiting.load(Relaxed) * (self.0.other_sidecars.load(Relaxed) + 1);
        usual.max(waited.min(PER_LOOK.saturating_mul(looks.try_into().unwrap_or(u32::MAX))))
    }
}

impl Drop for LeaseWaiter<'_> {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_looks_less_often_but_no_wait_more_than_doubles() {
        let (waiters, ms) = (LeaseWaiters::default(), Duration::from_millis);
        waiters.other_sidecars.store(49, Relaxed);
        let first = waiters.join();
        assert_eq!(first.pause(ms(25), ms(900)), ms(25));
        let crowd: Vec<_> = (1..100).map(|_| waiters.join()).collect();
        assert_eq!([ms(900), ms(40)].map(|waited| first.pause(ms(25), waited)), [ms(500), ms(40)]);
        drop(crowd);
        assert_eq!(first.pause(ms(25), ms(900)), ms(25));
    }
}
