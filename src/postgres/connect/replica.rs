//! One listed replica, and what every thread knows of it. Invariant: its name holds no password.

use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::config::PostgresUrl;
use crate::postgres::error::Error;

const WORD_LASTS: Duration = Duration::from_secs(5);

pub struct Replica {
    /// Its address.
    pub name: String,
    pub(super) target: Target,
    /// How many keys it has loaded for this process.
    pub loads: AtomicU64,
    leaders_word: Mutex<Option<(ReplicaHealth, Instant)>>,
    own_trouble: Mutex<Option<(String, Instant)>>,
}

/// It is stored, in the leader's heartbeat.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplicaHealth {
    pub lag_ms: Option<u64>,
    /// Why it cannot be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trouble: Option<String>,
}

impl Replica {
    pub(super) fn new(url: &PostgresUrl) -> Result<Self, Error> {
        let target = Target::new(url)?;
        let [host] = &target.hosts[..] else {
            return Err(Error::unfit("a URL in `replicas` has several hosts; give each its own"));
        };
        let (loads, leaders_word, own_trouble) = Default::default();
        Ok(Self { name: host.address.to_string(), target, loads, leaders_word, own_trouble })
    }

    pub fn note_leaders_word(&self, health: ReplicaHealth, now: Instant) {
        *self.leaders_word.lock() = Some((health, now));
    }

    pub fn leaders_word(&self, now: Instant) -> ReplicaHealth {
        self.leaders_word
            .lock()
            .clone()
            .filter(|(_, at)| now - *at < WORD_LASTS)
            .map(|(it, _)| it)
            .unwrap_or_default()
    }

    pub fn note_trouble(&self, error: &Error, now: Instant) {
        *self.own_trouble.lock() = Some((error.to_string(), now));
    }

    /// The leader's word, with any trouble that this process has lately had.
    pub fn health(&self, now: Instant) -> ReplicaHealth {
        let (word, own) = (self.leaders_word(now), self.own_trouble.lock().clone());
        ReplicaHealth {
            trouble: word
                .trouble
                .or(own.filter(|(_, at)| now - *at < WORD_LASTS * 2).map(|(it, _)| it)),
            ..word
        }
    }
}
