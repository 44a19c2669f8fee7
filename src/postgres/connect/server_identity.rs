//! Which server the address leads to now. A failover can leave the old one running, with our
//! connections open, and only a new connection shows that.
//!
//! Invariant: the generation goes up whenever the connections made so far should be replaced.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use crate::postgres::error::Error;

/// A JSON `ServerIdentity`. It needs no privilege, and takes no lock.
pub const IDENTITY: &str = "json_build_object(\
    'id', concat(extract(epoch from pg_postmaster_start_time()), '/', \
                 (select oid from pg_database where datname = current_database())), \
    'standby', pg_is_in_recovery())";
/// How long ago a new connection must have reached a server, for a strict read to rely on it.
pub const STRICT_AGE: Duration = Duration::from_secs(8);

#[derive(Clone, Default, Deserialize, PartialEq)]
pub struct ServerIdentity {
    /// One database in one run of one server.
    pub id: String,
    pub standby: bool,
}

#[derive(Clone)]
pub struct ServerSeen {
    pub identity: ServerIdentity,
    /// When the connection that saw it was begun.
    pub at: Instant,
}

#[derive(Default)]
pub struct CurrentServer {
    latest: Mutex<Option<ServerSeen>>,
    /// Held by the one task that is looking.
    pub looking: tokio::sync::Mutex<()>,
    generation: AtomicU64,
    /// Whether a load or a strict read has relied on it since this was last cleared.
    pub is_in_use: AtomicBool,
    /// Whether the feed is on a later timeline than the server that we reach.
    pub is_superseded: AtomicBool,
}

impl CurrentServer {
    pub fn latest(&self) -> Option<ServerSeen> {
        self.latest.lock().clone()
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub fn renew_connections(&self) {
        self.generation.fetch_add(1, SeqCst);
    }

    pub fn record(&self, seen: ServerSeen) {
        let mut latest = self.latest.lock();
        if latest.as_ref().is_some_and(|known| known.identity != seen.identity) {
            tracing::info!("Postgres has restarted, or its address leads to another server");
            self.is_superseded.store(false, SeqCst);
            self.renew_connections();
        }
        if latest.as_ref().is_none_or(|known| known.at < seen.at) {
            *latest = Some(seen);
        }
    }
}

impl ServerIdentity {
    pub fn ensure_primary(&self) -> Result<(), Error> {
        if self.standby {
            return Err(Error::unfit(
                "the server is a standby, which could refill old values; point `url` at the primary, and list standbys in `replicas`",
            ));
        }
        Ok(())
    }
}
