//! Compares a key's value with its last one, to show a route that lacks a dependency. It reads no clock.
//!
//! Invariant: a rebuild counts only if no change that may concern its key came near either fill, or between them.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use quick_cache::unsync::Cache;

const MOST_KEYS: usize = 1024;
const STRIPES: usize = 1024;
/// A build can begin before a change, and end after it.
const USUAL_BUILD: Duration = Duration::from_millis(500);
/// An application can be quicker than the feed.
const USUAL_LAG: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RebuildCounts {
    pub same_bytes: u64,
    pub other_bytes: u64,
}

/// It takes no memory until the first fill.
#[derive(Default)]
pub struct Rebuilds(Mutex<State>);

#[derive(Default)]
struct State {
    /// By a key's hash, its value's, and when that was stored.
    values: Option<Cache<u64, (u64, Instant)>>,
    changed_at: Vec<Option<Instant>>,
    all_changed_at: Option<Instant>,
    waiting: VecDeque<Rebuild>,
    counts: RebuildCounts,
}

struct Rebuild {
    key: u64,
    is_same: bool,
    fills: [Instant; 2],
}

impl Rebuilds {
    pub fn note_fill(&self, key: &[u8], value: &[u8], now: Instant) {
        let (key, value, mut state) = (hash(key), hash(value), self.0.lock());
        state.settle(now);
        let values = state.values.get_or_insert_with(|| Cache::new(MOST_KEYS));
        let last = values.get(&key).copied();
        values.insert(key, (value, now));
        if let Some((last, at)) = last.filter(|_| state.waiting.len() < MOST_KEYS) {
            state.waiting.push_back(Rebuild { key, is_same: last == value, fills: [at, now] });
        }
    }

    /// With no key, any may have changed.
    pub fn note_change(&self, key: Option<&[u8]>, now: Instant) {
        let mut state = self.0.lock();
        state.settle(now);
        match key.filter(|_| state.values.is_some()) {
            Some(key) => {
                state.changed_at.resize(STRIPES, None);
                state.changed_at[hash(key) as usize % STRIPES] = Some(now);
            }
            None => state.all_changed_at = Some(now),
        }
    }

    pub fn counts(&self, now: Instant) -> RebuildCounts {
        let mut state = self.0.lock();
        state.settle(now);
        state.counts
    }
}

impl State {
    fn settle(&mut self, now: Instant) {
        while let Some(Rebuild { key, is_same, fills }) =
            self.waiting.pop_front_if(|it| it.fills[1] + USUAL_LAG <= now)
        {
            let changed_at = self
                .changed_at
                .get(key as usize % STRIPES)
                .copied()
                .flatten()
                .max(self.all_changed_at);
            if changed_at.is_none_or(|it| it + USUAL_BUILD < fills[0]) {
                *(if is_same {
                    &mut self.counts.same_bytes
                } else {
                    &mut self.counts.other_bytes
                }) += 1;
            }
        }
    }
}

fn hash(bytes: &[u8]) -> u64 {
    foldhash::fast::FixedState::default().hash_one(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rebuild_with_no_change_near_it_counts() {
        let counted = |change: Option<(u64, Option<&[u8]>)>, second: &[u8]| {
            let (rebuilds, start) = (Rebuilds::default(), Instant::now());
            let at = |seconds| start + Duration::from_secs(seconds);
            let mut steps = vec![
                (0, Some((&b"other"[..], &b""[..]))),
                (10, Some((b"k", b"a"))),
                (20, Some((b"k", second))),
            ];
            steps.extend(change.map(|(seconds, _)| (seconds, None)));
            steps.sort();
            for (seconds, fill) in steps {
                match fill {
                    Some((key, value)) => rebuilds.note_fill(key, value, at(seconds)),
                    None => rebuilds.note_change(change.unwrap().1, at(seconds)),
                }
            }
            let counts = rebuilds.counts(at(60));
            (counts.same_bytes, counts.other_bytes)
        };
        assert_eq!([counted(None, b"a"), counted(None, b"b")], [(1, 0), (0, 1)]);
        for key in [Some(&b"k"[..]), None] {
            assert_eq!(
                [5, 10, 15, 21, 25].map(|at| counted(Some((at, key)), b"b").1),
                [1, 0, 0, 0, 1]
            );
        }
        assert_eq!(counted(Some((15, Some(b"x"))), b"b"), (0, 1));
    }
}
