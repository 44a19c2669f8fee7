//! Removes keys from Redis.
//!
//! Invariant: leases go, and open misses are made stale, no later than values. So nothing that was
//! read before the change can be stored after its value has gone. An observing route loses no key,
//! and no key goes that holds another type than its route, unless the application builds it and a
//! row has named it.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::try_join_all;

use super::script_batch::milliseconds;
use crate::cache::cache::Cache;
use crate::cache::client_loaded::observer::Observer;
use crate::cache::client_loaded::recent_changes::CHANGE_IN_REDIS;
use crate::cache::client_loaded::record_call::ChangeStep;
use crate::cache::client_loaded::record_store::RecordStore;
use crate::cache::routes::coverage::UNVOUCHED_LIFE;
use crate::cache::routes::route::RoutedKey;
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Outage, Script};

pub const KEYS_PER_COMMAND: usize = 512;
const RETRY: Duration = Duration::from_millis(50);
/// What the records of changes may take, in each `CHANGE_IN_REDIS`.
const MOST_RECORD_BYTES: usize = 256 * 1024;
const RECORD_OVERHEAD: usize = 320;

#[derive(Clone)]
pub struct Invalidator {
    pub cache: Arc<Cache>,
    pub records: Rc<RecordStore>,
    pub observer: Rc<Observer>,
    pub redis: Client,
    remove: Rc<Script>,
    /// The bytes of such records lately, and since when.
    recorded: Rc<Cell<(usize, Instant)>>,
}

impl Invalidator {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            cache: cache.clone(),
            records: Rc::new(RecordStore::new(cache, redis)),
            observer: Rc::new(Observer::new(cache, redis)),
            redis: redis.clone(),
            remove: Rc::new(Script::new(concat!(
                include_str!("lua/holds.lua"),
                include_str!("lua/remove.lua")
            ))),
            recorded: Rc::new(Cell::new((0, Instant::now()))),
        }
    }

    pub fn era(&self) -> u64 {
        self.redis.topology.era()
    }

    pub async fn revoke_leases(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let unlink = async |run: &[RoutedKey]| {
            let leases: Vec<_> = run.iter().map(|it| self.cache.keyspace.lease(&it.key)).collect();
            let words: Vec<_> =
                std::iter::once(&b"UNLINK"[..]).chain(leases.iter().map(Vec::as_slice)).collect();
            self.redis.in_db(run[0].route.config.db).call(&words).await.map(drop)
        };
        self.in_runs(keys, unlink).await
    }

    /// What is being loaded or built for these keys will not be stored.
    pub async fn end_fills(&self, keys: Vec<RoutedKey>) -> Result<(), Failure> {
        let (built, loaded): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|it| it.route.config.kind.is_guarded());
        self.revoke_leases(&loaded).await?;
        for together in built.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(|it| self.records.change(it, ChangeStep::LeaveKey)))
                .await?;
        }
        Ok(())
    }

    pub async fn invalidate(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let is_built = |it: &RoutedKey| {
            it.route.config.kind.is_guarded() || it.route.config.kind.is_observed()
        };
        let (built, loaded): (Vec<_>, Vec<_>) = keys.iter().cloned().partition(is_built);
        self.revoke_leases(&loaded).await?;
        self.remove_values(&loaded).await?;
        let change = async |it: &RoutedKey| match it.route.config.kind.is_observed() {
            true => self.observer.note_change(it).map(Ok).await,
            false => self.records.change(it, self.step_for(&it.key)).await,
        };
        for together in built.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(change)).await?;
        }
        Ok(())
    }

    fn step_for(&self, key: &[u8]) -> ChangeStep {
        let (bytes, since) = Some(self.recorded.get())
            .filter(|(_, since)| since.elapsed() < CHANGE_IN_REDIS)
            .unwrap_or((0, Instant::now()));
        self.recorded.set((bytes + key.len() + RECORD_OVERHEAD, since));
        if bytes < MOST_RECORD_BYTES { ChangeStep::DeleteKey } else { ChangeStep::DeleteKeyInBulk }
    }

    pub async fn keep_making_owed_deletes(self) {
        let (owed, topology) = (&self.cache.owed_deletes, &self.redis.topology);
        self.cache.wait_for_route(|route| route.config.kind.is_guarded()).await;
        loop {
            let outage = Outage::now(topology);
            let keys = owed.some(KEYS_PER_COMMAND, |it| !outage.has_key(&it.key));
            if keys.is_empty() {
                tokio::time::timeout(RETRY, owed.added.notified()).await.ok();
            } else if self.remove_values(&keys).await.is_ok() {
                owed.remove(&keys);
            } else {
                tokio::time::sleep(RETRY).await;
            }
        }
    }

    pub async fn remove_values(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        self.limit_lives(keys, Duration::ZERO).await
    }

    /// Redis then invalidates them for the clients that track them.
    pub async fn touch_missing(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        let script = Script::new(include_str!("lua/touch.lua"));
        let touch = async |run: &[RoutedKey]| {
            let keys: Vec<_> = run.iter().map(|it| &it.key[..]).collect();
            self.redis.in_db(run[0].route.config.db).eval(&script, &keys, &[]).await.map(drop)
        };
        self.in_runs(keys, touch).await
    }

    /// For a value that may be stale: it lasts as long as a suspect fill would.
    pub async fn cut_short(&self, key: &RoutedKey) -> Result<(), Failure> {
        let life =
            if key.route.config.kind.serving().strict { Duration::ZERO } else { UNVOUCHED_LIFE };
        self.limit_lives(std::slice::from_ref(key), life).await
    }

    async fn limit_lives(&self, keys: &[RoutedKey], life: Duration) -> Result<(), Failure> {
        let limit = async |run: &[RoutedKey]| {
            let (route, keys) =
                (&run[0].route, run.iter().map(|it| &it.key[..]).collect::<Vec<_>>());
            let arguments = [route.config.redis_type_name().as_bytes(), &milliseconds(life)];
            let left =
                self.redis.in_db(route.config.db).eval(&self.remove, &keys, &arguments).await?;
            // On a route with SQL, snowshed knows that it stored no other type.
            if left.integer() > Some(0) && !route.config.kind.is_sql() {
                route.evidence.note_key_left();
            }
            Ok(())
        };
        self.in_runs(keys, limit).await
    }

    /// Hands `send` the keys that can share a command.
    async fn in_runs(
        &self,
        keys: &[RoutedKey],
        send: impl AsyncFn(&[RoutedKey]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let topology = &self.redis.topology;
        let send_all = async || {
            let most = if topology.has_slots() { 1 } else { KEYS_PER_COMMAND };
            let runs =
                keys.chunk_by(|a, b| a.route.id == b.route.id).flat_map(|run| run.chunks(most));
            for together in runs.collect::<Vec<_>>().chunks(CALLS_AT_ONCE) {
                try_join_all(together.iter().map(|run| send(run))).await?;
            }
            Ok(())
        };
        topology.retry_on_crossslot(send_all).await
    }
}
