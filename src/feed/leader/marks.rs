//! A key on each Redis primary that says how far the feed had come.
//!
//! Invariant: marks are written after the invalidations that they stand for, and before Postgres
//! is told to forget those. Each replaces only the mark that was just read, so one that is behind
//! always shows what its node has lost.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::cache::Cache;
use crate::feed::stream::format::{Mark, StoredMark};
use crate::redis::{Client, Failure, Script};
use crate::resp::Value;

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

    pub async fn read(&self, slots: &[u16]) -> Result<Vec<StoredMark>, Failure> {
        let read = async |&slot: &u16| {
            let value = self.redis.call(&[b"GET", &self.cache.keyspace.mark(slot)]).await?;
            Ok(StoredMark { slot, text: Bytes::copy_from_slice(value.text()) })
        };
        try_join_all(slots.iter().map(read)).await
    }

    /// Fails if a slot no longer holds what it did.
    pub async fn replace(&self, old: &[StoredMark], new: &Mark) -> Result<(), Failure> {
        let new = serde_json::to_vec(new).unwrap_or_default();
        let replace = async |old: &StoredMark| match self
            .redis
            .eval(&self.script, &[&self.cache.keyspace.mark(old.slot)], &[&new, &old.text])
            .await?
        {
            Value::Integer(1) => Ok(()),
            _ => Err(Failure::Lost("its mark changed during a checkpoint".into())),
        };
        try_join_all(old.iter().map(replace)).await.map(drop)
    }
}
