//! What a route depends on: the analysis of its SQL, checked against Postgres and joined with
//! what the route declares.

pub mod derivation;
pub mod key_listing;
mod placeholder_kinds;
mod policies;
mod statements;
