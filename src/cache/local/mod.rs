//! What this process remembers about keys.

pub mod catch_ups;
pub mod local_cache;
pub mod tracking;
