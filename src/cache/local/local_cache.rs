//! What this process remembers about keys, within `memory` bytes.
//!
//! Invariant: an entry is stored only under a reservation made before its value was asked for,
//! and any invalidation in between cancels that reservation.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::fast::{FixedState, RandomState};
use parking_lot::{Mutex, RwLock};
use quick_cache::unsync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, Weighter};
use smallvec::SmallVec;

use super::catch_ups::CatchUps;
use crate::cache::routes::coverage::{Coverage, UNVOUCHED_LIFE};
use crate::cache::routes::route::Route;
use crate::config::RouteId;
use crate::resp;

const STRIPES: usize = 4096;
const SHARDS: usize = 8;
const MOST_PREFETCHED: usize = 128;
/// What an entry costs beside its key and value, allocator and table included.
const OVERHEAD: usize = 384;

/// Kept inline in the table, so that a lookup follows one pointer: the value's.
#[derive(Clone)]
pub struct LocalEntry {
    pub value: LocalValue,
    asked_at: Instant,
    pub fresh_until: Instant,
    /// Until when the value may stand in for a failed load.
    usable_until: Instant,
}

impl LocalEntry {
    /// While the feed does not vouch for the route, an entry is fresh for a second at most.
    #[inline]
    fn fresh_value(&self, route: &Route, now: Instant) -> Option<&LocalValue> {
        let is_believed = !route.coverage().is_doubtful() || now < self.asked_at + UNVOUCHED_LIFE;
        (now < self.fresh_until && is_believed).then_some(&self.value)
    }
}

pub type Readers = SmallVec<[u64; 2]>;

#[derive(Clone)]
pub enum LocalValue {
    Absent,
    /// Loaded while Redis could not take it.
    Unfilled(Arc<[u8]>),
    /// Good only in place of a failed load.
    LastKnown(Arc<[u8]>),
    /// A copy of Redis's reply, encoded, for the logins that Redis has given it to. A nil is RESP2's.
    Copy {
        frame: Arc<[u8]>,
        tracking: u64,
        readers: Readers,
    },
}

impl LocalValue {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Absent => None,
            Self::Unfilled(value) | Self::LastKnown(value) => Some(value),
            Self::Copy { frame, .. } => resp::bulk_body(frame).filter(|_| !resp::is_nil(frame)),
        }
    }
}

/// How a key and its route stood before its value was asked for.
#[derive(Clone, Copy)]
pub struct Reservation {
    version: u64,
    generation: u64,
    pub coverage: Coverage,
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
type Stored = (u64, LocalEntry);

#[derive(Clone)]
struct EntrySize;

impl Weighter<Key, Stored> for EntrySize {
    fn weight(&self, key: &Key, (_, entry): &Stored) -> u64 {
        (OVERHEAD + key.1.len() + entry.value.bytes().map_or(0, <[u8]>::len)) as u64
    }
}

type Shard = Cache<Key, Stored, EntrySize, RandomState>;

pub struct LocalCache {
    shards: [RwLock<Shard>; SHARDS],
    shard_hasher: RandomState,
    /// Each counts the invalidations of the keys that hash to it.
    versions: Vec<Mutex<u64>>,
    /// Odd while Redis reports every write to a local route; changes whenever one may be missed.
    tracking: AtomicU64,
    pub catch_ups: CatchUps,
    pub largest_value: usize,
}

impl LocalCache {
    pub fn new(bytes: usize) -> Self {
        let shard = |_| {
            let (bytes, hasher) = ((bytes / SHARDS) as u64, RandomState::default());
            RwLock::new(Cache::with(bytes, EntrySize, hasher, DefaultLifecycle::default()))
        };
        Self {
            shards: std::array::from_fn(shard),
            shard_hasher: RandomState::default(),
            versions: (0..STRIPES).map(|_| Mutex::new(0)).collect(),
            tracking: AtomicU64::new(0),
            catch_ups: CatchUps::default(),
            largest_value: bytes / SHARDS / 4,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.shards.iter().map(|shard| shard.read().weight()).sum()
    }

    /// The entry, however old.
    pub fn get(&self, route: &Route, key: &[u8]) -> Option<LocalEntry> {
        self.read(route, key, |entry| Some(entry.clone()))
    }

    #[inline]
    pub fn fresh(&self, route: &Route, key: &[u8], now: Instant) -> Option<LocalValue> {
        self.read(route, key, |entry| entry.fresh_value(route, now).cloned())
    }

    /// Redis's reply for the key, if there is a copy that this login may have.
    #[inline]
    pub fn copy(&self, route: &Route, key: &[u8], login: u64, now: Instant) -> Option<Arc<[u8]>> {
        self.read(route, key, |entry| match entry.fresh_value(route, now)? {
            LocalValue::Copy { frame, tracking, readers } => (self.tracking() == Some(*tracking)
                && readers.contains(&login))
            .then(|| frame.clone()),
            _ => None,
        })
    }

    /// Brings the copies of these keys into the processor's cache, and changes nothing. Lookups
    /// that take no lock between them wait for memory together, and not in turn.
    pub fn prefetch<'a>(&self, route: &Route, keys: impl Iterator<Item = &'a [u8]>) {
        let keys: SmallVec<[_; MOST_PREFETCHED]> =
            keys.take(MOST_PREFETCHED).map(|key| (self.shard_number(key), key)).collect();
        let shards = self.shards.each_ref().map(RwLock::try_read);
        let peek =
            |(number, key): &(usize, &[u8])| shards[*number].as_ref()?.peek(&Lookup(route.id, key));
        for (generation, entry) in
            keys.iter().filter_map(peek).collect::<SmallVec<[_; MOST_PREFETCHED]>>()
        {
            if let LocalValue::Copy { frame, .. } = &entry.value {
                let lines = [0, 64, 128].map(|at| frame.get(at).or(frame.last()).copied());
                black_box((*generation, entry.fresh_until, Arc::strong_count(frame), lines));
            }
        }
    }

