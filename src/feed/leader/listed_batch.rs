//! What the stream is told of one batch. Invariant: its partial keys take a bounded number of bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use crate::cache::{Route, RoutedKey};
use crate::key::PartialKey;

/// For each route. More than this stand for all of its keys.
const MOST_PARTIAL_KEYS: usize = 256;

#[derive(Default)]
pub struct ListedBatch {
    pub keys: Rc<[RoutedKey]>,
    pub partial_keys: BTreeMap<String, BTreeSet<PartialKey>>,
}

impl ListedBatch {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.partial_keys.is_empty()
    }

    pub fn add_partial(&mut self, route: &Route, partial: PartialKey) {
        let listed = self.partial_keys.entry(route.name.clone()).or_default();
        // Only the judging of fills asks which keys they are.
        if !route.config.kind.is_guarded() || listed.len() == MOST_PARTIAL_KEYS {
            *listed = [PartialKey::EVERY_KEY].into();
        } else if !listed.contains(&PartialKey::EVERY_KEY) {
            listed.insert(partial);
        }
    }
}
