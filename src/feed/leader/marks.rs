//! A key on each Redis primary that says how far the feed had come.
//!
//! Invariant: marks are written after the invalidations that they stand for, and before Postgres
//! is told to forget those. So a mark that is behind shows exactly what a node has lost.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::cache::Cache;
use crate::feed::stream::format::Mark;
use crate::redis::{Client, Failure, Script};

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

    /// Nothing, if any of them is missing.
    pub async fn read(&self, slots: &[u16]) -> Result<Option<Vec<Mark>>, Failure> {
        let read =
            async |slot: &u16| self.redis.call(&[b"GET", &self.cache.keyspace.mark(*slot)]).await;
        let stored = try_join_all(slots.iter().map(read)).await?;
        Ok(stored.iter().map(|value| serde_json::from_slice(value.text()).ok()).collect())
    }

    pub async fn write(&self, mark: &Mark, slots: &[u16]) -> Result<(), Failure> {
        let text = serde_json::to_vec(mark).unwrap_or_default();
        let write = async |slot: &u16| {
            self.redis.eval(&self.script, &[&self.cache.keyspace.mark(*slot)], &[&text]).await
        };
        try_join_all(slots.iter().map(write)).await.map(drop)
    }
}
