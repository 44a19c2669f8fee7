//! A key on each Redis primary that says how far the feed had come, in format 1.
//!
//! Invariant: marks are written after the invalidations that they stand for, and before Postgres
//! is told to forget those. So a mark that is behind shows exactly what a node has lost.

use std::sync::Arc;

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::redis::{Client, Failure, Outage, Script};

#[derive(Serialize, Deserialize)]
pub struct Mark {
    pub position: u64,
    pub term: String,
    pub checkpoint: u64,
}

pub struct Marks {
    cache: Arc<Cache>,
    redis: Client,
    script: Script,
}

impl Marks {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            cache: cache.clone(),
            redis: redis.clone(),
            script: Script::new(include_str!("lua/mark.lua")),
        }
    }

    /// Those outside `outage`, or nothing if any of them is missing.
    pub async fn read(&self, slots: &[u16], outage: &Outage) -> Result<Option<Vec<Mark>>, Failure> {
        let read =
            async |slot: &u16| self.redis.call(&[b"GET", &self.cache.keyspace.mark(*slot)]).await;
        let stored =
            try_join_all(slots.iter().filter(|slot| !outage.has_slot(**slot)).map(read)).await?;
        Ok(stored.iter().map(|value| serde_json::from_slice(value.text()).ok()).collect())
    }

    /// Gives the slots that hold marks. Those in `outage` are left behind.
    pub async fn write(&self, mark: &Mark, outage: &Outage) -> Result<Vec<u16>, Failure> {
        let (slots, text) = (
            self.redis.topology.map().sample_slots(),
            serde_json::to_vec(mark).unwrap_or_default(),
        );
        let write = async |slot: &u16| {
            self.redis.eval(&self.script, &[&self.cache.keyspace.mark(*slot)], &[&text]).await
        };
        try_join_all(slots.iter().filter(|slot| !outage.has_slot(**slot)).map(write)).await?;
        Ok(slots)
    }
}
