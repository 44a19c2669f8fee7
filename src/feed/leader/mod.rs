//! The one sidecar that reads Postgres's changes and deletes their keys.

pub mod action;
pub mod catalog_poller;
mod changed_keys;
pub mod election;
pub mod error;
pub mod history;
pub mod leader;
mod lookup_fence;
pub mod marks;
mod position_pace;
pub mod purges;
pub mod takeover;
pub mod term;
