//! The Bloom filter of the keys that exist.

pub mod bloom;
pub mod rebuild;
