//! Which Redis servers there are, and which holds a key.

pub mod address_watch;
pub mod discovery;
pub mod outage;
pub mod shards;
pub mod topology;
