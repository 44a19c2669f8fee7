//! Which of a route's keys have changed within `build_timeout`, as the stream tells it. It does no
//! I/O and reads no clock.
//!
//! Invariant: in any doubt, a key has changed: before the first heartbeat, after a purge or a gap,
//! while heartbeats are missing, and when there are too many changes to remember.

use crate::key::{PartialKey, Template};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::recent_keys::RecentKeys;

/// How long a heartbeat shows that the follower is up to date.
const UP_TO_DATE_FOR: Duration = Duration::from_millis(1500);
/// Redis itself remembers a change for this long, which covers a follower that is up to date.
pub const CHANGE_IN_REDIS: Duration = Duration::from_secs(3);
const STRIPES: usize = 4096;
const MOST_SHAPES: usize = 8;
const MOST_TRUSTED_KEYS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Recency {
    /// A build from before its last change can end for this much longer.
    Changed(Duration),
    /// Its value may still be capped, or its cap may just have ended.
    Settling,
    Settled,
}

pub struct RecentChanges {
    template: Template,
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
    /// The `given` of each partial key in `keys`, and when the last of them will have settled.
    shapes: Vec<(u32, Instant)>,
    /// Those writes' keys, on a route whose changes may not name them.
    trusted_keys: Option<VecDeque<(Instant, Box<[u8]>)>>,
}

impl RecentChanges {
    pub fn new(template: &Template, build_timeout: Duration) -> Self {
        Self { template: template.clone(), build_timeout, state: Mutex::default() }
    }

    #[inline]
    pub fn recency(&self, key: &[u8], now: Instant) -> Recency {
        let mut state = self.state.lock();
        if Some(now) >= state.up_to_date_at.map(|at| at + UP_TO_DATE_FOR) {
            return Recency::Changed(self.build_timeout);
        }
        let of_key = state.keys.get(key, now).map(|(until, ())| until);
        let of_parts =
            if state.shapes.is_empty() { None } else { self.of_parts(&mut state, key, now) };
        let until =
            of_key.max(state.everything_until).max(of_parts).max(state.keys.forgotten_until());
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
        if let Some(keys) = &mut state.trusted_keys {
            keys.drain(..usize::from(keys.len() == MOST_TRUSTED_KEYS));
            keys.push_back((now, key.into()));
        }
        state.keys.get(key, now).is_some_and(|(until, ())| until > now + self.settling())
    }

    pub fn expect_partial_keys(&self, is_expected: bool) {
        let keys = &mut self.state.lock().trusted_keys;
        *keys = is_expected.then(|| keys.take().unwrap_or_default());
    }

    /// Any key with these parts may have changed.
    pub fn note_partial(&self, partial: PartialKey, age: Duration, now: Instant) {
        let (mut state, until) = (self.state.lock(), self.end(age, now));
        let earlier =
            state.shapes.iter().find(|(given, _)| *given == partial.given).map(|(_, it)| *it);
        state.shapes.retain(|(given, until)| *given != partial.given && *until > now);
        let partial =
            if state.shapes.len() < MOST_SHAPES { partial } else { PartialKey::EVERY_KEY };
        state.shapes.push((partial.given, earlier.unwrap_or(until).max(until)));
        state.keys.insert(&partial.to_bytes(), (), until, now);
    }

    /// The keys of writes that may have come just after the leader looked for those of a partial key.
    pub fn take_overtaken(&self, now: Instant) -> Vec<Box<[u8]>> {
        let mut state = self.state.lock();
        let (heard_through, mut overtaken) = (state.heard_through, Vec::new());
        while let Some((_, key)) = state
            .trusted_keys
            .as_mut()
            .and_then(|it| it.pop_front_if(|(at, _)| Some(*at) < heard_through))
        {
            if self.of_parts(&mut state, &key, now) > Some(now + self.settling()) {
                overtaken.push(key);
            }
        }
        overtaken
    }

    /// When the last partial key that matches `key` will have settled.
    fn of_parts(
        &self,
        State { shapes, keys, .. }: &mut State,
        key: &[u8],
        now: Instant,
    ) -> Option<Instant> {
        shapes.retain(|(_, until)| *until > now);
        let of_shape = |(given, latest): &(u32, Instant)| match PartialKey::of_key(
            &self.template,
            *given,
            key,
        ) {
            Some(matches) => {
                matches.iter().filter_map(|it| Some(keys.get(&it.to_bytes(), now)?.0)).max()
            }
            None => Some(*latest),
        };
        shapes.iter().filter_map(of_shape).max()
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
        let (changes, now) = (recent_changes(), Instant::now());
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
        let (changes, now) = (recent_changes(), Instant::now());
        changes.note_up_to_date(now);
        (0..250_000_u32).for_each(|key| _ = changes.note(&key.to_be_bytes(), Duration::ZERO, now));
        assert_eq!(changes.recency(b"other", now), Changed(TIMEOUT));
    }

    #[test]
    fn a_write_is_in_doubt_until_a_later_heartbeat_however_long_that_takes() {
        let (changes, now) = (recent_changes(), Instant::now());
        let at = |seconds| now + Duration::from_secs(seconds);
        changes.note_up_to_date(at(0));
        assert!(!changes.note_trusted_write(b"a", at(1)));
        changes.note_up_to_date(at(100));
        assert!(changes.note(b"a", Duration::ZERO, at(100)));
        changes.note_up_to_date(at(101));
        assert!(!changes.note(b"a", Duration::ZERO, at(101)));
        assert!(changes.note_trusted_write(b"a", at(101)));
    }

    fn recent_changes() -> RecentChanges {
        RecentChanges::new(&Template::parse("{id}:{page}").unwrap(), TIMEOUT)
    }

    #[test]
    fn a_partial_key_changes_its_own_keys_and_undoes_a_write_that_overtook_it() {
        let (changes, now) = (recent_changes(), Instant::now());
        let at = |tenths: u32| now + Duration::from_millis(100) * tenths;
        changes.expect_partial_keys(true);
        changes.note_up_to_date(at(0));
        [b"7:a", b"8:a"].into_iter().for_each(|key| _ = changes.note_trusted_write(key, at(1)));
        changes.note_partial(
            PartialKey::new(&changes.template, &[Some("7"), None]),
            Duration::ZERO,
            at(1),
        );
        assert_eq!(
            [b"7:b", b"8:b"].map(|key| changes.recency(key, at(1))),
            [Changed(TIMEOUT), Settled]
        );
        [2, 4].into_iter().for_each(|tenths| changes.note_up_to_date(at(tenths)));
        assert_eq!(changes.take_overtaken(at(4)), [b"7:a"[..].into()]);
    }
}
