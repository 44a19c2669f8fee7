//! A route's SQL: making it, loading with it, and listing its keys.

mod describe;
pub mod generic_plan;
mod giving_way;
pub mod key_rows;
pub mod load;
pub mod lookup;
pub mod parameters;
pub mod plan;
mod sample;
pub mod scan;
pub mod separated_values;
mod value;
