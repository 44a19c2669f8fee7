//! Which server the address leads to now. A failover can leave the old one running, with our
//! connections open, and only a new connection shows that.
//!
//! Invariant: the generation goes up whenever the connections made so far should be replaced.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Deserialize;

use super::{Database, Error, Purpose};

/// A JSON `Identity`. It needs no privilege, and takes no lock.
pub(super) const IDENTITY: &str = "json_build_object(\
    'id', concat(extract(epoch from pg_postmaster_start_time()), '/', \
                 (select oid from pg_database where datname = current_database())), \
    'standby', pg_is_in_recovery())";
/// How long ago a new connection must have reached a server, for a strict read to rely on it.
pub const STRICT_AGE: Duration = Duration::from_secs(8);

#[derive(Clone, Default, Deserialize, PartialEq)]
pub struct Identity {
    /// One database in one run of one server.
    pub id: String,
    pub standby: bool,
}

#[derive(Clone)]
pub struct Sighting {
    pub identity: Identity,
    /// When the connection that saw it was begun.
    pub at: Instant,
}

#[derive(Default)]
pub struct Whereabouts {
    latest: Mutex<Option<Sighting>>,
    /// Held by the one task that is looking.
    looking: tokio::sync::Mutex<()>,
    generation: AtomicU64,
    /// Whether a load or a strict read has relied on it since this was last cleared.
    pub is_in_use: AtomicBool,
    /// Whether the feed is on a later timeline than the server that we reach.
    pub is_superseded: AtomicBool,
}

impl Whereabouts {
    pub fn latest(&self) -> Option<Sighting> {
        self.latest.lock().clone()
    }

    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub fn renew_connections(&self) {
        self.generation.fetch_add(1, SeqCst);
    }

    pub(super) fn record(&self, sighting: Sighting) {
        let mut latest = self.latest.lock();
        if latest.as_ref().is_some_and(|known| known.identity != sighting.identity) {
            tracing::info!("Postgres has restarted, or its address leads to another server");
            self.is_superseded.store(false, SeqCst);
            self.renew_connections();
        }
        if latest.as_ref().is_none_or(|known| known.at < sighting.at) {
            *latest = Some(sighting);
        }
    }
}

impl Database {
    /// The server that a new connection reached within `age`, making one if need be.
    pub async fn confirm_server(&self, age: Duration) -> Result<Identity, Error> {
        let asked_at = Instant::now();
        let recent = || self.whereabouts.latest().filter(|it| it.at + age >= asked_at);
        if let Some(sighting) = recent() {
            return Ok(sighting.identity);
        }
        let _looking = self.whereabouts.looking.lock().await;
        if let Some(sighting) = recent() {
            return Ok(sighting.identity);
        }
        let connection = self.connect(Purpose::Control).await?;
        let identity = connection.identity.clone();
        tokio::task::spawn_local(connection.close());
        Ok(identity)
    }

    /// Fails unless `direct_url` leads to the server with this id, as the pooler just has.
    pub async fn ensure_server_is(&self, id: &str) -> Result<(), Error> {
        let is_known = self.whereabouts.latest().is_some_and(|it| it.identity.id == id);
        if is_known || self.confirm_server(Duration::from_millis(200)).await?.id == id {
            return Ok(());
        }
        Err(Error::unfit(
            "`url` and `direct_url` lead to different servers or databases; point both at the primary",
        ))
    }
}

impl Identity {
    pub fn ensure_primary(&self) -> Result<(), Error> {
        if self.standby {
            return Err(Error::unfit(
                "the server is a standby, which could refill old values; point `url` at the primary",
            ));
        }
        Ok(())
    }
}
