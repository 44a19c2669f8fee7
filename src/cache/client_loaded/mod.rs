//! Client-loaded routes: who gets nil, which fills stay, and what observing finds.

pub mod build_waiter;
mod clock;
pub mod fill_guard;
pub mod habits;
pub mod holds;
pub mod miss_count;
pub mod observer;
pub mod open_misses;
pub mod owed_builds;
pub mod owed_deletes;
pub mod rebuilds;
pub mod recent_changes;
pub mod recent_keys;
mod record_allowance;
pub mod record_call;
pub mod record_store;
pub mod route_builds;
mod row_check;
pub mod shared_look;
pub mod suspects;
pub mod write;
