//! What this process remembers about keys, within `memory` bytes.
//!
//! Invariant: an entry is stored only under a reservation made before its facts were asked for,
//! and any invalidation in between spoils that reservation.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use bytes::Bytes;
use foldhash::fast::RandomState;
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, OptionsBuilder, Weighter};
use smallvec::SmallVec;

use crate::route::RouteId;

const STRIPES: usize = 4096;
const SHARDS: usize = 8;
/// What an entry costs beside its key and value, allocator and table included.
const OVERHEAD: usize = 384;

/// Kept inline in the table, so that a lookup follows one pointer: the value's.
#[derive(Clone)]
pub struct Entry {
    pub fact: Fact,
    pub asked_at: Instant,
    pub fresh_until: Instant,
    /// Until when the value may stand in for a failed load.
    pub usable_until: Instant,
}

/// Values are whole RESP frames.
#[derive(Clone)]
pub enum Fact {
    Absent,
    /// Loaded while Redis could not take it.
    Unfilled(Arc<[u8]>),
    /// Good only as a last resort.
    LastKnown(Arc<[u8]>),
    /// A copy of Redis's value, for those to whom Redis has given it.
    Local {
        value: Arc<[u8]>,
        tracking: u64,
        readers: SmallVec<[u64; 2]>,
    },
}

