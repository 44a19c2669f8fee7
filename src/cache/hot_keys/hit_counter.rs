//! Counts hits on keys, roughly, in a fixed table. Invariant: a key that shares a cell with a
//! busier one is forgotten, so only keys that are read often ever look hot.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;

use super::top_keys::SAMPLE;
use crate::config::RouteId;

const CELLS: usize = 1 << 16;
const MAX_TASKS: usize = 1024;
const TICK: Duration = Duration::from_millis(50);
/// A cell is rarely in the processor's cache, so above about 30,000 hits a second only one hit in
/// `BUSY_STRIDE` is counted.
const BUSY_SAMPLE: Duration = Duration::from_millis(2);
const BUSY_STRIDE: u32 = 13;
/// In place of a time: the next reader of the key is to rebuild it.
const REBUILD: u32 = u32::MAX;
const BETWEEN_REBUILDS: Duration = Duration::from_millis(500);

#[derive(PartialEq)]
pub enum Sampling {
    Skip,
    Count,
    /// Count it, and enter it among the hottest keys.
    Sample,
}

pub enum NextStep {
    QuietFor(Duration),
    Rebuild,
}

#[derive(Clone, Copy, Default)]
struct Counter {
    tag: u16,
    hits: u16,
    /// In ticks. Until then, nothing needs doing about the key.
    quiet_until: u32,
}

pub struct HitCounter {
    cells: Vec<Counter>,
    hasher: RandomState,
    started: Instant,
    /// Keys about which Redis is being asked.
    tasks: HashSet<u64, RandomState>,
    total: u32,
    sampled_at: Instant,
    is_busy: bool,
}

impl Default for HitCounter {
    fn default() -> Self {
        Self {
            cells: vec![Counter::default(); CELLS],
            hasher: RandomState::default(),
            started: Instant::now(),
            tasks: HashSet::default(),
            total: 0,
            sampled_at: Instant::now(),
            is_busy: false,
        }
    }
}

/// Finds a key's counter.
#[derive(Clone, Copy)]
pub struct KeyHash(u64);

impl HitCounter {
    /// Counts a hit on any key, and says whether to count it for its own key too.
    #[inline]
    pub fn tick(&mut self) -> Sampling {
        self.total = self.total.wrapping_add(1);
        if self.total.is_multiple_of(SAMPLE) {
            let earlier = std::mem::replace(&mut self.sampled_at, Instant::now());
            self.is_busy = self.sampled_at - earlier < BUSY_SAMPLE;
            return Sampling::Sample;
        }
        if self.is_busy && !self.total.is_multiple_of(BUSY_STRIDE) {
            Sampling::Skip
        } else {
            Sampling::Count
        }
    }

    /// Counts a hit on this key, and gives its hits so far, which wrap around.
    #[inline]
    pub fn touch(&mut self, route: RouteId, key: &[u8]) -> (KeyHash, u16) {
        let hash = self.hasher.hash_one((route, key));
        let (cell, tag) = (&mut self.cells[hash as usize % CELLS], (hash >> 48) as u16);
        if cell.tag != tag {
            *cell = Counter { tag, hits: 0, quiet_until: 0 };
        }
        cell.hits = cell.hits.wrapping_add(1);
        (KeyHash(hash), cell.hits)
    }

    pub fn is_quiet(&self, hash: KeyHash) -> bool {
        self.ticks(Duration::ZERO) < self.cells[hash.0 as usize % CELLS].quiet_until
    }

    /// True once after `end_task` has asked for a rebuild.
    pub fn take_rebuild(&mut self, hash: KeyHash) -> bool {
        let is_due = self.cells[hash.0 as usize % CELLS].quiet_until == REBUILD;
        if is_due {
            self.cells[hash.0 as usize % CELLS].quiet_until = self.ticks(BETWEEN_REBUILDS);
        }
        is_due
    }

    /// False if the key has a task already, or too many others do.
    pub fn begin_task(&mut self, hash: KeyHash) -> bool {
        self.tasks.len() < MAX_TASKS && self.tasks.insert(hash.0)
    }

    pub fn end_task(&mut self, hash: KeyHash, next: NextStep) {
        self.tasks.remove(&hash.0);
        self.cells[hash.0 as usize % CELLS].quiet_until = match next {
            NextStep::QuietFor(time) => self.ticks(time),
            NextStep::Rebuild => REBUILD,
        };
    }

    fn ticks(&self, from_now: Duration) -> u32 {
        ((self.started.elapsed() + from_now).as_millis() / TICK.as_millis()) as u32
    }
}
