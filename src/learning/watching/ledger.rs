//! What is remembered of each key that the application has used.
//!
//! Invariant: it holds a bounded number of bytes. Past that, keys go from the largest family, and first those
//! whose builds show nothing new.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::attribution::{Build, Look};
use super::timeline::{Marks, Origin};
use crate::learning::encoding::Encoding;

const MOST_BYTES: usize = 32 << 20;
const USUAL_BUILDS: usize = 24;
const MOST_BUILDS: usize = 200;
const MOST_MISSES: usize = 32;

#[derive(Default)]
pub struct KeyRecord {
    pub reads: u64,
    pub hits: u64,
    pub fills: u64,
    pub fills_with_ttl: u64,
    /// Fills with `NX`.
    pub adds: u64,
    pub deletes: u64,
    /// Fills that answered no miss, and found no value that had been read.
    pub unasked_fills: u64,
    /// Fills with other bytes after a hit: those that some SQL accounts for, and the rest.
    pub refreshes: u64,
    pub rewrites: u64,
    /// Fills with the same bytes after a hit.
    pub written_back: u64,
    /// By `EXPIRE` and the like.
    pub ttls_set: u64,
    /// By `INCR`, `LPUSH`, a script or the like.
    pub is_changed_in_place: bool,
    pub is_hash: bool,
    /// The version key whose value is part of it, and which has its builds.
    pub hangs_off: Option<Box<str>>,
    pub encoding: Option<Encoding>,
    pub builds: Vec<Build>,
    /// A hash of its last value, and the rows' text in that.
    pub digest: Option<u64>,
    pub marks: Marks,
    pub open_misses: Vec<Look>,
    /// Since its last write.
    pub last_hit: Option<Look>,
    counted_bytes: usize,
}

impl KeyRecord {
    pub fn note_miss(&mut self, miss: Look) {
        self.open_misses.retain(|it| it.connection != miss.connection);
        self.open_misses.drain(..usize::from(self.open_misses.len() == MOST_MISSES));
        self.open_misses.push(miss);
        (self.last_hit, self.digest) = (None, None);
    }

    /// Past the usual number, only one that shows something new is kept.
    pub fn add_build(&mut self, build: Build) {
        let is_new = || {
            let known: BTreeSet<_> = self.builds.iter().flat_map(origins).collect();
            origins(&build).any(|it| !known.contains(&it))
        };
        if self.builds.len() < USUAL_BUILDS || self.builds.len() < MOST_BUILDS && is_new() {
            self.builds.push(build);
        }
    }

    fn bytes(&self, key: &str) -> usize {
        let steps = self.builds.iter().flat_map(|it| &it.steps);
        let keys = |origin: &Origin| {
            if let Origin::Cache(_, keys) = origin {
                keys.iter().map(|it| it.len() + 32).sum()
            } else {
                0
            }
        };
        let steps: usize = steps
            .map(|it| {
                96 + keys(&it.origin)
                    + it.key_parts.iter().map(|it| it.text.len() + 96).sum::<usize>()
            })
            .sum();
        640 + key.len()
            + steps
            + self.builds.len() * 256
            + self.marks.len() * 80
            + self.open_misses.capacity() * 32
    }
}

/// The statements that a build seems to have run.
fn origins(build: &Build) -> impl Iterator<Item = &Origin> {
    let steps = build.steps.iter().filter(|it| matches!(it.origin, Origin::Read(_)));
    steps
        .filter(|it| {
            it.explains > 0
                || it
                    .during
                    .is_some_and(|it| build.anchors.is_empty() || build.anchors.contains(&it))
        })
        .map(|it| &it.origin)
}

#[derive(Default)]
pub struct Ledger {
    /// By database and key.
    pub records: HashMap<(u32, Box<str>), KeyRecord>,
    bytes: usize,
}

impl Ledger {
    pub fn update<T>(&mut self, db: u32, key: &str, change: impl FnOnce(&mut KeyRecord) -> T) -> T {
        let record = self.records.entry((db, key.into())).or_default();
        let outcome = change(record);
        let bytes = record.bytes(key);
        self.bytes = self.bytes + bytes - std::mem::replace(&mut record.counted_bytes, bytes);
        if self.bytes > MOST_BYTES {
            self.thin();
        }
        outcome
    }

    /// A family is the keys that begin with the same letters.
    fn thin(&mut self) {
        let family = |key: &str| -> String {
            key.split(char::is_numeric)
                .find(|it| it.len() > 1)
                .unwrap_or_default()
                .chars()
                .take(12)
                .collect()
        };
        let mut sizes = BTreeMap::<_, usize>::new();
        self.records
            .iter()
            .for_each(|((_, key), it)| *sizes.entry(family(key)).or_default() += it.counted_bytes);
        let largest = sizes.values().max().copied().unwrap_or_default();
        let (mut known, mut is_dropped) = (BTreeSet::new(), false);
        // The second pass is for when nearly every key shows something new.
        for spares_news in [true, false] {
            self.records.retain(|(_, key), record| {
                let family = family(key);
                let news = record
                    .builds
                    .iter()
                    .flat_map(origins)
                    .filter(|it| known.insert((family.clone(), (*it).clone())));
                let is_spared = spares_news && (sizes[&family] * 4 < largest || news.count() > 0);
                is_dropped ^= !is_spared;
                is_spared || !is_dropped
            });
            self.bytes = self.records.values().map(|it| it.counted_bytes).sum();
            if self.bytes < MOST_BYTES / 8 * 7 {
                break;
            }
        }
        self.records.shrink_to_fit();
    }
}
