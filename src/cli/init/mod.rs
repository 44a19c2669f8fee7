//! `snowshed init`.

pub mod children_route;
pub mod command;
pub mod doubts;
pub mod from_redis;
pub mod key_groups;
pub mod table_match;
pub mod table_route;
