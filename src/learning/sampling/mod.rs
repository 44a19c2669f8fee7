//! `init --from-redis`: routes from the keys and values that are in Redis.

mod by_name;
mod by_value;
mod probes;
pub mod sampler;
