//! A bounded map from keys to what is true of each for a while. It reads no clock.
//!
//! Invariant: an entry is forgotten early only when the map is full, and `forgotten_until` then
//! says how long it may have lasted.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::Instant;

use foldhash::quality::RandomState;

/// In each generation. The table then has 131,072 places.
const MOST_KEYS: usize = 114_000;

pub struct RecentKeys<T> {
    hasher: RandomState,
    /// Entries are added to the first, and the second is dropped whole.
    generations: [Generation<T>; 2],
    forgotten_until: Option<Instant>,
}

struct Generation<T> {
    entries: HashMap<u64, (Instant, T), foldhash::fast::FixedState>,
    until: Option<Instant>,
}

impl<T> Default for Generation<T> {
    fn default() -> Self {
        Self { entries: HashMap::default(), until: None }
    }
}

impl<T> Default for RecentKeys<T> {
    fn default() -> Self {
        Self {
            hasher: RandomState::default(),
            generations: Default::default(),
            forgotten_until: None,
        }
    }
}

impl<T> RecentKeys<T> {
    /// The entry, and when it ends.
    pub fn get(&mut self, key: &[u8], now: Instant) -> Option<(Instant, &mut T)> {
        let hash = self.hasher.hash_one(key);
        let (until, value) =
            self.generations.iter_mut().find_map(|it| it.entries.get_mut(&hash))?;
        (now < *until).then_some((*until, value))
    }

    pub fn remove(&mut self, key: &[u8], now: Instant) -> Option<T> {
        let hash = self.hasher.hash_one(key);
        let (until, value) = self.generations.iter_mut().find_map(|it| it.entries.remove(&hash))?;
        (now < until).then_some(value)
    }

    pub fn insert(&mut self, key: &[u8], value: T, until: Instant, now: Instant) {
        let (hash, [newer, older]) = (self.hasher.hash_one(key), &mut self.generations);
        if older.until <= Some(now) || newer.entries.len() >= MOST_KEYS {
            self.forgotten_until = self.forgotten_until.max(older.until);
            *older = std::mem::take(newer);
        }
        older.entries.remove(&hash);
        newer.entries.insert(hash, (until, value));
        newer.until = newer.until.max(Some(until));
    }

    pub fn forgotten_until(&self) -> Option<Instant> {
        self.forgotten_until
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn it_forgets_early_only_when_full_and_then_says_so() {
        let (mut keys, now) = (RecentKeys::default(), Instant::now());
        let until = now + Duration::from_secs(30);
        let mut fill = |range: std::ops::Range<usize>| {
            range.for_each(|key| keys.insert(&key.to_be_bytes(), (), until, now));
            (keys.get(&0_usize.to_be_bytes(), now).is_some(), keys.forgotten_until() > Some(now))
        };
        assert_eq!(fill(0..MOST_KEYS), (true, false));
        assert_eq!(fill(MOST_KEYS..MOST_KEYS * 3), (false, true));
        assert_eq!(keys.forgotten_until(), Some(until));
    }
}
