//! Stands between an application and both of its servers, and overhears them.

mod postgres_tap;
mod pump;
mod redis_tap;
pub mod relays;
