//! Serving clients. `session.rs` is the loop of one client, and `routed/reads.rs` starts one `GET`.

mod client;
mod clients;
mod cluster;
mod hash_read;
mod login;
mod read_op;
mod routed;
mod server;
mod session;
mod upstream;
mod verb;
mod worker;

pub use server::{Server, WorkerHeartbeats};
