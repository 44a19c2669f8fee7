//! Reading from standbys, where that gives what the primary would.

pub mod log_places;
pub mod pool;
mod primary_probe;
