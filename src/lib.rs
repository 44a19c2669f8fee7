//! snowshed: a Redis sidecar that reads through to Postgres. `docs/architecture.md` is the map.
//!
//! This is not a public interface. It is a library only so that the simulation and the fuzzer can
//! link it, and anything in it may change in any release.

mod admin;
pub mod analysis;
mod app;
pub mod cache;
pub mod cli;
pub mod config;
pub mod context;
pub mod feed;
mod fleet;
pub mod key;
mod learning;
pub mod metrics;
pub mod net;
pub mod postgres;
mod problems;
mod proxy;
pub mod redis;
pub mod resp;
