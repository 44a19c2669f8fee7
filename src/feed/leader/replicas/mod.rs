//! What the leader does for applications that build their values from replicas.

pub mod repeats;
pub mod watch;
