//! What one client has in flight on routed keys.
//!
//! Invariant: it may report a conflict that is not there, but never misses one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::script_writes::ScriptWrites;
use crate::cache::OwedBuilds;

#[derive(Default)]
pub struct InFlightKeys {
    /// Reads that may yet turn into loads, and a bit for each of their keys.
    reads: Cell<usize>,
    keys: [Cell<u64>; 4],
    /// A bit for each key under `WATCH`.
    watched: [Cell<u64>; 4],
    /// When the latest read arrived, and how long it waited at the barrier.
    pub last_read: Cell<Option<(Instant, Duration)>>,
    pub writes: Cell<usize>,
    pub script_writes: ScriptWrites,
    pub builds: Rc<OwedBuilds>,
    /// Whether a read may ask Redis again for keys that have no route.
    pub may_reread_unrouted: Cell<bool>,
    /// Held by a write that is being made again, and by a read that must follow it.
    pub repeats: tokio::sync::Mutex<()>,
}

impl InFlightKeys {
    #[inline]
    pub fn begin_read(&self) {
        self.reads.update(|count| count + 1);
    }

    #[inline]
    pub fn add(&self, key: &[u8]) {
        let (word, bit) = place(key);
        self.keys[word].update(|bits| bits | bit);
    }

    #[inline]
    pub fn end_read(&self) {
        self.reads.update(|count| count - 1);
        if self.reads.get() == 0 {
            self.keys.iter().for_each(|word| word.set(0));
            self.may_reread_unrouted.set(false);
        }
    }

    pub fn watch(&self, key: &[u8]) {
        let (word, bit) = place(key);
        self.watched[word].update(|bits| bits | bit);
    }

    pub fn unwatch(&self) {
        self.watched.iter().for_each(|word| word.set(0));
    }

    pub fn may_be_watching(&self, key: &[u8]) -> bool {
        let (word, bit) = place(key);
        self.watched[word].get() & bit != 0
    }

    #[inline]
    pub fn has_one_read(&self) -> bool {
        self.reads.get() == 1
    }

    /// How many reads there are, if they seem all to be of one key.
    pub fn reads_of_one_key(&self) -> Option<usize> {
        let keys: u32 = self.keys.iter().map(|word| word.get().count_ones()).sum();
        (keys == 1).then_some(self.reads.get())
    }

    pub fn has_reads(&self) -> bool {
        self.reads.get() > 0
    }

    pub fn may_be_reading(&self, key: &[u8]) -> bool {
        let (word, bit) = place(key);
        self.keys[word].get() & bit != 0
    }
}

/// Blind to padding, signs, dashes, braces and case, so that a key's spellings share a place.
#[inline]
fn place(key: &[u8]) -> (usize, u64) {
    let telling = key.iter().filter(|byte| !matches!(byte, b'0' | b'+' | b'-' | b'{' | b'}'));
    let hash = telling.fold(0_u8, |hash, byte| hash.wrapping_mul(31).wrapping_add(byte | 0x20));
    (usize::from(hash >> 6), 1 << (hash & 63))
}
