//! One sidecar's process: snowshed's real state, and its way to the models.
//!
//! Invariant: its tasks wait only through it, so a freeze or a crash stops them all.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snowshed::cache::{
    Cache, Invalidator, RecordServer, RecordStore, Route, RouteTable, RoutedKey,
};
use snowshed::feed::{Appended, Author, EntryId, Feed, Head};
use snowshed::key::{KeyCodec, Kind};
use snowshed::metrics::Metrics;
use snowshed::postgres::Plan;
use snowshed::redis::{Client, Failure, Topology};

use crate::postgres_model::PostgresModel;
use crate::redis_model::RedisModel;
use crate::world::World;

pub struct Sidecar {
    pub id: u64,
    pub world: Rc<World>,
    pub cache: Arc<Cache>,
    pub topology: Arc<Topology>,
    pub feed: Arc<Feed>,
    pub table: Arc<RouteTable>,
    pub is_dead: Cell<bool>,
    pub is_stopping: Cell<bool>,
    pub frozen_until: Cell<Instant>,
    /// Until then its commands, or their replies, are lost.
    pub cut_off_until: Cell<Instant>,
    /// The run of Redis that its connections lead to.
    redis_run: Cell<u64>,
    /// Its term, while it holds the slot.
    pub term: Cell<Option<u64>>,
}

impl Sidecar {
    pub fn new(world: &Rc<World>) -> Rc<Self> {
        let (config, database) = (&world.settings.config, &world.settings.database);
        let metrics = Arc::new(Metrics::default());
        let cache = Cache::new(config, Some(database), metrics.clone());
        cache.local.restart_tracking(true);
        for route in cache.routes().guarded() {
            let codec =
                KeyCodec::new(&route.config.key, &[Kind::Int8], &route.config.rules).unwrap();
            let (load, row_check, keys, derivation, text_columns) = Default::default();
            route.set_plan(Ok(Plan { codec, load, row_check, keys, derivation, text_columns }));
        }
        let topology = Topology::new(&config.redis, metrics);
        Rc::new(Self {
            id: world.issue(),
            world: world.clone(),
            table: cache.routes(),
            feed: Feed::new(cache.clone(), topology.clone(), Some(database.clone())),
            cache,
            topology,
            is_dead: Cell::new(false),
            is_stopping: Cell::new(false),
            frozen_until: Cell::new(world.clock.began),
            cut_off_until: Cell::new(world.clock.began),
            redis_run: world.redis_run.clone(),
            term: Cell::new(None),
        })
    }

    /// The real one, whose scripts for build records go to `server`.
    pub fn invalidator(&self, server: Rc<dyn RecordServer>) -> Invalidator {
        let redis = Client::new(self.topology.clone());
        let mut invalidator = Invalidator::new(&self.cache, &redis);
        invalidator.records = Rc::new(RecordStore::new(&self.cache, &redis).on(server));
        invalidator
    }

    pub fn now(&self) -> Instant {
        self.world.clock.now()
    }

    pub fn log(&self, line: impl FnOnce() -> String) {
        self.world.log(|| format!("sidecar {}: {}", self.id, line()));
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.table.iter()
    }

    pub async fn wait<T>(&self, event: impl Future<Output = T>) -> T {
        let outcome = event.await;
        while self.now() < self.frozen_until.get() {
            tokio::time::sleep_until(self.frozen_until.get().into()).await;
        }
        if self.is_dead.get() {
            std::future::pending::<()>().await;
        }
        outcome
    }

    pub async fn sleep(&self, pause: Duration) {
        self.wait(tokio::time::sleep(pause)).await;
    }

    /// One round trip. A command that has been sent is carried out even if the process has died.
    pub async fn redis<T>(
        &self,
        command: impl FnOnce(&mut RedisModel, Instant) -> T,
    ) -> Result<T, Failure> {
        let (world, sent_to) = (&self.world, self.redis_run.get());
        world.delay().await;
        let (is_cut_off, run) = (self.now() < self.cut_off_until.get(), world.redis_run.get());
        let arrives = sent_to == run && (!is_cut_off || fastrand::bool());
        let reply = arrives.then(|| command(&mut world.redis.borrow_mut(), self.now()));
        self.wait(world.delay()).await;
        reply.filter(|_| !is_cut_off).ok_or_else(|| {
            self.topology.begin_era();
            self.redis_run.set(world.redis_run.get());
            Failure::Lost("simulated".into())
        })
    }

    pub async fn postgres<T>(&self, query: impl FnOnce(&mut PostgresModel) -> T) -> T {
        self.world.delay().await;
        let answer = query(&mut self.world.postgres.borrow_mut());
        self.wait(self.world.delay()).await;
        answer
    }

    pub async fn append(
        &self,
        author: Option<&Author>,
        keys: &[RoutedKey],
        head: Head,
    ) -> Result<Appended, Failure> {
        let (world, keys) = (&self.world, keys.iter().map(|it| (0, it.key.clone())).collect());
        let append = |redis: &mut RedisModel, _| {
            let covered = head
                .beat
                .as_ref()
                .map(|beat| beat.state.epochs.values().map(|it| it.epoch).collect::<Vec<_>>());
            self.log(|| {
                format!("appends {keys:?} at position {:?} with epochs {covered:?}", head.position)
            });
            let outcome = redis.append(author, keys, head, EntryId(world.issue(), 0));
            redis.stream.drain(..redis.stream.len().saturating_sub(world.stream_length));
            world.appended.notify_waiters();
            outcome
        };
        self.redis(append).await
    }
}
