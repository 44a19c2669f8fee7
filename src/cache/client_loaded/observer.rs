//! For routes that only observe: finds the cached values that outlive a change of their row.
//!
//! Invariant: it writes no key of the application's, and in any doubt counts nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::suspects::Suspect;
use super::write::Effect;
use crate::cache::cache::Cache;
use crate::cache::lease::script_batch::{ScriptBatcher, milliseconds};
use crate::cache::routes::route::RoutedKey;
use crate::metrics::Finding;
use crate::redis::{CALLS_AT_ONCE, Client, Companion, Failure};
use crate::resp::Value;

/// The application has this long to delete or replace a value itself.
const GRACE: Duration = Duration::from_secs(5);
/// Two seconds more, as the application may be quicker than the feed.
const INVALIDATED_FOR: Duration = Duration::from_secs(7);

pub struct Observer {
    cache: Arc<Cache>,
    redis: Client,
    digest: ScriptBatcher,
}

impl Observer {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        let source = include_str!("lua/digest.lua");
        let digest = ScriptBatcher::new(source, &[Companion::Invalidated], cache, redis);
        Self { cache: cache.clone(), redis: redis.clone(), digest }
    }

    pub async fn note_writes(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        effects: impl Iterator<Item = Effect>,
    ) -> Result<(), Failure> {
        let mut has_invalidated = false;
        for effect in effects.filter(|effect| *effect != Effect::Expire) {
            let is_fill = effect != Effect::Delete;
            match is_fill.then(|| route.builds.note_fill(key, Instant::now())).flatten() {
                Some(duplicates) => {
                    route.metrics.observe(Finding::DuplicateMisses, key, duplicates)
                }
                None => has_invalidated = true,
            }
        }
        if has_invalidated && route.expects_feed() {
            let mark = self.cache.keyspace.beside(Companion::Invalidated, key);
            let redis = self.redis.in_db(route.config.db);
            redis.call(&[b"SET", &mark, b"", b"PX", &milliseconds(INVALIDATED_FOR)]).await?;
        }
        Ok(())
    }

    /// In place of deleting it.
    pub async fn note_change(&self, routed: &RoutedKey) {
        if let Some((digest, _)) = self.digest(routed).await {
            let due = Instant::now() + GRACE;
            self.cache.suspects.push(Suspect { key: routed.clone(), digest, due });
        }
    }

    /// The keys that still hold what they did when their rows changed. Each value is given once.
    pub async fn take_outlived(&self) -> Vec<RoutedKey> {
        let mut outlived = Vec::new();
        for due in self.cache.suspects.take_due(Instant::now()).chunks(CALLS_AT_ONCE) {
            let digests = join_all(due.iter().map(|it| self.digest(&it.key))).await;
            let same = due
                .iter()
                .zip(digests)
                .filter(|(it, now)| *now == Some((it.digest.clone(), false)));
            let new = same.filter(|(it, _)| self.cache.suspects.is_new(it, Instant::now()));
            outlived.extend(new.map(|(it, _)| it.key.clone()));
        }
        outlived
    }

    /// Also gives whether the application has lately invalidated the key.
    async fn digest(&self, RoutedKey { route, key }: &RoutedKey) -> Option<(Bytes, bool)> {
        let answer = self.digest.call(route, Vec::new, key, &[]).await;
        match answer.inspect_err(|failure| self.cache.report_refusal(failure)).ok()?.0.items() {
            [Value::Text(digest), Value::Integer(marks)] => {
                Some((Bytes::copy_from_slice(digest), *marks > 0))
            }
            _ => None,
        }
    }
}
