//! Why a sidecar cannot lead, or can no longer. Invariant: only a failure of Redis is tried again.

use crate::redis::Failure;

#[derive(Debug, thiserror::Error)]
pub enum LeaderError {
    #[error(transparent)]
    Redis(#[from] Failure),
    #[error(transparent)]
    Postgres(#[from] crate::postgres::Error),
    #[error("another sidecar has taken over")]
    Deposed,
    #[error("Postgres's address now leads to another server")]
    Moved,
}
