//! A route's SQL: making it, loading with it, and listing its keys.

mod describe;
pub mod generic_plan;
mod key_rows;
pub mod load;
mod lookup;
mod parameters;
mod placeholder_kinds;
pub mod plan;
pub mod scan;
pub mod separated_values;
mod value;
