//! A route's SQL: making it, loading with it, and listing its keys.

pub mod load;
pub mod plan;
pub mod scan;
