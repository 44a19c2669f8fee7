//! Counts hits on keys, roughly, in a fixed table. Invariant: a key that shares a cell with a
//! busier one is forgotten, so only keys that are read often ever look hot.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use foldhash::fast::RandomState;

use super::hottest;
use crate::route::RouteId;

const CELLS: usize = 1 << 16;
const MAX_ERRANDS: usize = 1024;
const TICK: Duration = Duration::from_millis(50);
/// A cell is rarely in the processor's cache, so above about 30,000 hits a second only one hit in
/// `BUSY_STRIDE` is counted.
const BUSY_SAMPLE: Duration = Duration::from_millis(2);
const BUSY_STRIDE: u32 = 13;

#[derive(PartialEq)]
pub enum Attention {
    Skip,
    Count,
    /// Count it, and enter it among the hottest keys.
    Sample,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    tag: u16,
    hits: u16,
    /// In ticks. Until then, nothing needs doing about the key.
    quiet_until: u32,
}

pub struct Heat {
    cells: Vec<Cell>,
    hasher: RandomState,
    born: Instant,
    /// Keys about which Redis is being asked.
    errands: HashSet<u64, RandomState>,
    total: u32,
    sampled_at: Instant,
    is_busy: bool,
}

impl Default for Heat {
    fn default() -> Self {
        Self {
            cells: vec![Cell::default(); CELLS],
            hasher: RandomState::default(),
            born: Instant::now(),
            errands: HashSet::default(),
            total: 0,
            sampled_at: Instant::now(),
            is_busy: false,
        }
    }
}

/// One key's place in the table.
#[derive(Clone, Copy)]
pub struct Spot(u64);

impl Heat {
    /// Counts a hit on any key, and says what more it deserves.
    #[inline]
    pub fn tick(&mut self) -> Attention {
        self.total = self.total.wrapping_add(1);
        if self.total.is_multiple_of(hottest::SAMPLE) {
            let earlier = std::mem::replace(&mut self.sampled_at, Instant::now());
            self.is_busy = self.sampled_at - earlier < BUSY_SAMPLE;
            return Attention::Sample;
        }
        if self.is_busy && !self.total.is_multiple_of(BUSY_STRIDE) {
            Attention::Skip
        } else {
            Attention::Count
        }
    }

    /// Counts a hit on this key, and gives its hits so far, which wrap around.
    #[inline]
    pub fn touch(&mut self, route: RouteId, key: &[u8]) -> (Spot, u16) {
        let hash = self.hasher.hash_one((route, key));
        let (cell, tag) = (&mut self.cells[hash as usize % CELLS], (hash >> 48) as u16);
        if cell.tag != tag {
            *cell = Cell { tag, hits: 0, quiet_until: 0 };
        }
        cell.hits = cell.hits.wrapping_add(1);
        (Spot(hash), cell.hits)
    }

    pub fn is_quiet(&self, spot: Spot) -> bool {
        self.ticks(Duration::ZERO) < self.cells[spot.0 as usize % CELLS].quiet_until
    }

    /// False if the key has an errand already, or too many others do.
    pub fn begin_errand(&mut self, spot: Spot) -> bool {
        self.errands.len() < MAX_ERRANDS && self.errands.insert(spot.0)
    }

    pub fn end_errand(&mut self, spot: Spot, quiet_for: Duration) {
        self.errands.remove(&spot.0);
        self.cells[spot.0 as usize % CELLS].quiet_until = self.ticks(quiet_for);
    }

    fn ticks(&self, from_now: Duration) -> u32 {
        ((self.born.elapsed() + from_now).as_millis() / TICK.as_millis()) as u32
    }
}
