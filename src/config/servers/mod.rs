//! `[redis]` and `[postgres]`: where the servers are, and how to log in.

pub mod changes;
pub mod libpq;
pub mod postgres_url;
pub mod redis_url;
pub mod secret;
pub mod servers;
