//! The time for builds and holds. Invariant: it is the runtime's, which the simulation can drive.

pub fn now() -> std::time::Instant {
    tokio::time::Instant::now().into_std()
}
