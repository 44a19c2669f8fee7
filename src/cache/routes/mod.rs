//! A route while it runs, and the table that finds it for a key.

pub mod coverage;
mod prefix_index;
pub mod route;
pub mod table;
