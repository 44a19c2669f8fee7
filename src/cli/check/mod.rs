//! `snowshed check`.

pub mod command;
pub mod encodings;
pub mod postgres;
pub mod query_plans;
pub mod redis;
pub mod redis_acl;
pub mod report;
