//! From a route's SQL, and a description of the catalog, to the changes that can affect a key.
//! It does no I/O, so every sidecar that sees the same catalog comes to the same answer.
//!
//! Invariant: it is never too narrow. What it cannot prove reaches every key.

mod analysed;
mod catalog;
mod dependency;
mod model;
mod resolve;
mod schemas;
mod solve;
mod syntax;
#[cfg(test)]
mod tests;

pub use analysed::{Analysed, analyse, analyse_keys, missing_indexes, missing_relations};
pub use catalog::{Catalog, Column, Relation, Table, Type, View, quoted};
pub use dependency::{Dependency, Gap, Listing, Reach, merge};
pub use model::term::{Comparisons, Parameter};
pub use schemas::{bare_relations, with_schemas};
pub use syntax::Unreadable;
