//! `snowshed check`.

pub mod command;
pub mod encodings;
mod lookups;
pub mod postgres;

pub mod redis;
pub mod redis_acl;
mod replicas;
pub mod report;
