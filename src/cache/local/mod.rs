//! What this process remembers about keys.

pub mod local_cache;
pub mod tracking;
