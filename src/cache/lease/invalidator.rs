//! Removes keys from Redis.
//!
//! Invariant: leases go, and open misses are made stale, no later than values. So nothing that was
//! read before the change can be stored after its value has gone. An observing route loses no key.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;

use crate::cache::build::observer::Observer;
use crate::cache::build::record_store::RecordStore;
use crate::cache::cache::Cache;
use crate::cache::routes::route::RoutedKey;
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Outage};

const KEYS_PER_COMMAND: usize = 512;
const RETRY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Invalidator {
    pub cache: Arc<Cache>,
    pub records: Rc<RecordStore>,
    pub observer: Rc<Observer>,
    pub redis: Client,
}

impl Invalidator {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            cache: cache.clone(),
            records: Rc::new(RecordStore::new(cache, redis)),
            observer: Rc::new(Observer::new(cache, redis)),
            redis: redis.clone(),
        }
    }

    pub fn era(&self) -> u64 {
        self.redis.topology.era()
    }

    pub async fn revoke_leases(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let leases = keys.iter().map(|it| RoutedKey {
            route: it.route.clone(),
            key: self.cache.keyspace.lease(&it.key).into(),
        });
        self.unlink(&leases.collect::<Vec<_>>()).await
    }

    pub async fn invalidate(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let is_built = |it: &RoutedKey| it.route.config.guards_fills() || it.route.config.observe;
        let (built, loaded): (Vec<_>, Vec<_>) = keys.iter().cloned().partition(is_built);
        self.revoke_leases(&loaded).await?;
        self.unlink(&loaded).await?;
        let change = async |it: &RoutedKey| match it.route.config.observe {
            true => self.observer.note_change(it).map(Ok).await,
            false => self.records.change(&it.route, &it.key).await,
        };
        for together in built.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(change)).await?;
        }
        Ok(())
    }

    /// Makes the deletes that were acknowledged while Redis was down.
    pub async fn keep_making_owed_deletes(self) {
        let (owed, topology) = (&self.cache.owed_deletes, &self.redis.topology);
        self.cache.wait_for_route(|route| route.config.guards_fills()).await;
        loop {
            let outage = Outage::now(topology);
            let keys = owed.some(KEYS_PER_COMMAND, |it| !outage.has_key(&it.key));
            if !keys.is_empty() && self.unlink(&keys).await.is_ok() {
                owed.remove(&keys);
            } else {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    pub async fn unlink(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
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
