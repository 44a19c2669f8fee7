//! Purges routes by scanning Redis, with the same passes for each database however many they are.
//!
//! Invariant: the pass that ends loads and builds is over before the pass that removes values.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use crate::cache::lease::invalidator::Invalidator;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::cache::routes::table::RouteTable;
use crate::key::glob_of_any;
use crate::redis::{Companion, Failure, Outage};

/// What is kept beside a route's key while a value for it is being made.
pub fn companion_of(route: &Route) -> Companion {
    if route.config.kind.is_guarded() { Companion::BuildRecord } else { Companion::Lease }
}

/// The application's own keys can be told from a route's only by their types.
pub fn ensure_keys_are_known(route: &Route) -> Result<(), Failure> {
    match route.plan() {
        Err(why) if route.evidence.kinds().is_none() => {
            Err(Failure::Down(format!("its keys cannot be told yet: {why}").into()))
        }
        _ => Ok(()),
    }
}

/// Finds routes' keys in Redis as one table tells them apart, whatever a reload does meanwhile.
#[derive(Clone)]
pub struct KeyScanner {
    pub invalidator: Invalidator,
    pub table: Arc<RouteTable>,
}

impl KeyScanner {
    /// Removes every value of these routes, but for those on a shard that is down.
    pub async fn purge_by_scan(&self, routes: &[Arc<Route>]) -> Result<(), Failure> {
        let remove = async |mut page: Vec<RoutedKey>| {
            page.retain(|it| it.route.owns_stored(&it.key));
            self.invalidator.remove_values(&page).await
        };
        self.scan_twice(routes, async |page| self.invalidator.end_fills(page).await, remove).await
    }

    /// Hands `visit` each key of these routes that has a value, a lease or a build record.
    pub async fn list_by_scan(
        &self,
        routes: &[Arc<Route>],
        visit: impl Fn(RoutedKey),
    ) -> Result<(), Failure> {
        let visit = async |page: Vec<RoutedKey>| {
            page.into_iter().for_each(&visit);
            Ok(())
        };
        self.scan_twice(routes, &visit, &visit).await
    }

    /// Once for the keys that have a lease or a build record, and then for those that have a value.
    async fn scan_twice(
        &self,
        routes: &[Arc<Route>],
        being_made: impl AsyncFn(Vec<RoutedKey>) -> Result<(), Failure>,
        stored: impl AsyncFn(Vec<RoutedKey>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (outage, keyspace) =
            (Outage::now(&self.invalidator.redis.topology), &self.invalidator.cache.keyspace);
        let mut routes = routes.to_vec();
        routes.sort_by_key(|route| route.config.db);
        for in_db in routes.chunk_by(|a, b| a.config.db == b.config.db) {
            let companions: Vec<_> = in_db.iter().map(|route| companion_of(route)).collect();
            let redis = self.invalidator.redis.in_db(in_db[0].config.db);
            let first = async |page: Vec<Bytes>| {
                let keys =
                    page.iter().filter_map(|name| Some(name.slice_ref(keyspace.key_of(name)?)));
                being_made(self.routed(in_db, keys)).await
            };
            let pattern = keyspace.pattern(&companions, &prefixes(in_db));
            self.despite_moves(async || redis.scan(&pattern, &outage, &first).await).await?;
            let second = async |page: Vec<Bytes>| stored(self.routed(in_db, page)).await;
            let pattern = glob_of_any(&prefixes(in_db));
            self.despite_moves(async || redis.scan(&pattern, &outage, &second).await).await?;
        }
        Ok(())
    }

    /// On Cluster a key can move to a node that has been scanned already, and nothing shows that
    /// until its whole slot has. So `scan` is repeated until no slot has moved in two scans running.
    async fn despite_moves(
        &self,
        scan: impl AsyncFn() -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (topology, mut moving) = (&self.invalidator.redis.topology, None::<BTreeSet<u16>>);
        loop {
            let (before, version) = (topology.map(), topology.version());
            scan().await?;
            if !topology.is_cluster() {
                return (topology.version() == version)
                    .then_some(())
                    .ok_or(Failure::Lost("Redis moved during the purge".into()));
            }
            let mut moved = topology.map().slots_moved_since(&before);
            moved.retain(|slot| moving.as_ref().is_none_or(|earlier| earlier.contains(slot)));
            if moving.is_some() && moved.is_empty() {
                return Ok(());
            }
            moving = Some(moved);
        }
    }

    /// Hands `visit` each page of the keys that a load could have stored for these routes, which
    /// share a database.
    pub async fn scan_values<E: From<Failure>>(
        &self,
        routes: &[Arc<Route>],
        outage: &Outage,
        mut visit: impl AsyncFnMut(Vec<RoutedKey>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(first) = routes.first() else { return Ok(()) };
        let pages = async |page: Vec<Bytes>| {
            let mut keys = self.routed(routes, page);
            keys.retain(|it| it.route.owns_stored(&it.key));
            visit(keys).await
        };
        self.invalidator
            .redis
            .in_db(first.config.db)
            .scan(&glob_of_any(&prefixes(routes)), outage, pages)
            .await
    }

    fn routed(
        &self,
        routes: &[Arc<Route>],
        keys: impl IntoIterator<Item = Bytes>,
    ) -> Vec<RoutedKey> {
        let routed = |key: Bytes| {
            let route = self.table.find(routes.first()?.config.db, &key)?;
            routes
                .iter()
                .any(|it| it.id == route.id)
                .then(|| RoutedKey { route: route.clone(), key })
        };
        keys.into_iter().filter_map(routed).collect()
    }
}

fn prefixes(routes: &[Arc<Route>]) -> Vec<&[u8]> {
    routes.iter().map(|route| route.config.key.prefix()).collect()
}
