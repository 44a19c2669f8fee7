//! Redis's side of a client: a shared connection, or a dedicated one.

pub mod client_info;
pub mod dedicated;
pub mod needs;

pub mod stateful;
pub mod to_cluster;
pub mod upstream;
