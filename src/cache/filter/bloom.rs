//! A route's Bloom filter of the keys that exist.
//!
//! Invariant: a new filter takes additions before its scan begins, and counts as sound only if
//! it has not been doubted since.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use fastbloom::AtomicBloomFilter;
use foldhash::quality::{FixedState, RandomState};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

const SMALLEST: u64 = 1024;
const MOST_WRITTEN: u64 = 1 << 16;

#[derive(Default)]
pub struct Filter(RwLock<Generations>);

#[derive(Default)]
struct Generations {
    current: Option<Arc<Bloom>>,
    building: Option<Arc<Bloom>>,
    doubts: u64,
}

pub struct Bloom {
    bits: AtomicBloomFilter<FixedState>,
    seed: u64,
    capacity: u64,
    added: AtomicU64,
    doubts_before: u64,
    /// The keys that clients have written, kept apart so that they cannot fill `bits`.
    written: OnceLock<AtomicBloomFilter<FixedState>>,
    written_count: AtomicU64,
}

/// All that a copy needs besides the bits. It is stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct BloomShape {
    pub seed: u64,
    pub words: usize,
    pub hashes: u32,
    pub capacity: u64,
    pub added: u64,
    /// Two builds that set other bits for a key give other samples.
    pub sample: Vec<u64>,
}

impl BloomShape {
    /// Whether this build would find keys where the one that made the filter put them.
    pub fn is_readable(&self) -> bool {
        self.words > 0 && (1..=64).contains(&self.hashes) && self.sample == sample(self.seed)
    }
}

fn sample(seed: u64) -> Vec<u64> {
    let bits = AtomicBloomFilter::with_num_bits(512).hasher(FixedState::with_seed(seed)).hashes(7);
    let text: Vec<_> = (0..=u8::MAX).cycle().take(700).collect();
    for length in [0, 3, 7, 12, 20, 40, 100, 200, 700] {
        bits.insert(&text[..length]);
    }
    bits.iter().collect()
}

impl Bloom {
    pub fn shape(&self) -> BloomShape {
        BloomShape {
            seed: self.seed,
            words: self.bits.as_slice().len(),
            hashes: self.bits.num_hashes(),
            capacity: self.capacity,
            added: self.added.load(Relaxed),
            sample: sample(self.seed),
        }
    }

    /// Bits are only ever set, so a slow reader sees every key that was there when it began.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        self.bits.iter()
    }

    pub fn add(&self, key: &[u8]) {
        if !self.bits.insert(key) {
            self.added.fetch_add(1, Relaxed);
        }
    }

    fn add_written(&self, key: &[u8], is_needed_for_long: bool) {
        if self.contains(key) {
            return;
        }
        let written = self.written.get_or_init(|| sized(MOST_WRITTEN, 0.001, self.seed));
        if self.written_count.fetch_add(1, Relaxed) >= MOST_WRITTEN {
            if is_needed_for_long {
                return self.add(key);
            }
            written.clear();
            self.written_count.store(0, Relaxed);
        }
        written.insert(key);
    }

    fn contains(&self, key: &[u8]) -> bool {
        self.bits.contains(key) || self.written.get().is_some_and(|written| written.contains(key))
    }
}

fn sized(capacity: u64, false_positive_rate: f64, seed: u64) -> AtomicBloomFilter<FixedState> {
    AtomicBloomFilter::with_false_pos(false_positive_rate)
        .hasher(FixedState::with_seed(seed))
        .expected_items(capacity as usize)
}

pub enum FilterVerdict {
    MayExist,
    Absent,
    /// Absent, says a filter that may have missed something.
    ProbablyAbsent,
}

impl Filter {
    pub fn judge(&self, key: &[u8]) -> FilterVerdict {
        let all = self.0.read();
        match &all.current {
            Some(bloom) if bloom.contains(key) => FilterVerdict::MayExist,
            Some(bloom) if bloom.doubts_before == all.doubts => FilterVerdict::Absent,
            Some(_) => FilterVerdict::ProbablyAbsent,
            None => FilterVerdict::MayExist,
        }
    }

