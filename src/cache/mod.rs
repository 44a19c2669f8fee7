//! Reading through: validate, filter, negative cache, flight, lease, admit, load, fill.
//! `read.rs` is the path of one miss, top to bottom.

mod breaker;
mod budget;
mod convoy;
mod filter;
mod flight;
mod gate;
mod heat;
mod hold;
mod hot;
mod hottest;
mod invalidate;
mod lease;
mod loader;
mod memory;
mod permit;
mod read;
mod rebuild;
mod route;
mod screen;
mod shared;
mod tracking;
mod warm;

pub use budget::Budget;
pub use gate::Lane;
pub use hold::Holds;
pub use invalidate::RoutedKey;
pub use loader::run_loaders;
pub use permit::Permit;
pub use read::{Asker, Miss, Reader};
pub use rebuild::keep_filters;
pub use route::{Coverage, RouteState};
pub use shared::Cache;
pub use tracking::keep_tracking;
pub use warm::Warmed;
