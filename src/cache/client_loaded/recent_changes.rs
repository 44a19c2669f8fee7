//! Which of a route's keys have changed within `build_timeout`, as the stream tells it. It does no
//! I/O and reads no clock.
//!
//! Invariant: in any doubt, a key has changed: before the first heartbeat, after a purge or a gap,
//! while heartbeats are missing, and when there are too many changes to remember.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::recent_keys::RecentKeys;

/// How long a heartbeat shows that the follower is up to date.
const UP_TO_DATE_FOR: Duration = Duration::from_millis(1500);
/// Redis itself remembers a change for this long, which covers a follower that is up to date.
pub const CHANGE_IN_REDIS: Duration = Duration::from_secs(3);
const STRIPES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recency {
    /// A build from before its last change can end for this much longer.
    Changed(Duration),
    /// Its value may still be capped, or its cap may just have ended.
    Settling,
    Settled,
}

pub struct RecentChanges {
    build_timeout: Duration,
    state: Mutex<State>,
}

/// Each `until` is when a change will have settled.
#[derive(Default)]
struct State {
    keys: RecentKeys<()>,
    everything_until: Option<Instant>,
    /// That of the last heartbeat.
    epoch: Option<u32>,
    up_to_date_at: Option<Instant>,
    /// Every delete that the leader made before then has been heard of.
    heard_through: Option<Instant>,
    /// By a hash of the key, when a value was last stored as if its key had not changed.
    trusted_writes: Vec<Option<Instant>>,
}

impl RecentChanges {
    pub fn new(build_timeout: Duration) -> Self {
        Self { build_timeout, state: Mutex::default() }
    }

    #[inline]
    pub fn recency(&self, key: &[u8], now: Instant) -> Recency {
        let mut state = self.state.lock();
        if Some(now) >= state.up_to_date_at.map(|at| at + UP_TO_DATE_FOR) {
            return Recency::Changed(self.build_timeout);
        }
        let of_key = state.keys.get(key, now).map(|(until, ())| until);
        let until = of_key.max(state.everything_until).max(state.keys.forgotten_until());
        match until.map_or(Duration::ZERO, |until| until - now) {
            left if left > self.settling() => Recency::Changed(left - self.settling()),
            Duration::ZERO => Recency::Settled,
            _ => Recency::Settling,
        }
    }

    /// `age` is how long ago it happened. Gives whether a write may have overtaken the news of it.
    pub fn note(&self, key: &[u8], age: Duration, now: Instant) -> bool {
        let mut state = self.state.lock();
        state.keys.insert(key, (), self.end(age, now), now);
        let written_at = state.trusted_writes.get(stripe(key)).copied().flatten();
        written_at.is_some() && written_at >= state.heard_through
    }

    /// Redis has stored a value that was sent as if its key had not changed. Gives whether the news
    /// of a change has come since.
    #[inline]
    pub fn note_trusted_write(&self, key: &[u8], now: Instant) -> bool {
        let mut state = self.state.lock();
        state.trusted_writes.resize(STRIPES, None);
        state.trusted_writes[stripe(key)] = Some(now);
        state.keys.get(key, now).is_some_and(|(until, ())| until > now + self.settling())
    }

    /// The key is capped, though not for a change that is still recent. So it is settling.
    pub fn note_cap(&self, key: &[u8], now: Instant) {
        let keys = &mut self.state.lock().keys;
        let until = keys.get(key, now).map_or(now, |(until, ())| until);
        keys.insert(key, (), until.max(now + self.settling()), now);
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

    /// A read that began at `as_of` has reached the stream's end, and found a heartbeat. That was
    /// written after the last such read began, and after the keys of every earlier delete.
    pub fn note_up_to_date(&self, as_of: Instant) {
        let mut state = self.state.lock();
        if state.up_to_date_at != Some(as_of) {
            state.heard_through = state.up_to_date_at.replace(as_of);
        }
    }

    /// How long a change matters.
    pub fn memory(&self) -> Duration {
        self.build_timeout + self.settling()
    }

    /// It covers a cap's spread, and `AFTER_CAP` in `lua/record.lua`.
    fn settling(&self) -> Duration {
        self.build_timeout / 5 + CHANGE_IN_REDIS.max(self.build_timeout / 2)
    }

    fn end(&self, age: Duration, now: Instant) -> Instant {
        now + self.memory().saturating_sub(age)
    }
}

#[inline]
fn stripe(key: &[u8]) -> usize {
    foldhash::quality::FixedState::default().hash_one(key) as usize % STRIPES
}

#[cfg(test)]
mod tests {
    use super::Recency::{Changed, Settled, Settling};
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    #[test]
    fn a_key_has_changed_unless_the_stream_shows_otherwise() {
        let (changes, now) = (RecentChanges::new(TIMEOUT), Instant::now());
        let both = |at| [b"a", b"b"].map(|key| changes.recency(key, at));
        changes.note_epoch(Some(1), TIMEOUT * 2, now);
        changes.note(b"a", Duration::ZERO, now);
        assert_eq!(both(now), [Changed(TIMEOUT); 2]);
        changes.note_up_to_date(now);
        assert_eq!(both(now), [Changed(TIMEOUT), Settled]);
        assert_eq!(both(now + UP_TO_DATE_FOR), [Changed(TIMEOUT); 2]);
        changes.note_epoch(Some(2), Duration::ZERO, now);
        for (at, recency) in
            [(TIMEOUT / 2, Changed(TIMEOUT / 2)), (TIMEOUT, Settling), (TIMEOUT * 2, Settled)]
        {
            changes.note_up_to_date(now + at);
            assert_eq!(both(now + at), [recency; 2]);
        }
    }

    #[test]
    fn every_key_has_changed_once_there_are_too_many_to_remember() {
        let (changes, now) = (RecentChanges::new(TIMEOUT), Instant::now());
        changes.note_up_to_date(now);
        (0..250_000_u32).for_each(|key| _ = changes.note(&key.to_be_bytes(), Duration::ZERO, now));
        assert_eq!(changes.recency(b"other", now), Changed(TIMEOUT));
    }

    #[test]
    fn a_write_is_in_doubt_until_a_later_heartbeat_however_long_that_takes() {
        let (changes, now) = (RecentChanges::new(TIMEOUT), Instant::now());
        let at = |seconds| now + Duration::from_secs(seconds);
        changes.note_up_to_date(at(0));
        assert!(!changes.note_trusted_write(b"a", at(1)));
        changes.note_up_to_date(at(100));
        assert!(changes.note(b"a", Duration::ZERO, at(100)));
        changes.note_up_to_date(at(101));
        assert!(!changes.note(b"a", Duration::ZERO, at(101)));
        assert!(changes.note_trusted_write(b"a", at(101)));
    }
}
