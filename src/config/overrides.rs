//! What flags and variables say. Invariant: each comes before the same setting in the file.

use super::{PostgresUrl, RedisUrl, Secret};
use crate::net::Address;

#[derive(Default)]
pub struct Overrides {
    pub listen: Option<Address>,
    pub admin: Option<Address>,
    pub namespace: Option<String>,
    pub workers: Option<usize>,
    pub redis: Option<RedisUrl>,
    pub redis_password: Option<Secret>,
    pub postgres: Option<PostgresUrl>,
    pub postgres_direct: Option<PostgresUrl>,
    pub postgres_password: Option<Secret>,
    pub sentinel_password: Option<Secret>,
    /// Key templates and their tables. If there are any, they replace the file's routes.
    pub routes: Vec<(String, String)>,
}
