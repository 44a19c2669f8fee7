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

pub use command::{Command, LoginCommand, ReadOp, local_only_setting};
pub use login::local_only::LocalOnly;
pub use login::login_checker::LoginChecker;
pub use server::{Server, WorkerHeartbeats};
