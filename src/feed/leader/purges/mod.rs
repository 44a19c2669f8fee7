//! Which routes are owed a purge, and carrying those out.

pub mod running;
pub mod shared_scan;
pub mod tracker;
