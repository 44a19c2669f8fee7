//! The Bloom filter of the keys that exist.

pub mod bloom;
