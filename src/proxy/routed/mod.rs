//! Reads and writes of keys that match a route.

mod destination;
pub mod field_writes;
pub mod fill_batch;
pub mod fill_command;
pub mod fills;
mod forwarded_read;
pub mod jitter;
pub mod pending_read;
pub mod pending_write;
mod plain_set;
pub mod reads;
pub mod respelling;
pub mod writes;