impl Fact {
    pub fn value(&self) -> Option<&[u8]> {
        match self {
            Self::Absent => None,
            Self::Unfilled(value) | Self::LastKnown(value) | Self::Local { value, .. } => {
                Some(value)
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Reservation {
    version: u64,
    generation: u64,
    pub made_at: Instant,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Key(RouteId, SmallVec<[u8; 32]>);

#[derive(Hash)]
struct Lookup<'a>(RouteId, &'a [u8]);

impl Equivalent<Key> for Lookup<'_> {
    fn equivalent(&self, key: &Key) -> bool {
        self.0 == key.0 && *self.1 == *key.1
    }
}

/// An entry, and its route's generation when it was reserved.
type Stored = (u64, Entry);

#[derive(Clone)]
struct Footprint;

impl Weighter<Key, Stored> for Footprint {
    fn weight(&self, key: &Key, (_, entry): &Stored) -> u64 {
        (OVERHEAD + key.1.len() + entry.fact.value().map_or(0, <[u8]>::len)) as u64
    }
}

pub struct Memory {
    entries: Cache<Key, Stored, Footprint, RandomState>,
    versions: Vec<Mutex<u64>>,
    generations: Vec<AtomicU64>,
    /// For each route, the oldest generation that is not known to have been invalidated.
    last_resorts: Vec<AtomicU64>,
    hasher: RandomState,
    /// Odd while Redis reports every write to a local route; changes whenever one may be missed.
    tracking: AtomicU64,
    pub largest_value: usize,
}

impl Memory {
    pub(super) fn new(bytes: usize, routes: usize) -> Self {
        let mut options = OptionsBuilder::new();
        options
            .shards(SHARDS)
            .weight_capacity(bytes as u64)
            .estimated_items_capacity(bytes / OVERHEAD);
        let options = options.build().expect("both capacities are set");
        Self {
            entries: Cache::with_options(
                options,
                Footprint,
                RandomState::default(),
                DefaultLifecycle::default(),
            ),
            versions: (0..STRIPES).map(|_| Mutex::new(0)).collect(),
            generations: (0..routes).map(|_| AtomicU64::new(0)).collect(),
            last_resorts: (0..routes).map(|_| AtomicU64::new(0)).collect(),
            hasher: RandomState::default(),
            tracking: AtomicU64::new(0),
            largest_value: bytes / SHARDS / 4,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.entries.weight()
    }

    #[inline]
    pub(super) fn get(&self, route: RouteId, key: &[u8]) -> Option<Entry> {
        let (generation, entry) = self.entries.get(&Lookup(route, key))?;
        (generation == self.generations[route].load(SeqCst)).then_some(entry)
    }

    pub(super) fn reserve(&self, route: RouteId, key: &[u8]) -> Reservation {
        let (version, generation) =
            (*self.version(key).lock(), self.generations[route].load(SeqCst));
        Reservation { version, generation, made_at: Instant::now() }
    }

    pub(super) fn store(&self, route: RouteId, key: &[u8], reservation: Reservation, entry: Entry) {
        let version = self.version(key).lock();
        if *version != reservation.version {
            return;
        }
        if entry.fact.value().is_some_and(|value| value.len() > self.largest_value) {
            self.entries.remove(&Lookup(route, key));
        } else {
            self.entries.insert(Key(route, key.into()), (reservation.generation, entry));
        }
    }

    pub(super) fn forget(&self, route: RouteId, key: &[u8]) {
        self.forget_if(route, key, |_| true);
    }

    pub(super) fn forget_if(
        &self,
        route: RouteId,
        key: &[u8],
        doomed: impl FnOnce(&Entry) -> bool,
    ) {
        let mut version = self.version(key).lock();
        *version += 1;
        self.entries.remove_if(&Lookup(route, key), |(_, entry)| doomed(entry));
    }

    pub fn forget_route(&self, route: RouteId) {
        self.last_resorts[route]
            .fetch_max(self.generations[route].fetch_add(1, SeqCst) + 1, SeqCst);
    }

    /// The route's entries are good only as a last resort from now on.
    pub fn doubt_route(&self, route: RouteId) {
        self.generations[route].fetch_add(1, SeqCst);
    }

    pub(super) fn last_known(&self, route: RouteId, key: &[u8]) -> Option<Bytes> {
        let (generation, entry) = self.entries.get(&Lookup(route, key))?;
        let stands = generation >= self.last_resorts[route].load(SeqCst)
            && Instant::now() < entry.usable_until;
        entry.fact.value().filter(|_| stands).map(Bytes::copy_from_slice)
    }

    #[inline]
    pub(super) fn tracking(&self) -> Option<u64> {
        Some(self.tracking.load(SeqCst)).filter(|period| period % 2 == 1)
    }

    /// Ends the current period of tracking, and every local value with it.
    pub(super) fn restart_tracking(&self, live: bool) {
        self.tracking.store((self.tracking.load(SeqCst) | 1) + 1 + u64::from(live), SeqCst);
    }

    fn version(&self, key: &[u8]) -> &Mutex<u64> {
        &self.versions[self.hasher.hash_one(key) as usize % STRIPES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn store(memory: &Memory, key: &[u8], reservation: Reservation) {
        let now = reservation.made_at;
        memory.store(
            0,
            key,
            reservation,
            Entry { fact: Fact::Absent, asked_at: now, fresh_until: now, usable_until: now },
        );
    }

    #[test]
    fn an_invalidation_spoils_an_earlier_reservation() {
        let memory = Memory::new(1 << 20, 1);
        for invalidate in [|m: &Memory| m.forget(0, b"k"), |m: &Memory| m.forget_route(0)] {
            let early = memory.reserve(0, b"k");
            invalidate(&memory);
            store(&memory, b"k", early);
            assert!(memory.get(0, b"k").is_none());
            store(&memory, b"k", memory.reserve(0, b"k"));
            assert!(memory.get(0, b"k").is_some());
        }
    }

    #[test]
    fn a_scan_of_cold_keys_leaves_a_hot_one_and_stays_in_bounds() {
        let memory = Memory::new(1 << 20, 1);
        store(&memory, b"hot", memory.reserve(0, b"hot"));
        assert!(memory.get(0, b"hot").is_some());
        for key in (0..50_000_u32).map(u32::to_be_bytes) {
            store(&memory, &key, memory.reserve(0, &key));
        }
        assert!(memory.get(0, b"hot").is_some() && memory.bytes() <= 1 << 20);
    }
}