    pub fn last_known(&self, route: &Route, key: &[u8], now: Instant) -> Option<Bytes> {
        let (generation, entry) = self.shard(key).read().get(&Lookup(route.id, key))?.clone();
        let is_usable = generation >= route.oldest_usable_generation() && now < entry.usable_until;
        entry.value.bytes().filter(|_| is_usable).map(Bytes::copy_from_slice)
    }

    pub fn reserve(&self, route: &Route, key: &[u8], now: Instant) -> Reservation {
        let version = *self.version(key).lock();
        Reservation {
            version,
            generation: route.generation(),
            coverage: route.coverage(),
            made_at: now,
        }
    }

    pub fn store(
        &self,
        route: &Route,
        key: &[u8],
        reservation: Reservation,
        value: LocalValue,
        life: Duration,
        now: Instant,
    ) {
        let life = if reservation.coverage == Coverage::Uncovered {
            life.min(UNVOUCHED_LIFE)
        } else {
            life
        };
        // A copy is timed from before Redis was asked, so that it cannot outlive the original.
        let asked_at =
            if matches!(value, LocalValue::Copy { .. }) { reservation.made_at } else { now };
        let usable_until =
            asked_at + life + route.config.kind.loading().stale_for.unwrap_or_default();
        let version = self.version(key).lock();
        if *version != reservation.version {
            return;
        }
        if value.bytes().is_some_and(|bytes| bytes.len() > self.largest_value) {
            self.shard(key).write().remove(&Lookup(route.id, key));
        } else {
            let entry = LocalEntry { value, asked_at, fresh_until: asked_at + life, usable_until };
            let stored = (reservation.generation, entry);
            self.shard(key).write().insert(Key(route.id, key.into()), stored);
        }
    }

    pub fn forget(&self, route: &Route, key: &[u8]) {
        self.forget_if(route, key, |_| true);
    }

    pub fn forget_if(
        &self,
        route: &Route,
        key: &[u8],
        should_go: impl FnOnce(&LocalEntry) -> bool,
    ) {
        let mut version = self.version(key).lock();
        *version += 1;
        self.shard(key).write().remove_if(&Lookup(route.id, key), |(_, entry)| should_go(entry));
    }

    #[inline]
    pub fn tracking(&self) -> Option<u64> {
        Some(self.tracking.load(SeqCst)).filter(|period| period % 2 == 1)
    }

    /// Ends the current period of tracking, and every copy with it.
    pub fn restart_tracking(&self, live: bool) {
        self.tracking.store((self.tracking.load(SeqCst) | 1) + 1 + u64::from(live), SeqCst);
    }

    #[inline]
    fn read<T>(
        &self,
        route: &Route,
        key: &[u8],
        take: impl FnOnce(&LocalEntry) -> Option<T>,
    ) -> Option<T> {
        let shard = self.shard(key).read();
        let (generation, entry) = shard.get(&Lookup(route.id, key))?;
        (*generation == route.generation()).then(|| take(entry))?
    }

    #[inline]
    fn shard(&self, key: &[u8]) -> &RwLock<Shard> {
        &self.shards[self.shard_number(key)]
    }

    #[inline]
    fn shard_number(&self, key: &[u8]) -> usize {
        self.shard_hasher.hash_one(key) as usize % SHARDS
    }

    /// Two keys that share one only cancel each other's reservations, so the hash needs no secret.
    fn version(&self, key: &[u8]) -> &Mutex<u64> {
        &self.versions[FixedState::default().hash_one(key) as usize % STRIPES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route() -> Route {
        let text = "[[route]]\nkey = '{any}'\nloader = 'client'";
        let config = crate::config::Config::parse(None, text, Default::default()).unwrap();
        Route::new(RouteId::default(), &config.routes[0], Vec::new(), None)
    }

    fn store(local: &LocalCache, route: &Route, key: &[u8], between: impl FnOnce()) -> bool {
        let reservation = local.reserve(route, key, Instant::now());
        between();
        local.store(
            route,
            key,
            reservation,
            LocalValue::Absent,
            Duration::ZERO,
            reservation.made_at,
        );
        local.get(route, key).is_some()
    }

    #[test]
    fn an_invalidation_cancels_an_earlier_reservation() {
        let (local, route) = (LocalCache::new(1 << 20), route());
        assert!(!store(&local, &route, b"k", || local.forget(&route, b"k")));
        assert!(!store(&local, &route, b"k", || route.forget_local_entries()));
        assert!(store(&local, &route, b"k", || ()));
    }

    #[test]
    fn a_scan_of_cold_keys_leaves_a_hot_one_and_stays_in_bounds() {
        let (local, route) = (LocalCache::new(1 << 20), route());
        assert!(store(&local, &route, b"hot", || ()));
        for key in (0..50_000_u32).map(u32::to_be_bytes) {
            let reservation = local.reserve(&route, &key, Instant::now());
            local.store(
                &route,
                &key,
                reservation,
                LocalValue::Absent,
                Duration::ZERO,
                reservation.made_at,
            );
        }
        assert!(local.get(&route, b"hot").is_some() && local.bytes() <= 1 << 20);
    }
}
