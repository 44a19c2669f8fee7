//! One Redis server and whether it answers.
//!
//! Invariant: any thread may mark a node stalled or down, and only a probe that it answered marks
//! it up.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::profile::Profile;
use crate::metrics::Metrics;
use crate::net::{Address, Stream, Tls};
use crate::resp;

/// Why a command has no reply, or none that snowshed can use.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The command was not sent.
    #[error("{0}")]
    Down(Arc<str>),
    /// Redis is late, but may only be busy. Only what is safe to repeat fails in this way.
    #[error("{0}")]
    Stalled(Arc<str>),
    /// The command was sent, and its time has run out.
    #[error("{0}")]
    Silent(Arc<str>),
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
        matches!(self, Self::Down(_) | Self::Stalled(_) | Self::Silent(_) | Self::Lost(_))
    }

    /// The same, or an answer that it has no data for now.
    pub fn is_unavailable(&self) -> bool {
        self.is_outage() || is_unavailable(&self.reply())
    }

    /// Whether Redis answered with this error code, which is the first word of its message.
    pub fn has_code(&self, code: &str) -> bool {
        matches!(self, Self::Error(said) if said.split(' ').next() == Some(code))
    }

    /// Whether Redis lacks the command, or its subcommand.
    pub fn is_unknown_command(&self) -> bool {
        self.reply().starts_with(b"-ERR unknown ")
    }

    /// Whether no node would take the command.
    pub fn is_unserved(&self) -> bool {
        matches!(self, Self::Down(_)) || self.reply().starts_with(b"-CLUSTERDOWN Hash slot")
    }

    /// Whether a script's keys lie on two nodes, as they do for as long as their slot is being moved.
    pub fn is_split_slot(&self) -> bool {
        matches!(self, Self::Error(said) if said.starts_with("TRYAGAIN Multiple keys"))
    }

    /// Libraries take `LOADING` for an outage after which a retry is safe, and `ERR` for a fault.
    pub fn reply(&self) -> Bytes {
        match self {
            Self::Down(_) | Self::Stalled(_) => resp::error("LOADING", self),
            Self::Error(said) => format!("-{said}\r\n").into(),
            _ => resp::error("ERR", self),
        }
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
    pub forwarding_timeout: Duration,
    pub tls: Option<Tls>,
    pub metrics: Arc<Metrics>,
    /// Goes up whenever the data behind an address may have been replaced.
    pub era: AtomicU64,
    /// Asks for another look at the deployment.
    pub recheck: Notify,
}

/// Whose commands a connection carries.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Sender {
    /// They have another way to go, so they give up early.
    Snowshed,
    /// They have none, so they wait out a stall.
    #[default]
    Clients,
}

pub struct Node {
    pub address: Address,
    pub common: Arc<Common>,
    /// Set while `trouble` is, so that the usual case takes no lock.
    is_troubled: AtomicBool,
    /// `Stalled` or `Down`, and since when.
    trouble: Mutex<Option<(Failure, Instant)>>,
    /// Whose write it last refused.
    refused_writer: Mutex<Option<Profile>>,
    retired: watch::Sender<bool>,
}

impl Node {
    pub fn new(address: Address, common: Arc<Common>) -> Arc<Self> {
        let (is_troubled, trouble, refused_writer, retired) = Default::default();
        Arc::new(Self { address, common, is_troubled, trouble, refused_writer, retired })
    }

    pub async fn dial(&self) -> std::io::Result<Stream> {
        let stream = self.address.dial().await?;
        match &self.common.tls {
            Some(tls) => Ok(tls.wrap(self.address.host(), stream).await?.stream),
            None => Ok(stream),
        }
    }

    #[inline]
    pub fn check(&self) -> Result<(), Failure> {
        if !self.is_troubled.load(SeqCst) {
            return Ok(());
        }
        self.trouble.lock().as_ref().map_or(Ok(()), |(failure, _)| Err(failure.clone()))
    }

    #[inline]
    pub fn check_for(&self, sender: Sender) -> Result<(), Failure> {
        match self.check() {
            Err(Failure::Stalled(_)) if sender == Sender::Clients => Ok(()),
            outcome => outcome,
        }
    }

    pub fn mark_down(&self, why: impl std::fmt::Display) -> Failure {
        self.mark(Failure::Down(format!("Redis at {} is down: {why}", self.address).into()))
    }

    /// For a connection that has had no reply for `waited`.
    pub fn mark_silent(&self, waited: Duration) -> Failure {
        let why = format!("no reply in {}", humantime::format_duration(waited));
        let earlier = match &*self.trouble.lock() {
            Some((Failure::Stalled(_), since)) => since.elapsed(),
            Some(_) => Duration::MAX,
            None => Duration::ZERO,
        };
        if waited.saturating_add(earlier) >= self.common.forwarding_timeout {
            return Failure::Silent(self.mark_down(why).to_string().into());
        }
        self.mark(Failure::Stalled(
            format!("Redis at {} is slow or down: {why}", self.address).into(),
        ))
    }

    fn mark(&self, failure: Failure) -> Failure {
        let mut trouble = self.trouble.lock();
        let since = trouble.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        *trouble = Some((failure.clone(), since));
        if !self.is_troubled.swap(true, SeqCst) {
            tracing::warn!("{failure}");
            self.lose_continuity();
            self.common.recheck.notify_one();
        }
        failure
    }

    /// Keeps this node's fall out of the log: one that is already troubled has nothing to report.
    pub fn mute(&self) {
        self.is_troubled.store(true, SeqCst);
    }

    pub fn mark_up(&self) {
        let mut trouble = self.trouble.lock();
        self.is_troubled.store(false, SeqCst);
        if trouble.take().is_some() {
            tracing::info!("Redis at {} is back", self.address);
        }
    }

    pub fn lose_continuity(&self) {
        self.common.era.fetch_add(1, SeqCst);
    }

    /// A `READONLY` error is how a demoted primary shows itself.
    pub fn note_refused_write(&self, writer: &Profile) {
        if self.refused_writer.lock().replace(writer.clone()).is_none() {
            self.common.recheck.notify_one();
        }
    }

    pub fn take_refused_writer(&self) -> Option<Profile> {
        self.refused_writer.lock().take()
    }

    /// Ends every connection to this node, on every thread.
    pub fn retire(&self) {
        self.retired.send_replace(true);
    }

    pub fn is_retired(&self) -> bool {
        *self.retired.borrow()
    }

    pub async fn retirement(&self) {
        self.retired.subscribe().wait_for(|retired| *retired).await.ok();
    }
}
