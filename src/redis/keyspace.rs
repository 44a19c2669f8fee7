//! The names of snowshed's own keys, in format 1.
//!
//! Invariant: these names are shared with other releases, so they never change within a format.
//! A companion hashes to the same Cluster slot as its key.

use std::sync::LazyLock;

use crate::key::glob_of_any;

pub const SLOTS: usize = 16384;

pub fn key_slot(key: &[u8]) -> u16 {
    redis_protocol::redis_keyslot(key)
}

/// A key of snowshed's that is kept beside one of the application's.
#[derive(Clone, Copy)]
pub enum Companion {
    Lease,
    BuildRecord,
    /// The application has just deleted or overwritten an observed key.
    Invalidated,
}

impl Companion {
    fn name(self) -> &'static [u8] {
        match self {
            Self::Lease => b"lease",
            Self::BuildRecord => b"build",
            Self::Invalidated => b"invalidated",
        }
    }
}

pub struct Keyspace {
    prefix: String,
    /// For each slot, the smallest number whose decimal spelling hashes to it.
    tags: LazyLock<Vec<u32>>,
}

impl Keyspace {
    pub fn new(namespace: &str) -> Self {
        Self { prefix: format!("{namespace}:1:"), tags: LazyLock::new(find_tags) }
    }

    pub fn is_own(&self, name: &[u8]) -> bool {
        name.starts_with(self.prefix.as_bytes())
    }

    pub fn lease(&self, key: &[u8]) -> Vec<u8> {
        self.beside(Companion::Lease, key)
    }

    pub fn beside(&self, companion: Companion, key: &[u8]) -> Vec<u8> {
        self.with_name(companion, key, |parts| parts.concat())
    }

    /// Hands `take` the same name in parts.
    pub fn with_name<T>(
        &self,
        companion: Companion,
        key: &[u8],
        take: impl FnOnce(&[&[u8]]) -> T,
    ) -> T {
        let mut digits = itoa::Buffer::new();
        let tag = digits.format(self.tags[usize::from(key_slot(key))]);
        take(&[self.prefix.as_bytes(), companion.name(), b":{", tag.as_bytes(), b"}:", key])
    }

    /// What the names of all such companions start with.
    pub fn prefix(&self, companion: Companion) -> Vec<u8> {
        [self.prefix.as_bytes(), companion.name(), b":{"].concat()
    }

    /// Matches those companions of all keys that start with one of `prefixes`, and perhaps a few more.
    pub fn pattern(&self, companions: &[Companion], prefixes: &[&[u8]]) -> Vec<u8> {
        let ours: Vec<_> = companions.iter().map(|it| self.prefix(*it)).collect();
        [&glob_of_any(&ours)[..], b"}:", &glob_of_any(prefixes)].concat()
    }

    /// The key that `companion` is kept beside.
    pub fn key_of<'a>(&self, companion: &'a [u8]) -> Option<&'a [u8]> {
        companion.get(memchr::memchr(b'}', companion)? + 2..)
    }

    /// The feed's position as the node that holds `slot` last heard it.
    pub fn mark(&self, slot: u16) -> Vec<u8> {
        format!("{}mark:{{{}}}", self.prefix, self.tags[usize::from(slot) % SLOTS]).into_bytes()
    }

    /// One of the feed's keys, which share a slot so that one script can use them all.
    pub fn feed(&self, name: &str) -> Vec<u8> {
        format!("{}{{feed}}:{name}", self.prefix).into_bytes()
    }
}

fn find_tags() -> Vec<u32> {
    let (mut tags, mut missing) = (vec![u32::MAX; SLOTS], SLOTS);
    let mut digits = itoa::Buffer::new();
    for number in 0.. {
        let tag = &mut tags[usize::from(key_slot(digits.format(number).as_bytes()))];
        if *tag == u32::MAX {
            (*tag, missing) = (number, missing - 1);
        }
        if missing == 0 {
            break;
        }
    }
    tags
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_one_is_fixed() {
        let keyspace = Keyspace::new("ns");
        assert_eq!(keyspace.lease(b"7"), b"ns:1:lease:{7}:7");
        assert_eq!(keyspace.beside(Companion::BuildRecord, b"7"), b"ns:1:build:{7}:7");
        assert_eq!(keyspace.mark(0), b"ns:1:mark:{3560}");
        assert_eq!(keyspace.feed("stream"), b"ns:1:{feed}:stream");
    }

    #[test]
    fn a_lease_shares_its_keys_slot_whatever_braces_the_key_has() {
        let keyspace = Keyspace::new("ns");
        for key in ["product:1", "a{b}c", "{}x{y}", "}{", "{", "\u{0}"].map(str::as_bytes) {
            let lease = keyspace.lease(key);
            assert_eq!((key_slot(&lease), keyspace.key_of(&lease)), (key_slot(key), Some(key)));
        }
    }
}
