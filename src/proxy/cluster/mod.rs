//! Makes a Redis Cluster look like one plain Redis.

pub mod dispatcher;
pub mod merge;
pub mod routing;
pub mod session;
pub mod standalone;
