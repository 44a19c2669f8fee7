//! One Redis server and whether it answers.
//!
//! Invariant: any thread may mark a node down, and only a probe that it answered marks it up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::Profile;
use crate::metrics::Metrics;
use crate::net::{Address, Tls};
use crate::resp;

/// Why a command has no reply, or none that snowshed can use.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Down(Arc<str>),
    /// The command may have been carried out.
    #[error("the connection to Redis was lost: {0}")]
    Lost(Arc<str>),
    /// Redis no longer accepts the connection's profile.
    #[error("Redis refused the login: {0}")]
    Refused(Arc<str>),
    /// Redis answered one of snowshed's own commands with this error.
    #[error("Redis said: {0}")]
    Error(Arc<str>),
    /// snowshed cannot do this as it is set up; the text says what to change.
    #[error("{0}")]
    Unfit(Arc<str>),
}

impl Failure {
    /// Whether Redis gave no answer, as against a refusal.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Down(_) | Self::Lost(_))
    }

    pub fn reply(&self) -> Bytes {
        resp::error("ERR", self)
    }
}

/// Whether a reply says that Redis is there but has no data to offer for now.
pub fn is_unavailable(reply: &[u8]) -> bool {
    [&b"-LOADING "[..], b"-MASTERDOWN ", b"-CLUSTERDOWN ", b"-BUSY "]
        .iter()
        .any(|code| reply.starts_with(code))
}

/// What all the nodes of one deployment have in common.
pub struct Common {
    pub timeout: Duration,
    pub tls: Option<Tls>,
    pub metrics: Arc<Metrics>,
    /// Goes up whenever the data behind an address may have been replaced.
    pub era: AtomicU64,
    /// Asks for another look at the deployment.
    pub recheck: Notify,
}

pub struct Node {
    pub address: Address,
    pub(super) common: Arc<Common>,
    down: AtomicBool,
    cause: Mutex<Arc<str>>,
    /// Whose write it last refused.
    refused_writer: Mutex<Option<Profile>>,
    retired: watch::Sender<bool>,
}

impl Node {
    pub(super) fn new(address: Address, common: Arc<Common>) -> Arc<Self> {
        let (down, cause, refused_writer, retired) = Default::default();
        Arc::new(Self { address, common, down, cause, refused_writer, retired })
    }

    #[inline]
    pub fn check(&self) -> Result<(), Failure> {
        if self.down.load(SeqCst) { Err(Failure::Down(self.cause.lock().clone())) } else { Ok(()) }
    }

    pub(super) fn mark_down(&self, why: impl std::fmt::Display) -> Failure {
        let cause: Arc<str> = format!("Redis at {} is down: {why}", self.address).into();
        *self.cause.lock() = cause.clone();
        if !self.down.swap(true, SeqCst) {
            tracing::warn!("{cause}");
            self.lose_continuity();
            self.common.recheck.notify_one();
        }
        Failure::Down(cause)
    }

    /// Keeps this node's fall out of the log: one that is already down has nothing to report.
    pub(super) fn mute(&self) {
        self.down.store(true, SeqCst);
    }

    pub(super) fn mark_up(&self) {
        if self.down.swap(false, SeqCst) {
            tracing::info!("Redis at {} is back", self.address);
        }
    }

    pub(super) fn lose_continuity(&self) {
        self.common.era.fetch_add(1, SeqCst);
    }

    /// A `READONLY` error is how a demoted primary shows itself.
    pub(super) fn note_refused_write(&self, writer: &Profile) {
        if self.refused_writer.lock().replace(writer.clone()).is_none() {
            self.common.recheck.notify_one();
        }
    }

    pub(super) fn take_refused_writer(&self) -> Option<Profile> {
        self.refused_writer.lock().take()
    }

    /// Ends every connection to this node, on every thread.
    pub(super) fn retire(&self) {
        self.retired.send_replace(true);
    }

    pub fn is_retired(&self) -> bool {
        *self.retired.borrow()
    }

    pub(super) async fn retirement(&self) {
        self.retired.subscribe().wait_for(|retired| *retired).await.ok();
    }
}
