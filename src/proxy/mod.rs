//! Serving clients. `session.rs` is the loop of one client, and `get.rs` the path of one `GET`.

mod cluster;
mod doorman;
mod forward;
mod get;
mod hazards;
mod identity;
mod intake;
mod jitter;
mod private;
mod reads;
mod replies;
mod scripts;
mod server;
mod session;
mod stateful;
mod verb;
mod worker;
mod writes;
mod written;

pub use server::{Pulses, Server};
