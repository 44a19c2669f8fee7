//! Reads and writes of keys that match a route.

mod amendment;
mod batched_read;
mod field_writes;
mod fill_batch;
pub mod fills;
pub mod outage_transaction;
mod pending_read;
mod pending_write;
mod plain_set;
mod preloads;
mod preparation;
pub mod reads;
mod respelling;
pub mod sampling;
pub mod tracking;
mod ttl_read;
mod window;
mod write_plan;
pub mod writes;
