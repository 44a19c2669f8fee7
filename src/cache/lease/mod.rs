//! Fills and deletes in Redis, and the leases that order them.

pub mod invalidator;
pub mod lease;
pub mod script_batch;
pub mod store;
pub mod waiters;
