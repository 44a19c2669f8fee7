//! What this process remembers about keys, within `memory` bytes.
//!
//! Invariant: an entry is stored only under a reservation made before its value was asked for,
//! and any invalidation in between cancels that reservation.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use foldhash::fast::{FixedState, RandomState};
use parking_lot::Mutex;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{Equivalent, OptionsBuilder, Weighter};
use smallvec::SmallVec;

use crate::cache::routes::coverage::{Coverage, UNVOUCHED_LIFE};
use crate::cache::routes::route::Route;
use crate::config::RouteId;
use crate::resp;

const STRIPES: usize = 4096;
const SHARDS: usize = 8;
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

#[derive(Clone)]
pub enum LocalValue {
    Absent,
    /// Loaded while Redis could not take it.
    Unfilled(Arc<[u8]>),
    /// Good only in place of a failed load.
    LastKnown(Arc<[u8]>),
    /// A copy of Redis's reply, encoded, for the logins that Redis has given it to.
    Copy {
        frame: Arc<[u8]>,
        tracking: u64,
        readers: SmallVec<[u64; 2]>,
    },
}

impl LocalValue {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Absent => None,
            Self::Unfilled(value) | Self::LastKnown(value) => Some(value),
            Self::Copy { frame, .. } => resp::bulk_body(frame),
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

pub struct LocalCache {
    entries: Cache<Key, Stored, EntrySize, RandomState>,
    /// Each counts the invalidations of the keys that hash to it.
    versions: Vec<Mutex<u64>>,
    /// Odd while Redis reports every write to a local route; changes whenever one may be missed.
    tracking: AtomicU64,
    pub largest_value: usize,
}

impl LocalCache {
    pub fn new(bytes: usize) -> Self {
        let mut options = OptionsBuilder::new();
        options
            .shards(SHARDS)
            .weight_capacity(bytes as u64)
            .estimated_items_capacity(bytes / OVERHEAD);
        let options = options.build().expect("both capacities are set");
        Self {
            entries: Cache::with_options(
                options,
                EntrySize,
                RandomState::default(),
                DefaultLifecycle::default(),
            ),
            versions: (0..STRIPES).map(|_| Mutex::new(0)).collect(),
            tracking: AtomicU64::new(0),
            largest_value: bytes / SHARDS / 4,
        }
    }

    pub fn bytes(&self) -> u64 {
        self.entries.weight()
    }

    /// The entry, however old.
    #[inline]
    pub fn get(&self, route: &Route, key: &[u8]) -> Option<LocalEntry> {
        let (generation, entry) = self.entries.get(&Lookup(route.id, key))?;
        (generation == route.generation()).then_some(entry)
    }

    /// While the feed does not vouch for the route, an entry is fresh for a second at most.
    #[inline]
    pub fn fresh(&self, route: &Route, key: &[u8], now: Instant) -> Option<LocalValue> {
        let entry = self.get(route, key).filter(|entry| now < entry.fresh_until)?;
        (!route.coverage().is_doubtful() || now < entry.asked_at + UNVOUCHED_LIFE)
            .then_some(entry.value)
    }

    /// Redis's reply for the key, if there is a copy that this login may have.
    #[inline]
    pub fn copy(&self, route: &Route, key: &[u8], login: u64, now: Instant) -> Option<Arc<[u8]>> {
        let LocalValue::Copy { frame, tracking, readers } = self.fresh(route, key, now)? else {
            return None;
        };
        (self.tracking() == Some(tracking) && readers.contains(&login)).then_some(frame)
    }

    pub fn last_known(&self, route: &Route, key: &[u8], now: Instant) -> Option<Bytes> {
        let (generation, entry) = self.entries.get(&Lookup(route.id, key))?;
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
        let usable_until = asked_at + life + route.config.stale_for.unwrap_or_default();
        let version = self.version(key).lock();
        if *version != reservation.version {
            return;
        }
        if value.bytes().is_some_and(|bytes| bytes.len() > self.largest_value) {
            self.entries.remove(&Lookup(route.id, key));
        } else {
            let entry = LocalEntry { value, asked_at, fresh_until: asked_at + life, usable_until };
            self.entries.insert(Key(route.id, key.into()), (reservation.generation, entry));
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
        self.entries.remove_if(&Lookup(route.id, key), |(_, entry)| should_go(entry));
    }

    #[inline]
    pub fn tracking(&self) -> Option<u64> {
        Some(self.tracking.load(SeqCst)).filter(|period| period % 2 == 1)
    }

    /// Ends the current period of tracking, and every copy with it.
    pub fn restart_tracking(&self, live: bool) {
        self.tracking.store((self.tracking.load(SeqCst) | 1) + 1 + u64::from(live), SeqCst);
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
