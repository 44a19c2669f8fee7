//! A key's build record, as the scripts in `src/cache/client_loaded/lua/` keep it.
//!
//! Invariant: `proto-tests/scripts_and_model.rs` holds each call here to what the real script does.

use std::time::{Duration, Instant};

use snowshed::cache::{CHANGE_IN_REDIS, KeyHistory, OwnMisses, Route};
use snowshed::metrics::Verdict;

/// A time that has passed is None.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub id: u64,
    fresh: u32,
    stale: u32,
    older: u32,
    older_until: Option<Instant>,
    fresh_until: Option<Instant>,
    stale_until: Option<Instant>,
    uncounted_until: Option<Instant>,
    suspect_until: Option<Instant>,
    changed_until: Option<Instant>,
    cap_until: Option<Instant>,
}

impl Record {
    /// As a script finds it. `id` is for a new one, if it has expired.
    pub fn read(&mut self, route: &Route, id: u64, now: Instant) -> &mut Self {
        if self.deadlines().iter().all(|until| **until <= Some(now)) {
            *self = Self { id, ..Self::default() };
        }
        if self.older > 0 && self.older_until <= Some(now) {
            let until = self.older_until.map(|until| until + route.builds.hold);
            self.suspect_until = self.suspect_until.max(until);
            self.uncounted_until = self.uncounted_until.max(until);
            self.stale -= std::mem::take(&mut self.older);
        }
        if self.stale > 0 && self.stale_until <= Some(now) {
            let until = self.stale_until.map(|until| until + route.builds.hold);
            (self.stale, self.uncounted_until) = (0, self.uncounted_until.max(until));
        }
        if self.fresh_until <= Some(now) {
            self.fresh = 0;
        }
        for until in self.deadlines() {
            until.take_if(|until| *until <= now);
        }
        self
    }

    fn deadlines(&mut self) -> [&mut Option<Instant>; 7] {
        [
            &mut self.older_until,
            &mut self.fresh_until,
            &mut self.stale_until,
            &mut self.uncounted_until,
            &mut self.suspect_until,
            &mut self.changed_until,
            &mut self.cap_until,
        ]
    }

    pub fn add_lost_misses(&mut self, route: &Route, own: OwnMisses, now: Instant) -> &mut Self {
        let lost = own.unrecorded + if self.id == own.record { 0 } else { own.recorded };
        if lost > 0 {
            self.add_stale(lost, Some(now + route.builds.build_timeout));
        }
        self
    }

    fn add_stale(&mut self, misses: u32, until: Option<Instant>) {
        if self.stale > 0 && self.older == 0 {
            (self.older, self.older_until) = (self.stale, self.stale_until);
        }
        (self.stale, self.stale_until) = (self.stale + misses, self.stale_until.max(until));
    }

    pub fn change(&mut self, now: Instant) {
        if self.fresh > 0 {
            self.add_stale(self.fresh, self.fresh_until);
            self.fresh = 0;
        }
        (self.suspect_until, self.cap_until) = (self.uncounted_until, None);
        self.changed_until = Some(now + CHANGE_IN_REDIS);
    }

    pub fn miss(&mut self, route: &Route, now: Instant) -> u64 {
        self.fresh += 1;
        self.fresh_until = Some(now + route.builds.build_timeout);
        self.id
    }

    /// Gives the verdict, and the longest that the value may stay.
    pub fn fill(
        &mut self,
        route: &Route,
        history: KeyHistory,
        now: Instant,
    ) -> (Verdict, Duration) {
        let is_unchanged = history == KeyHistory::Unchanged && self.changed_until.is_none();
        let is_asked_for = self.fresh > 0 || self.uncounted_until.is_some();
        let verdict = match self.stale > 0 || self.suspect_until.is_some() {
            false if is_unchanged => Verdict::Stored,
            false if is_asked_for => Verdict::Capped,
            _ => Verdict::Suspect,
        };
        let open = if self.fresh > 0 { &mut self.fresh } else { &mut self.stale };
        *open = open.saturating_sub(1);
        self.older = self.older.min(self.stale);
        let life = match verdict {
            Verdict::Stored => Duration::from_hours(1),
            Verdict::Capped => route.builds.draw_cap(),
            Verdict::Suspect => Duration::from_secs(u64::from(!route.config.kind.serving().strict)),
        };
        self.cap_until = (verdict != Verdict::Stored).then_some(now + life);
        (verdict, life)
    }
}
