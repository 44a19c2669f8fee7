//! The one sidecar that reads Postgres's changes and deletes their keys.

pub mod action;
mod bid;
pub mod candidate;
pub mod catalog_poller;
mod changed_keys;
pub mod election;
pub mod error;
pub mod history;
pub mod leader;
mod lookup_fence;
pub mod marks;
mod position_pace;
pub mod purge;
pub mod purge_tracker;
mod shared_scan;
pub mod slot_wait;
pub mod takeover;
pub mod term;
