//! Connections to one Redis server.

pub mod connect_order;
pub mod link;
pub mod node;
pub mod pool;
pub mod profile;
pub mod pump;
pub mod ticket;
