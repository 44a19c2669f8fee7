//! Removes keys from Redis. Invariant: leases go before values, so that no load which began
//! before the change can fill after its value has gone.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use crate::cache::cache::Cache;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Outage, glob_escaped};

const KEYS_PER_COMMAND: usize = 512;

#[derive(Clone)]
pub struct Invalidator {
    pub cache: Arc<Cache>,
    redis: Client,
}

impl Invalidator {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self { cache: cache.clone(), redis: redis.clone() }
    }

    pub async fn revoke_leases(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let leases = keys.iter().map(|it| RoutedKey {
            route: it.route.clone(),
            key: self.cache.keyspace.lease(&it.key).into(),
        });
        self.unlink(&leases.collect::<Vec<_>>()).await
    }

    pub async fn invalidate(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        self.revoke_leases(keys).await?;
        self.unlink(keys).await
    }

    /// Removes every lease and value of a route, but for those on a shard that is down.
    pub async fn purge(&self, route: &Arc<Route>) -> Result<(), Failure> {
        let (cache, redis) = (&self.cache, self.redis.in_db(route.config.db));
        let (prefix, version) = (route.config.key.prefix(), redis.topology.version());
        let outage = Outage::now(&redis.topology);
        let routed = |key| RoutedKey { route: route.clone(), key };
        let is_its_lease = |lease: &Bytes| {
            cache.keyspace.leased_key(lease).is_some_and(|key| cache.routes.owns(route, key))
        };
        let leases = cache.keyspace.lease_pattern(prefix);
        redis
            .scan(&leases, &outage, async |page| {
                self.unlink(&page.into_iter().filter(is_its_lease).map(routed).collect::<Vec<_>>())
                    .await
            })
            .await?;
        self.scan_values(route, &outage, async |page| self.unlink(&page).await).await?;
        if redis.topology.version() != version {
            return Err(Failure::Lost(
                "slots moved during the purge, and may have carried keys past it".into(),
            ));
        }
        route.metrics.purges.add(1);
        Ok(())
    }

    /// Hands `visit` each page of the keys in Redis that a load could have stored.
    pub async fn scan_values<E: From<Failure>>(
        &self,
        route: &Arc<Route>,
        outage: &Outage,
        mut visit: impl AsyncFnMut(Vec<RoutedKey>) -> Result<(), E>,
    ) -> Result<(), E> {
        // `product:abc:views` fits `product:{id}`, but is the application's own if ids are numbers.
        let is_value = |key: &Bytes| {
            self.cache.routes.owns(route, key)
                && route.plan().map_or(true, |plan| plan.codec.is_well_typed(key))
        };
        let pattern = [&glob_escaped(route.config.key.prefix())[..], b"*"].concat();
        let pages = async |page: Vec<Bytes>| {
            visit(
                page.into_iter()
                    .filter(is_value)
                    .map(|key| RoutedKey { route: route.clone(), key })
                    .collect(),
            )
            .await
        };
        self.redis.in_db(route.config.db).scan(&pattern, outage, pages).await
    }

    async fn unlink(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let topology = &self.redis.topology;
        let most = || if topology.has_slots() { 1 } else { KEYS_PER_COMMAND };
        topology.minding_slots(async || self.unlink_in_runs(keys, most()).await).await
    }

    async fn unlink_in_runs(&self, keys: &[RoutedKey], most: usize) -> Result<(), Failure> {
        let db = |it: &RoutedKey| it.route.config.db;
        let runs: Vec<_> =
            keys.chunk_by(|a, b| db(a) == db(b)).flat_map(|run| run.chunks(most)).collect();
        let unlink = async |run: &&[RoutedKey]| {
            let words: Vec<&[u8]> =
                std::iter::once(&b"UNLINK"[..]).chain(run.iter().map(|it| &it.key[..])).collect();
            self.redis.in_db(db(&run[0])).call(&words).await
        };
        for together in runs.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(unlink)).await?;
        }
        Ok(())
    }
}
