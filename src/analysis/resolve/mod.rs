//! Turns parsed SQL into a `Model`. Each file takes one part of a query.

mod call;
mod expression;
mod from;
mod predicate;
mod query;
pub mod resolver;
mod scope;
mod select;
