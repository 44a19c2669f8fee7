//! Reads keys through ahead of commands that cannot wait for a miss, as in a transaction.
//!
//! Invariant: a key is loaded only if Redis has just let the client read it, and a strict one only
//! behind the barrier.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;

use super::pending_read::{ClientContext, LOADS_AT_ONCE};
use crate::cache::{
    Behind, Detour, Miss, MissedRequest, ReadReply, Route, RoutedKey, StoredValue, Waits,
    cached_value,
};
use crate::config::RouteId;
use crate::feed::BarrierResult;
use crate::metrics::Served;
use crate::redis::Failure;

/// Past this a value is not kept, and is loaded again should Redis lose it at once.
const MOST_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Preloads {
    found: HashMap<(RouteId, Bytes), Preload>,
    barrier: Option<BarrierResult>,
    /// Whether a write to a field has found no row, and is being made again.
    pub has_repeat: Cell<bool>,
}

pub struct Wanted {
    pub routed: RoutedKey,
    /// Whether Redis itself must have it, even if that ends a `WATCH`.
    pub must_be_stored: bool,
}

pub struct Preload {
    /// None if it was too large to keep.
    pub reply: Option<ReadReply>,
    pub has_value: bool,
    pub was_trusted: bool,
    /// As far as snowshed can tell.
    pub is_in_redis: bool,
}

impl Preloads {
    /// Nothing if Redis is down.
    pub async fn load(
        client: &ClientContext,
        keys: impl Iterator<Item = &Wanted>,
        strict: &[Arc<Route>],
        may_hold: bool,
    ) -> Option<Self> {
        let (worker, mut this) = (&client.worker, Self::default());
        if strict.iter().any(|route| worker.feed.vouched_era(route).is_some()) {
            this.barrier = Some(worker.probe_waiter.pass(&worker.feed.strict_reads).await);
        }
        let _no_waiting = (!may_hold).then(|| client.in_flight.builds.forbid_waiting());
        let request = MissedRequest::new(&client.in_flight.builds, &|| Behind::Nothing);
        let (mut found, mut bytes) = (HashMap::new(), 0);
        let load = async |it: &Wanted| {
            ((it.routed.route.id, it.routed.key.clone()), this.load_one(client, it, &request).await)
        };
        let mut loads = futures_util::stream::iter(keys).map(load).buffer_unordered(LOADS_AT_ONCE);
        while let Some((key, outcome)) = loads.next().await {
            let mut preload = match outcome {
                Err(failure) if failure.is_unavailable() => return None,
                Err(_) => continue,
                Ok(preload) => preload,
            };
            let size = if let Some(ReadReply::Value(value)) = &preload.reply {
                value.bytes().len()
            } else {
                0
            };
            bytes += size;
            preload.reply.take_if(|_| size > 0 && bytes > MOST_BYTES);
            found.insert(key, preload);
        }
        drop(loads);
        Some(Self { found, ..this })
    }

    async fn load_one(
        &self,
        client: &ClientContext,
        Wanted { routed, must_be_stored }: &Wanted,
        request: &MissedRequest<'_>,
    ) -> Result<Preload, Failure> {
        let (RoutedKey { route, key }, config) = (routed, &routed.route.config);
        let cached = cached_value(&client.redis.in_db(config.db), config.value_type(), key).await?;
        let was_trusted = self.trusts_redis(client, routed) || cached.is_some() && !route.owns(key);
        let miss = match (cached.as_ref(), was_trusted) {
            (Some(value), true) => {
                route.metrics.served(Served::Redis).add(1);
                client.worker.worker_cache.refresher.verify_if_neglected(route, key);
                let reply = ReadReply::Value(StoredValue::new(value.clone()));
                return Ok(Preload {
                    reply: Some(reply),
                    has_value: true,
                    was_trusted,
                    is_in_redis: true,
                });
            }
            (cached, _) if *must_be_stored => {
                // What Redis has may be stale, and what this process remembers would not be stored.
                if cached.is_some() {
                    client
                        .worker
                        .worker_cache
                        .invalidator
                        .invalidate(std::slice::from_ref(routed))
                        .await?;
                }
                if !was_trusted {
                    client.worker.cache.local.forget(route, key);
                }
                Miss::Fill
            }
            (_, false) => {
                client.worker.cache.metrics.strict_bypasses.add(1);
                Miss::Bypass
            }
            _ if client.in_flight.may_be_watching(key) => Miss::LeaveUnfilled,
            _ => Miss::Fill,
        };
        let reply = self.read_through(client, routed, miss, request).await;
        let is_stand_in = |value: &Bytes| {
            [&config.absent, &config.fallback].iter().any(|it| it.as_ref() == Some(value))
        };
        let is_filled = miss == Miss::Fill
            && matches!(&reply, ReadReply::Value(it) if !is_stand_in(it.bytes()));
        let (has_value, is_in_redis) = (
            matches!(reply, ReadReply::Value(_)),
            is_filled || cached.is_some() && !must_be_stored,
        );
        Ok(Preload { reply: Some(reply), has_value, was_trusted, is_in_redis })
    }

    pub fn get(&self, RoutedKey { route, key }: &RoutedKey) -> Option<&Preload> {
        self.found.get(&(route.id, key.clone()))
    }

    /// It is asked again at each step, since Redis may go back in time meanwhile.
    pub fn trusts_redis(
        &self,
        client: &ClientContext,
        RoutedKey { route, key }: &RoutedKey,
    ) -> bool {
        (!route.config.kind.serving().strict
            || client.worker.feed.is_trusted(route, self.barrier.and_then(|it| it.era)))
            && !client.worker.cache.owed_deletes.includes(route, key)
    }

    /// Answers a miss, with whatever waiting that takes.
    pub async fn read_through(
        &self,
        client: &ClientContext,
        routed: &RoutedKey,
        miss: Miss,
        request: &MissedRequest<'_>,
    ) -> ReadReply {
        let (worker, route, mut key, mut barrier) =
            (&client.worker, &routed.route, routed.key.clone(), self.barrier);
        loop {
            let heard = || worker.feed.heard(route, barrier);
            match worker
                .worker_cache
                .read_through
                .read(route, &key, miss, heard, request, &mut Waits::default())
                .await
            {
                Ok(reply) => return reply,
                Err(Detour::Alias(stored)) => key = stored,
                Err(Detour::Barrier) => {
                    barrier = Some(worker.probe_waiter.pass(&worker.feed.strict_reads).await)
                }
            }
        }
    }
}
