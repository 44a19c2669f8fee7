//! The keys whose values in Redis must go: those that were filled in memory while Redis was down,
//! and fills that overtook the news of a change.
//!
//! Invariant: it is bounded, and a key leaves it only once Redis has deleted or replaced it.

use std::collections::btree_map::{BTreeMap, Entry};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::cache::routes::route::{Route, RoutedKey};
use crate::config::RouteId;

const MOST_BYTES: usize = 16 << 20;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub struct OwedDeletes {
    keys: Mutex<BTreeMap<(RouteId, Bytes), RoutedKey>>,
    /// Written under the lock, and read without it by every hit.
    bytes: AtomicUsize,
    pub added: Notify,
}

impl OwedDeletes {
    /// False if there is no room.
    pub fn add(&self, RoutedKey { route, key }: &RoutedKey) -> bool {
        let (mut keys, key) = (self.keys.lock(), Bytes::copy_from_slice(key));
        if let Entry::Vacant(entry) = keys.entry((route.id, key.clone())) {
            if self.bytes.load(SeqCst) + key.len() + OVERHEAD > MOST_BYTES {
                return false;
            }
            self.bytes.fetch_add(key.len() + OVERHEAD, SeqCst);
            entry.insert(RoutedKey { route: route.clone(), key });
            self.added.notify_one();
        }
        true
    }

    #[inline]
    pub fn includes(&self, route: &Route, key: &[u8]) -> bool {
        self.bytes.load(SeqCst) > 0
            && self.keys.lock().contains_key(&(route.id, Bytes::copy_from_slice(key)))
    }

    /// Up to `most` of those that pass `is_wanted`.
    pub fn some(&self, most: usize, is_wanted: impl Fn(&RoutedKey) -> bool) -> Vec<RoutedKey> {
        self.keys.lock().values().filter(|it| is_wanted(it)).take(most).cloned().collect()
    }

    pub fn remove(&self, deleted: &[RoutedKey]) {
        for RoutedKey { route, key } in deleted.iter().filter(|_| self.bytes.load(SeqCst) > 0) {
            let mut keys = self.keys.lock();
            if keys.remove(&(route.id, key.clone())).is_some() {
                self.bytes.fetch_sub(key.len() + OVERHEAD, SeqCst);
            }
        }
    }
}
