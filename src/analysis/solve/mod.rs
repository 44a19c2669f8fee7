//! From a `Model` to the keys that each use of a table can affect.

pub mod equalities;
pub mod indexes;
pub mod joins;
pub mod path;
pub mod uses;
