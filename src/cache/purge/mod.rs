//! Finding the keys of a route that no row names, by scanning Redis or from an index.

pub mod key_index;
mod key_list;
mod presence;
pub mod scan;
