//! Serving clients. `session.rs` is the loop of one client, and `routed/reads.rs` starts one `GET`.

mod client;
mod clients;
mod cluster;
mod command;
mod login;

mod routed;
mod server;
mod session;
mod transaction;
mod upstream;
mod worker;

pub use server::{Server, WorkerHeartbeats};
