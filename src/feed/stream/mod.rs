//! The Redis Stream through which sidecars hear of changes.

pub mod abridger;
pub mod announcer;
pub mod change_stream;
pub mod format;
