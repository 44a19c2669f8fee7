//! Removing every key of a route, by scanning Redis or from an index.

pub mod key_index;
pub mod scan;
