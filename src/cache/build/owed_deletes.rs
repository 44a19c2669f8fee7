//! The keys that clients deleted or overwrote while Redis was down, whose old values must go when
//! it is back.
//!
//! Invariant: it is bounded, and a key leaves it only once Redis has deleted it.

use std::collections::btree_map::{BTreeMap, Entry};

use bytes::Bytes;
use parking_lot::Mutex;

use crate::cache::routes::route::RoutedKey;
use crate::config::RouteId;

const MOST_BYTES: usize = 16 << 20;
const OVERHEAD: usize = 128;

#[derive(Default)]
pub struct OwedDeletes(Mutex<Owed>);

#[derive(Default)]
struct Owed {
    keys: BTreeMap<(RouteId, Bytes), RoutedKey>,
    bytes: usize,
}

impl OwedDeletes {
    /// False if there is no room.
    pub fn add(&self, RoutedKey { route, key }: &RoutedKey) -> bool {
        let (Owed { keys, bytes }, key) = (&mut *self.0.lock(), Bytes::copy_from_slice(key));
        if let Entry::Vacant(entry) = keys.entry((route.id, key.clone())) {
            if *bytes + key.len() + OVERHEAD > MOST_BYTES {
                return false;
            }
            *bytes += key.len() + OVERHEAD;
            entry.insert(RoutedKey { route: route.clone(), key });
        }
        true
    }

    /// Up to `most` of those that pass `is_wanted`.
    pub fn some(&self, most: usize, is_wanted: impl Fn(&RoutedKey) -> bool) -> Vec<RoutedKey> {
        self.0.lock().keys.values().filter(|it| is_wanted(it)).take(most).cloned().collect()
    }

    pub fn remove(&self, deleted: &[RoutedKey]) {
        let Owed { keys, bytes } = &mut *self.0.lock();
        for RoutedKey { route, key } in deleted {
            if keys.remove(&(route.id, key.clone())).is_some() {
                *bytes -= key.len() + OVERHEAD;
            }
        }
    }
}
