//! `snowshed init`.

mod children_route;
pub mod command;
pub mod proposed_config;
mod table_route;
