//! What this process knows of the builds on one client-loaded route. It does no I/O and reads no
//! clock.
//!
//! Invariant: every part is bounded, and takes no memory until it is used.

use std::time::{Duration, Instant};

use super::habits::Habits;
use super::holds::Holds;
use super::open_misses::OpenMisses;
use super::rebuilds::Rebuilds;
use super::recent_changes::RecentChanges;
use super::record_allowance::RecordAllowance;
use crate::config::{ClientLoader, RouteConfig};

const REFRESH_MARGIN: Duration = Duration::from_millis(500);

pub struct RouteBuilds {
    pub hold: Duration,
    pub build_timeout: Duration,
    pub changes: RecentChanges,
    pub misses: OpenMisses,
    pub holds: Holds,
    pub habits: Habits,
    pub allowance: RecordAllowance,
    pub rebuilds: Rebuilds,
}

impl RouteBuilds {
    pub fn new(config: &RouteConfig) -> Self {
        let usual = (ClientLoader::HOLD, ClientLoader::BUILD_TIMEOUT);
        let (hold, build_timeout) = config.client().map_or(usual, |it| (it.hold, it.build_timeout));
        Self {
            hold,
            build_timeout,
            changes: RecentChanges::new(&config.key, build_timeout),
            misses: OpenMisses::new(build_timeout),
            holds: Holds::new(hold),
            habits: Habits::default(),
            rebuilds: Rebuilds::default(),
            allowance: RecordAllowance::new(build_timeout),
        }
    }

    /// The longest life of a value that was built soon after a change. It ends after the `left` in
    /// which a stale build can, and at random, so that keys which changed together do not expire together.
    pub fn draw_cap(&self, left: Duration) -> Duration {
        (left + self.build_timeout.mul_f64(fastrand::f64() / 5.0)).min(self.build_timeout)
    }

    /// How shortly before a hot key expires one reader is told to rebuild it.
    pub fn refresh_window(&self) -> Duration {
        self.holds.patience() + REFRESH_MARGIN
    }

    /// Gives how many other misses came during its build. None if it answers no miss of ours.
    pub fn note_fill(&self, key: &[u8], now: Instant) -> Option<u32> {
        let was_recorded = self.misses.is_recorded(key, now);
        let closed = self.misses.close(key, now);
        if was_recorded && !self.misses.is_recorded(key, now) {
            self.allowance.give_back(key, now);
        }
        let first = closed.filter(|it| it.fills == 1);
        // An earlier miss may be that of a build which failed.
        self.holds.note_fill(key, closed.map(|it| now - it.last_miss_at), now);
        closed.inspect(|build| self.habits.note_fill(build));
        closed.map(|_| first.map_or(0, |it| it.misses.saturating_sub(1)))
    }
}
