//! Removes keys from Redis. Invariant: leases go before values, so that no load which began
//! before the change can fill after its value has gone.

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::Reader;
use crate::redis::{CALLS_AT_ONCE, Failure, Outage, glob_escaped};
use crate::route::RouteId;

const KEYS_PER_COMMAND: usize = 512;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutedKey {
    pub route: RouteId,
    pub key: Bytes,
}

impl Reader {
    pub async fn revoke_leases(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let leases = keys.iter().map(|it| RoutedKey {
            route: it.route,
            key: self.cache.keyspace.lease(&it.key).into(),
        });
        self.unlink(&leases.collect::<Vec<_>>()).await
    }

    pub async fn invalidate(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        self.revoke_leases(keys).await?;
        self.unlink(keys).await
    }

    /// Removes every lease and value of a route, but for those on a shard that is down.
    pub async fn purge(&self, route: RouteId) -> Result<(), Failure> {
        let (cache, redis) = (&self.cache, &self.redis[route]);
        let (prefix, version) = (cache.routes[route].config.key.prefix(), redis.topology.version());
        let outage = Outage::now(&redis.topology);
        let routed = |key| RoutedKey { route, key };
        let is_its_lease = |lease: &Bytes| {
            cache.keyspace.leased_key(lease).is_some_and(|key| cache.owns(route, key))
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
        cache.metrics.routes[route].purges.add(1);
        Ok(())
    }

    /// Hands `visit` each page of the keys in Redis that a load could have stored.
    pub async fn scan_values<E: From<Failure>>(
        &self,
        route: RouteId,
        outage: &Outage,
        mut visit: impl AsyncFnMut(Vec<RoutedKey>) -> Result<(), E>,
    ) -> Result<(), E> {
        let state = &self.cache.routes[route];
        // `product:abc:views` fits `product:{id}`, but is the application's own if ids are numbers.
        let is_value = |key: &Bytes| {
            self.cache.owns(route, key)
                && state.plan().map_or(true, |plan| plan.codec.is_well_typed(key))
        };
        let pattern = [&glob_escaped(state.config.key.prefix())[..], b"*"].concat();
        let pages = async |page: Vec<Bytes>| {
            visit(page.into_iter().filter(is_value).map(|key| RoutedKey { route, key }).collect())
                .await
        };
        self.redis[route].scan(&pattern, outage, pages).await
    }

    async fn unlink(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let Some(first) = keys.first() else { return Ok(()) };
        let topology = &self.redis[first.route].topology;
        let most = || if topology.has_slots() { 1 } else { KEYS_PER_COMMAND };
        topology.minding_slots(async || self.unlink_in_runs(keys, most()).await).await
    }

    async fn unlink_in_runs(&self, keys: &[RoutedKey], most: usize) -> Result<(), Failure> {
        let db = |it: &RoutedKey| self.cache.routes[it.route].config.db;
        let runs: Vec<_> =
            keys.chunk_by(|a, b| db(a) == db(b)).flat_map(|run| run.chunks(most)).collect();
        let unlink = async |run: &&[RoutedKey]| {
            let words: Vec<&[u8]> =
                std::iter::once(&b"UNLINK"[..]).chain(run.iter().map(|it| &it.key[..])).collect();
            self.redis[run[0].route].call(&words).await
        };
        for together in runs.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(unlink)).await?;
        }
        Ok(())
    }
}
