//! The one sidecar that reads Postgres's changes and deletes their keys.

pub mod action;
pub mod catalog_poller;
mod changed_keys;
pub mod election;
pub mod error;
pub mod history;
pub mod leader;
mod listed_batch;
mod lookup_fence;
mod lookups;
pub mod marks;
mod partial_changes;
mod position_pace;
pub mod purges;
pub mod replicas;
mod route_derivations;
mod route_facts;
mod step;
pub mod takeover;
pub mod term;
