//! The barrier, shared between the workers, the follower and the prober.
//!
//! Invariant: asking whether it holds takes no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::barrier::{Barrier, BarrierResult, LONGEST_BARRIER_WAIT, SharedProbe};

const NO_ERA: u64 = u64::MAX;
/// How often positions are told and read where no strict read has lately waited for one.
pub const UNPROBED_PACE: Duration = Duration::from_millis(20);
/// How long after a probe they are told at once. Without strict routes, only misses of absent rows
/// probe, and one now and then can wait.
const PROMPT_WITH_STRICT_ROUTES: Duration = Duration::from_secs(60);
const PROMPT_OTHERWISE: Duration = Duration::from_secs(2);

pub struct StrictReads {
    pub barrier: Mutex<Barrier>,
    /// Says that a read waits for a probe.
    pub wanted: Notify,
    /// The era of Redis in which the barrier's position holds.
    era: AtomicU64,
    prompt_until: Mutex<Option<Instant>>,
    /// How many other sidecars have lately probed, if that is known.
    other_probers: Mutex<Option<usize>>,
}

impl Default for StrictReads {
    fn default() -> Self {
        Self {
            barrier: Mutex::default(),
            wanted: Notify::new(),
            era: AtomicU64::new(NO_ERA),
            prompt_until: Mutex::default(),
            other_probers: Mutex::default(),
        }
    }
}

impl StrictReads {
    #[inline]
    pub fn holds_in(&self, era: u64) -> bool {
        self.era.load(SeqCst) == era
    }

    pub fn note_probe(&self, has_strict_routes: bool, now: Instant) {
        *self.prompt_until.lock() = Some(
            now + if has_strict_routes { PROMPT_WITH_STRICT_ROUTES } else { PROMPT_OTHERWISE },
        );
    }

    pub fn has_probed_lately(&self, now: Instant) -> bool {
        Some(now) < *self.prompt_until.lock()
    }

    pub fn other_probers(&self) -> Option<usize> {
        *self.other_probers.lock()
    }

    pub fn set_other_probers(&self, count: Option<usize>) {
        *self.other_probers.lock() = count;
    }

    pub fn withdraw(&self) {
        self.era.store(NO_ERA, SeqCst);
        self.barrier.lock().set_applied(None);
    }

    pub fn advance(&self, position: u64, era: u64, now: Instant) {
        let mut barrier = self.barrier.lock();
        self.era.store(era, SeqCst);
        barrier.set_applied(Some((position, era)));
        barrier.release(now);
    }

    /// Waits until everything committed before the call has been applied, if it soon is.
    pub async fn pass(&self) -> BarrierResult {
        let probe = self.barrier.lock().join();
        self.wanted.notify_one();
        Self::result_of(&probe).await
    }

    pub(super) async fn result_of(probe: &SharedProbe) -> BarrierResult {
        let result = tokio::time::timeout(LONGEST_BARRIER_WAIT * 2, probe.wait()).await;
        result.copied().unwrap_or_else(|_| BarrierResult::failed(Instant::now()))
    }
}
