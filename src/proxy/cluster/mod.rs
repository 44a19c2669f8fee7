//! Makes a Redis Cluster look like one plain Redis.

mod disguise;
mod merge;
mod relay;
mod routing;
mod transaction;

pub use disguise::{as_standalone_hello, without_redirect};
pub use routing::Cluster;