    pub fn add(&self, key: &[u8]) {
        let all = self.0.read();
        all.current.iter().chain(&all.building).for_each(|bloom| bloom.add(key));
    }

    /// A key that is not needed for long may be forgotten once many more have been written.
    pub fn add_written(&self, key: &[u8], is_needed_for_long: bool) {
        let all = self.0.read();
        all.current
            .iter()
            .chain(&all.building)
            .for_each(|bloom| bloom.add_written(key, is_needed_for_long));
    }

    /// Keys may have appeared without being added.
    pub fn doubt(&self) {
        self.0.write().doubts += 1;
    }

    /// Nothing if no filter has been built.
    pub fn soundness(&self) -> Option<bool> {
        let all = self.0.read();
        all.current.as_ref().map(|bloom| bloom.doubts_before == all.doubts)
    }

    pub fn is_overfull(&self) -> bool {
        self.0
            .read()
            .current
            .as_ref()
            .is_some_and(|bloom| bloom.added.load(Relaxed) > bloom.capacity)
    }

    pub fn bytes(&self) -> usize {
        self.0.read().current.as_ref().map_or(0, |bloom| bloom.bits.num_bits() / 8)
    }

    /// Starts a filter beside the current one, with room for a quarter more rows.
    pub fn begin(&self, rows: u64, false_positive_rate: f64) -> Arc<Bloom> {
        let capacity = SMALLEST.max(rows + rows / 4);
        let seed = RandomState::default().hash_one(0);
        self.begin_with(sized(capacity, false_positive_rate, seed), seed, capacity, 0)
    }

    /// Starts one from another sidecar's bits. The shape must be readable.
    pub fn begin_copy(&self, shape: &BloomShape, words: Vec<u64>) -> Arc<Bloom> {
        let bits = AtomicBloomFilter::from_vec(words).hasher(FixedState::with_seed(shape.seed));
        self.begin_with(bits.hashes(shape.hashes), shape.seed, shape.capacity, shape.added)
    }

    /// The current one, if it is worth a copy.
    pub fn sound_bloom(&self) -> Option<Arc<Bloom>> {
        let all = self.0.read();
        all.current
            .clone()
            .filter(|it| it.doubts_before == all.doubts && it.added.load(Relaxed) <= it.capacity)
    }

    fn begin_with(
        &self,
        bits: AtomicBloomFilter<FixedState>,
        seed: u64,
        capacity: u64,
        added: u64,
    ) -> Arc<Bloom> {
        let mut all = self.0.write();
        let bloom = Arc::new(Bloom {
            bits,
            seed,
            capacity,
            added: AtomicU64::new(added),
            doubts_before: all.doubts,
            written: OnceLock::new(),
            written_count: AtomicU64::new(0),
        });
        all.building.insert(bloom).clone()
    }

    pub fn finish(&self, scanned_everything: bool) {
        let mut all = self.0.write();
        if let Some(built) = all.building.take().filter(|_| scanned_everything) {
            all.current = Some(built);
        }
    }

    pub fn discard(&self) {
        self.0.write().current = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_added_during_a_scan_is_kept_and_a_doubt_during_one_sticks() {
        let filter = Filter::default();
        filter.begin(0, 1e-9);
        filter.add(b"born");
        assert!(matches!(filter.judge(b"other"), FilterVerdict::MayExist));
        filter.finish(true);
        assert!(matches!(
            (filter.judge(b"born"), filter.judge(b"other")),
            (FilterVerdict::MayExist, FilterVerdict::Absent)
        ));
        filter.begin(0, 1e-9);
        filter.doubt();
        filter.finish(true);
        assert!(matches!(filter.judge(b"other"), FilterVerdict::ProbablyAbsent));
    }
}
