//! URLs, TLS, logging in and session settings.

pub mod bridge;
pub mod connection;
pub mod database;
pub mod defaults;
pub mod idle_connections;
pub mod login;
pub mod names;
pub mod overheard;
pub mod pgpass;
pub mod relayed_login;
pub mod replica;
mod scram;
pub mod server_identity;
pub mod session;
pub mod target;
pub mod wire;
