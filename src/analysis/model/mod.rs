//! A query with its names resolved: the rows that it combines, and what must hold among them.

pub mod condition;
pub mod flow;
pub mod model;
pub mod term;
