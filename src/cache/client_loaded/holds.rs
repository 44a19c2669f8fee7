//! Decides whether, and for how long, a route's readers wait for one another's builds. It does no
//! I/O and reads no clock.
//!
//! Invariant: nobody waits for longer than `hold`, and a wait that has proved useless is not
//! repeated at once.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::recent_keys::RecentKeys;

/// The slowest build counts for between one and two of these.
const MEMORY: Duration = Duration::from_secs(3600);
/// How long readers pass straight through after a hold has ended empty.
const PASS_FOR: Duration = Duration::from_secs(30);
/// So many nils, over more time than a build takes, show that nobody is building.
const NILS_OF_NO_BUILD: u32 = 4;
const FAILURES_TO_STOP: u8 = 2;
const STOP_FOR: Duration = Duration::from_secs(60);

pub struct Holds {
    longest: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// In this period and the one before.
    slowest_builds: [Option<Duration>; 2],
    period_end: Option<Instant>,
    passed_keys: RecentKeys<()>,
    local_leases: RecentKeys<()>,
    checked_rows: RecentKeys<()>,
    /// The first of each key's nils since its last fill or change, and how many there were.
    unfilled_keys: RecentKeys<(Instant, u32)>,
    /// Since the last fill of any key.
    empty_holds: FailedHolds,
}

/// Stops one kind of hold for a while, once it has failed twice running.
#[derive(Clone, Copy, Default)]
pub struct FailedHolds {
    count: u8,
    last_at: Option<Instant>,
}

impl FailedHolds {
    pub fn allows_another(self, now: Instant) -> bool {
        self.count < FAILURES_TO_STOP || self.last_at.is_some_and(|at| now >= at + STOP_FOR)
    }

    pub fn one_more(self, now: Instant) -> Self {
        Self { count: self.count.saturating_add(1), last_at: Some(now) }
    }
}

impl Holds {
    pub fn new(longest: Duration) -> Self {
        Self { longest, state: Mutex::default() }
    }

    /// How long a build may take before another reader is told to try.
    pub fn patience(&self) -> Duration {
        let slowest = self.state.lock().slowest_builds.into_iter().max().flatten();
        let longest = self.longest.max(Duration::from_millis(1));
        slowest.map_or(longest, |slowest| (slowest * 2).clamp(longest / 4, longest))
    }

    /// `took` is the time since the miss, if that is known.
    pub fn note_fill(&self, key: &[u8], took: Option<Duration>, now: Instant) {
        let mut state = self.state.lock();
        state.passed_keys.remove(key, now);
        state.local_leases.remove(key, now);
        state.unfilled_keys.remove(key, now);
        state.empty_holds = FailedHolds::default();
        if took.is_some() && state.period_end <= Some(now) {
            (state.slowest_builds, state.period_end) =
                ([None, state.slowest_builds[0]], Some(now + MEMORY));
        }
        state.slowest_builds[0] = state.slowest_builds[0].max(took);
    }

    pub fn note_empty_hold(&self, key: &[u8], now: Instant) {
        let mut state = self.state.lock();
        if state.passed_keys.get(key, now).is_none() {
            state.empty_holds = state.empty_holds.one_more(now);
        }
        state.passed_keys.insert(key, (), now + PASS_FOR, now);
    }

    /// The key may now have something to be filled with.
    pub fn note_change(&self, key: &[u8], now: Instant) {
        let mut state = self.state.lock();
        state.passed_keys.remove(key, now);
        state.checked_rows.remove(key, now);
        state.unfilled_keys.remove(key, now);
    }

    /// Counts a nil, and gives whether there is no build of the key that is worth waiting for.
    pub fn note_nil(&self, key: &[u8], now: Instant) -> bool {
        let patience = self.patience();
        let keys = &mut self.state.lock().unfilled_keys;
        let (first, earlier) = keys.remove(key, now).unwrap_or((now, 0));
        keys.insert(key, (first, earlier.saturating_add(1)), now + PASS_FOR, now);
        earlier >= NILS_OF_NO_BUILD && now - first >= patience
    }

    /// False if the key's row has been looked up lately.
    pub fn take_row_check(&self, key: &[u8], now: Instant) -> bool {
        let checked = &mut self.state.lock().checked_rows;
        let is_due = checked.get(key, now).is_none();
        if is_due {
            checked.insert(key, (), now + PASS_FOR, now);
        }
        is_due
    }

    pub fn is_passed(&self, key: &[u8], now: Instant) -> bool {
        let mut state = self.state.lock();
        self.longest.is_zero()
            || !state.empty_holds.allows_another(now)
            || state.passed_keys.get(key, now).is_some()
    }

    /// In place of the lease in Redis. Gives the end of another reader's, if there is one.
    pub fn take_local_lease(&self, key: &[u8], life: Duration, now: Instant) -> Option<Instant> {
        let leases = &mut self.state.lock().local_leases;
        let held_until = leases.get(key, now).map(|(until, ())| until);
        if held_until.is_none() {
            leases.insert(key, (), now + life, now);
        }
        held_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_follows_the_slowest_recent_build() {
        let (holds, now) = (Holds::new(Duration::from_secs(2)), Instant::now());
        let after = |took: u64, hours: u32| {
            holds.note_fill(b"k", Some(Duration::from_millis(took)), now + MEMORY * hours);
            holds.patience().as_millis()
        };
        assert_eq!(holds.patience().as_millis(), 2000);
        let waits = [after(5, 0), after(400, 0), after(5, 1), after(5, 2), after(9000, 2)];
        assert_eq!(waits, [500, 800, 800, 500, 2000]);
    }

    #[test]
    fn a_key_counts_as_unbuilt_after_several_nils_and_a_builds_time_with_no_change() {
        let (holds, now) = (Holds::new(Duration::from_secs(2)), Instant::now());
        let nil = |key: &[u8], seconds| holds.note_nil(key, now + Duration::from_secs(seconds));
        assert_eq!([0; 9].map(|at| nil(b"at once", at)), [false; 9]);
        assert_eq!([0, 9].map(|at| nil(b"seldom", at)), [false; 2]);
        assert!(nil(b"at once", 2));
        holds.note_change(b"at once", now);
        assert!(!nil(b"at once", 3));
    }
}
