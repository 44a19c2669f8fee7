//! Which of a route's keys have changed within `build_timeout`, as the stream tells it. It does no
//! I/O and reads no clock.
//!
//! Invariant: in any doubt, a key has changed: before the first heartbeat, after a purge or a gap,
//! while heartbeats are missing, and when there are too many changes to remember.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::recent_keys::RecentKeys;

/// How long a heartbeat shows that the follower is up to date.
const UP_TO_DATE_FOR: Duration = Duration::from_millis(1500);
/// Redis itself remembers a change for this long, which covers a follower that is up to date.
pub const CHANGE_IN_REDIS: Duration = Duration::from_secs(3);

pub struct RecentChanges {
    build_timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    keys: RecentKeys<()>,
    /// The keys that have just been stored as unchanged, by fills that answered no miss.
    unasked_fills: RecentKeys<()>,
    everything_until: Option<Instant>,
    /// That of the last heartbeat.
    epoch: Option<u32>,
    up_to_date_until: Option<Instant>,
}

impl RecentChanges {
    pub fn new(build_timeout: Duration) -> Self {
        Self { build_timeout, state: Mutex::default() }
    }

    pub fn includes(&self, key: &[u8], now: Instant) -> bool {
        let mut state = self.state.lock();
        Some(now) >= state.up_to_date_until
            || Some(now) < state.everything_until
            || state.keys.may_have_forgotten(now)
            || state.keys.get(key, now).is_some()
    }

    /// `age` is how long ago it happened. Gives whether a fill may have overtaken the news of it.
    pub fn note(&self, key: &[u8], age: Duration, now: Instant) -> bool {
        let mut state = self.state.lock();
        state.keys.insert(key, (), self.end(age, now), now);
        state.unasked_fills.remove(key, now).is_some()
    }

    /// In a bulk of changes Redis keeps no record of each, so a fill that answers no miss can pass
    /// there. Gives whether the news of a change has come since it was sent.
    pub fn note_unasked_fill(&self, key: &[u8], now: Instant) -> bool {
        let mut state = self.state.lock();
        state.unasked_fills.insert(key, (), now + UP_TO_DATE_FOR, now);
        state.keys.get(key, now).is_some()
    }

    pub fn note_everything(&self, age: Duration, now: Instant) {
        let mut state = self.state.lock();
        state.everything_until = state.everything_until.max(Some(self.end(age, now)));
    }

    /// A heartbeat gave the route this epoch.
    pub fn note_epoch(&self, epoch: Option<u32>, age: Duration, now: Instant) {
        let earlier = std::mem::replace(&mut self.state.lock().epoch, epoch);
        if epoch.is_none() || epoch != earlier {
            self.note_everything(age, now);
        }
    }

    pub fn note_up_to_date(&self, as_of: Instant) {
        self.state.lock().up_to_date_until = Some(as_of + UP_TO_DATE_FOR);
    }

    fn end(&self, age: Duration, now: Instant) -> Instant {
        now + self.build_timeout.saturating_sub(age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn a_key_has_changed_unless_the_stream_shows_otherwise() {
        let (changes, now) = (RecentChanges::new(TIMEOUT), Instant::now());
        let changed = |at| [b"a", b"b"].map(|key| changes.includes(key, at));
        changes.note_epoch(Some(1), TIMEOUT, now);
        changes.note(b"a", Duration::ZERO, now);
        assert_eq!(changed(now), [true, true]);
        changes.note_up_to_date(now);
        assert_eq!((changed(now), changed(now + UP_TO_DATE_FOR)), ([true, false], [true, true]));
        changes.note_epoch(Some(2), Duration::ZERO, now);
        assert_eq!(changed(now), [true, true]);
        changes.note_up_to_date(now + TIMEOUT);
        assert_eq!(changed(now + TIMEOUT), [false, false]);
    }

    #[test]
    fn every_key_has_changed_once_there_are_too_many_to_remember() {
        let (changes, now) = (RecentChanges::new(TIMEOUT), Instant::now());
        changes.note_up_to_date(now);
        (0..250_000_u32).for_each(|key| _ = changes.note(&key.to_be_bytes(), Duration::ZERO, now));
        assert!(changes.includes(b"other", now));
    }
}
