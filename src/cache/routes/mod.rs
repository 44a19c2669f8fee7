//! A route while it runs, and the table that finds it for a key.

pub mod coverage;
pub mod fingerprint;
pub mod ownership;
mod prefix_index;
pub mod route;
pub mod table;
