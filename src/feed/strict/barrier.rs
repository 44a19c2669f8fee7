//! Decides when a strict read may go to Redis, and any read may be told "no such row": once this
//! sidecar has applied every commit made before the read arrived. It does no I/O and reads no clock.
//!
//! Invariant: a probe of Postgres's position serves only reads that arrived before it was sent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::SetOnce;

/// After this, asking Postgres is quicker than waiting for the feed.
pub const LONGEST_BARRIER_WAIT: Duration = Duration::from_millis(500);

/// The outcome of one probe.
#[derive(Clone, Copy)]
pub struct BarrierResult {
    probed_at: Instant,
    /// The era of Redis in which the feed reached the probe's position, if it did in time.
    pub era: Option<u64>,
}

impl BarrierResult {
    pub fn failed(now: Instant) -> Self {
        Self { probed_at: now, era: None }
    }

    #[inline]
    pub fn covers(&self, arrived_at: Instant) -> bool {
        arrived_at < self.probed_at
    }
}

/// What the reads that share a probe wait on.
pub type SharedProbe = Arc<SetOnce<BarrierResult>>;

pub struct Probe {
    waiters: SharedProbe,
    sent_at: Instant,
}

#[derive(Default)]
pub struct Barrier {
    next: Option<SharedProbe>,
    /// The last that was sent, and when.
    latest: Option<(SharedProbe, Instant)>,
    /// Probes whose position has yet to be applied, oldest first.
    waiting: VecDeque<(u64, Probe)>,
    /// The last position applied, and the era of Redis in which that holds.
    applied: Option<(u64, u64)>,
}

impl Barrier {
    /// Joins the probe that is sent next.
    pub fn join(&mut self) -> SharedProbe {
        self.next.get_or_insert_default().clone()
    }

    /// Joins the last probe instead, if that was sent after this time.
    pub fn join_since(&mut self, arrived_at: Instant) -> SharedProbe {
        match &self.latest {
            Some((probe, sent_at)) if arrived_at < *sent_at => probe.clone(),
            _ => self.join(),
        }
    }

    /// The probe to send now, if anyone wants one.
    pub fn begin_probe(&mut self, now: Instant) -> Option<Probe> {
        let waiters = self.next.take()?;
        self.latest = Some((waiters.clone(), now));
        Some(Probe { waiters, sent_at: now })
    }

    /// `position` is where Postgres's log ended, unless the probe failed.
    pub fn end_probe(&mut self, probe: Probe, position: Option<u64>, now: Instant) {
        match position {
            Some(position) => self.waiting.push_back((position, probe)),
            None => probe.answer(None),
        }
        self.release(now);
    }

    pub(super) fn set_applied(&mut self, applied: Option<(u64, u64)>) {
        self.applied = applied;
    }

    /// The position that has been waited for longest, and since when.
    pub fn oldest_waiting(&self) -> Option<(u64, Instant)> {
        self.waiting.front().map(|(position, probe)| (*position, probe.sent_at))
    }

    /// Answers the probes whose position has been applied, or that have waited too long.
    pub fn release(&mut self, now: Instant) {
        let era_of = |position: u64| {
            self.applied.filter(|(applied, _)| position <= *applied).map(|(_, era)| era)
        };
        let is_over = |(position, probe): &mut (u64, Probe)| {
            era_of(*position).is_some() || now - probe.sent_at > LONGEST_BARRIER_WAIT
        };
        while let Some((position, probe)) = self.waiting.pop_front_if(is_over) {
            probe.answer(era_of(position));
        }
    }
}

impl Probe {
    fn answer(self, era: Option<u64>) {
        self.waiters.set(BarrierResult { probed_at: self.sent_at, era }).ok();
    }
}
