//! One route's keys in the leader's index, found by their parts. It does no I/O.
//!
//! Invariant: a key leaves only by being taken, or if Redis has not reported it since it was seen
//! to be gone.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;

use crate::cache::routes::ownership::Ownership;
use crate::cache::routes::route::Route;
use crate::key::PartialKey;

/// For the key itself, and again for each way of finding it.
const KEY_OVERHEAD: usize = 80;
const MOST_SHAPES: usize = 8;

pub struct KeyList {
    route: Arc<Route>,
    /// Each with the number of its last report.
    keys: HashMap<Bytes, u64>,
    reports: u64,
    /// For each `PartialKey::given` that has been asked for. Nothing stands for a key that matches any.
    by_parts: BTreeMap<u32, BTreeSet<(Option<PartialKey>, Bytes)>>,
    /// Those that may be the application's own, and `KeyEvidence::known_values` when they were judged.
    doubtful: HashSet<Bytes>,
    known_values: usize,
    key_bytes: usize,
}

impl KeyList {
    pub fn new(route: &Arc<Route>) -> Self {
        let (keys, by_parts, doubtful) = Default::default();
        Self {
            route: route.clone(),
            keys,
            reports: 0,
            by_parts,
            doubtful,
            known_values: 0,
            key_bytes: 0,
        }
    }

    pub fn bytes(&self) -> usize {
        let entries = self.keys.len() * (1 + self.by_parts.len()) + self.doubtful.len();
        self.key_bytes + entries * KEY_OVERHEAD
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn has_doubtful_keys(&self) -> bool {
        !self.doubtful.is_empty()
    }

    pub fn add(&mut self, key: &[u8]) {
        self.reports += 1;
        if let Some(report) = self.keys.get_mut(key) {
            return *report = self.reports;
        }
        let key = Bytes::copy_from_slice(key);
        match self.route.ownership(&key) {
            Ownership::Foreign => {}
            Ownership::Doubtful => {
                self.key_bytes += key.len() * usize::from(self.doubtful.insert(key.clone()))
            }
            Ownership::Owned => {
                for (given, listed) in &mut self.by_parts {
                    listed.extend(entries(&self.route, *given, &key));
                }
                self.key_bytes += key.len();
                self.keys.insert(key, self.reports);
            }
        }
    }

    pub fn take(&mut self, partial: PartialKey) -> Vec<Bytes> {
        self.judge_doubtful_again();
        let is_new_shape = !self.by_parts.contains_key(&partial.given);
        let taken: Vec<_> = if partial.given == 0
            || is_new_shape && self.by_parts.len() == MOST_SHAPES
        {
            self.keys.keys().cloned().collect()
        } else {
            let all = || {
                self.keys.keys().flat_map(|key| entries(&self.route, partial.given, key)).collect()
            };
            let listed = self.by_parts.entry(partial.given).or_insert_with(all);
            let matching = |wanted| {
                listed.range((wanted, Bytes::new())..).take_while(move |(it, _)| *it == wanted)
            };
            matching(None).chain(matching(Some(partial))).map(|(_, key)| key.clone()).collect()
        };
        taken.iter().for_each(|key| self.remove(key));
        self.keys.shrink_to(self.keys.len() * 4);
        taken
    }

    /// Every key, and the number of the last report so far.
    pub fn snapshot(&self) -> (Vec<Bytes>, u64) {
        (self.keys.keys().cloned().collect(), self.reports)
    }

    /// Redis has been seen to lack the key, after report number `as_of`.
    pub fn note_gone(&mut self, key: &Bytes, as_of: u64) {
        if self.keys.get(key).is_some_and(|report| *report <= as_of) {
            self.remove(key);
        }
    }

    fn remove(&mut self, key: &Bytes) {
        if self.keys.remove(key).is_some() {
            self.key_bytes -= key.len();
            for (given, listed) in &mut self.by_parts {
                entries(&self.route, *given, key).iter().for_each(|entry| _ = listed.remove(entry));
            }
        }
    }

    fn judge_doubtful_again(&mut self) {
        let known = self.route.evidence.known_values();
        if std::mem::replace(&mut self.known_values, known) != known {
            for key in std::mem::take(&mut self.doubtful) {
                self.key_bytes -= key.len();
                self.add(&key);
            }
        }
    }
}

fn entries(route: &Route, given: u32, key: &Bytes) -> Vec<(Option<PartialKey>, Bytes)> {
    match PartialKey::of_key(&route.config.key, given, key) {
        Some(matches) => matches.into_iter().map(|it| (Some(it), key.clone())).collect(),
        None => vec![(None, key.clone())],
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, RouteId};

    #[test]
    fn a_key_is_taken_by_its_parts_and_stays_if_it_is_written_while_it_is_looked_for() {
        let config = Config::parse(
            None,
            "[[route]]\nkey = 'k:{a}:{b}'\nloader = 'client'",
            Default::default(),
        )
        .unwrap();
        let route = Arc::new(Route::new(RouteId::default(), &config.routes[0], Vec::new(), None));
        let (mut list, of) =
            (KeyList::new(&route), |a| PartialKey::new(&route.config.key, &[Some(a), None]));
        ["k:1:x", "k:2:x", "k:3:x"].iter().for_each(|key| list.add(key.as_bytes()));
        assert_eq!(list.take(of("1")), ["k:1:x"]);
        let (keys, as_of) = list.snapshot();
        list.add(b"k:2:x");
        keys.iter().for_each(|key| list.note_gone(key, as_of));
        assert_eq!([list.take(of("3")), list.take(of("2"))], [vec![], vec![Bytes::from("k:2:x")]]);
        assert_eq!(list.bytes(), 0);
    }
}
