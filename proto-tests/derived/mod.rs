//! A route gives its SQL, and snowshed works out what it depends on.

mod cases;
mod generator;
mod property;
