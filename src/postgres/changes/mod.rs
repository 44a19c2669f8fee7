//! Row changes, from the replication slot or the outbox.

pub mod logical;
pub mod outbox;
pub mod outbox_cursor;
pub mod oversized;
pub mod pending_batch;
pub mod pgoutput;
pub mod position;
pub mod replication;
pub mod slot;
pub mod source;
