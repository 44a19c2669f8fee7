//! Who may see keys on the admin port.
//!
//! Invariant: only a caller on this machine, and only if Redis would show keys to one with no
//! login, or the caller knows snowshed's own.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::RedisLogin;
use crate::redis::{Credentials, Topology};
use crate::resp::{self, Request};

const ANSWER_LASTS: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(300);

pub struct KeyAccess {
    topology: Arc<Topology>,
    /// Whether Redis shows keys to anyone, and when it was asked. While it is down, that stands.
    is_open: Cell<Option<(bool, Instant)>>,
}

/// The value of an `Authorization` header that shows this login to be known.
pub fn authorization(login: &RedisLogin) -> Option<String> {
    Credentials::of(login).as_ref().and_then(bearer)
}

fn bearer(credentials: &Credentials) -> Option<String> {
    let digest =
        openssl::sha::sha256(&[b"snowshed admin ", &credentials.auth().frame()[..]].concat());
    (!credentials.password.is_empty()).then(|| format!("Bearer {}", hex::encode(digest)))
}

impl KeyAccess {
    pub fn new(topology: Arc<Topology>) -> Self {
        Self { topology, is_open: Cell::new(None) }
    }

    /// For a caller on this machine.
    pub async fn allows(&self, authorization: Option<&[u8]>) -> bool {
        let own = self.topology.credentials().as_ref().and_then(bearer);
        let is_own = |(given, own): (&[u8], &String)| {
            given.len() == own.len() && openssl::memcmp::eq(given, own.as_bytes())
        };
        authorization.zip(own.as_ref()).is_some_and(is_own) || self.is_open_to_anyone().await
    }

    async fn is_open_to_anyone(&self) -> bool {
        let known = self.is_open.get();
        if known.is_none_or(|(_, at)| at.elapsed() > ANSWER_LASTS) {
            let is_open = self.ask().await.or(known.map(|it| it.0)).unwrap_or(false);
            self.is_open.set(Some((is_open, Instant::now())));
        }
        self.is_open.get().is_some_and(|it| it.0)
    }

    /// No ACL limits this command to some of the keys.
    async fn ask(&self) -> Option<bool> {
        let map = self.topology.map();
        let link = self
            .topology
            .connect_apart(&map.nodes.iter().find(|it| it.check().is_ok())?.address, None);
        let reply = tokio::time::timeout(PATIENCE, link.call(Request::new(&["RANDOMKEY"])))
            .await
            .ok()?
            .ok()?;
        (!crate::redis::is_unavailable(&reply)).then(|| !resp::is_error(&reply))
    }
}
