//! One process's way to one key: straight to Redis, or through a sidecar.
//!
//! Invariant: through a sidecar, every decision is made by the real `BuildWaiter`, `FillGuard` and
//! scripts. Only the order in which `proxy/` calls them is repeated here.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use snowshed::cache::{
    Behind, BuildWaiter, Effect, FillGuard, Miss, MissedRequest, OwedBuilds, Priority, Recency,
    RecordCall, RecordServer, Route, RoutedKey, Write,
};
use snowshed::redis::Failure;
use snowshed::resp::Value;

use crate::reading::pass_barrier;
use crate::sidecar::Sidecar;

pub const TTL: Duration = Duration::from_hours(1);

pub struct Unlimited(pub Rc<Sidecar>);

impl RecordServer for Unlimited {
    fn run<'a>(
        &'a self,
        route: &'a Route,
        key: &'a Bytes,
        call: &'a RecordCall<'a>,
    ) -> LocalBoxFuture<'a, Result<Value, Failure>> {
        Box::pin(self.0.redis(move |redis, now| {
            let answer = self.0.world.scripts.run(redis, now, route, key, call);
            self.0.log(|| {
                format!(
                    "{:?} gives {answer:?}, and leaves {:?}",
                    call.script,
                    redis.records.get(key, now)
                )
            });
            answer
        }))
    }
}

#[derive(Default)]
pub struct Connection {
    builds: OwedBuilds,
    reads: Cell<usize>,
    other_work_at: Cell<Option<Instant>>,
}

impl Connection {
    /// A command for another key has been sent on it.
    pub fn note_other_work(&self, now: Instant) {
        self.other_work_at.set(Some(now));
        self.builds.wake();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Read {
    Get,
    Getex,
    Exists,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Set,
    Add,
    /// As from a script, or under `WATCH`.
    JudgedAfterwards,
}

pub struct Cache {
    pub sidecar: Rc<Sidecar>,
    pub routed: RoutedKey,
    /// None for plain Redis.
    parts: Option<(BuildWaiter, Rc<FillGuard>)>,
    /// As in redis-py, the one that was returned last is taken first.
    idle: RefCell<Vec<Rc<Connection>>>,
    /// If it is there, it carries every command.
    pub shared: Option<Rc<Connection>>,
    pub longest_wait: Cell<Duration>,
}

impl Cache {
    pub fn new(sidecar: &Rc<Sidecar>, is_plain: bool, is_multiplexed: bool) -> Self {
        let route = sidecar.routes().next().unwrap().clone();
        let invalidator = sidecar.invalidator(Rc::new(Unlimited(sidecar.clone())));
        let parts = (
            BuildWaiter::new(&sidecar.cache, &invalidator),
            FillGuard::new(&sidecar.cache, &invalidator),
        );
        Self {
            routed: RoutedKey { key: sidecar.world.settings.key(&route, 0).clone(), route },
            sidecar: sidecar.clone(),
            parts: (!is_plain).then_some(parts),
            idle: RefCell::default(),
            shared: is_multiplexed.then(Rc::default),
            longest_wait: Cell::default(),
        }
    }

    async fn on_connection<T>(&self, command: impl AsyncFnOnce(&Connection) -> T) -> T {
        let connection =
            self.shared.clone().or_else(|| self.idle.borrow_mut().pop()).unwrap_or_default();
        let reply = command(&connection).await;
        self.idle.borrow_mut().extend(self.shared.is_none().then_some(connection));
        reply
    }

    pub async fn read(&self, how: Read) -> Option<Bytes> {
        let prolongs = how == Read::Getex;
        let (sidecar, RoutedKey { route, key }, asked_at) =
            (&self.sidecar, &self.routed, self.sidecar.now());
        let read = async || {
            let read = sidecar.redis(|redis, now| {
                let (value, until) =
                    redis.values.0.get_mut(key).filter(|(_, until)| now < *until)?;
                *until = if prolongs { now + TTL } else { *until };
                Some(value.clone())
            });
            read.await.unwrap()
        };
        let Some((waiter, guard)) = &self.parts else { return read().await };
        let through = async |connection: &Connection| {
            let era = pass_barrier(sidecar, route, &mut None, asked_at).await;
            let value = read().await;
            if prolongs && value.is_some() && route.recency(key, sidecar.now()) != Recency::Settled
            {
                guard.follow_up(&[(self.routed.clone(), Effect::Expire)]).await;
            }
            let is_trusted =
                !route.config.kind.serving().strict || sidecar.feed.is_trusted(route, era);
            if value.is_some() && is_trusted && !sidecar.cache.owed_deletes.includes(route, key) {
                return value;
            }
            let behind = || match connection.reads.get() {
                _ if connection.other_work_at.get() > Some(asked_at) => Behind::OtherWork,
                reads @ 2.. => Behind::SameKey(reads),
                _ => Behind::Nothing,
            };
            let (mut request, miss) = (
                MissedRequest::new(&connection.builds, &behind),
                if is_trusted { Miss::Fill } else { Miss::Bypass },
            );
            request.is_probe = how == Read::Exists;
            connection.reads.update(|count| count + 1);
            let built = waiter.wait(&self.routed, miss, Priority::Normal, &request).await.unwrap();
            connection.reads.update(|count| count - 1);
            built.map(|it| it.bytes().clone())
        };
        let value = self.on_connection(through).await;
        self.longest_wait.update(|longest| longest.max(sidecar.now() - asked_at));
        value
    }

    pub async fn ttl(&self) -> Option<Duration> {
        let (RoutedKey { route, key }, call) = (&self.routed, RecordCall::own_ttl("pttl", false));
        // A key that was never capped gets Redis's own answer.
        let left =
            Unlimited(self.sidecar.clone()).run(route, key, &call).await.unwrap().integer()?;
        left.try_into().ok().map(Duration::from_millis)
    }

    pub async fn set(&self, value: Bytes, how: Store) {
        let (sidecar, RoutedKey { route, key }) = (&self.sidecar, &self.routed);
        let as_it_is = async || {
            let set = sidecar.redis(|redis, now| {
                if how != Store::Add || redis.values.get(key, now).is_none() {
                    redis.values.0.insert(key.clone(), (value.clone(), now + TTL));
                }
            });
            set.await.unwrap()
        };
        let Some((_, guard)) = &self.parts else { return as_it_is().await };
        let effect = if how == Store::Add { Effect::Add } else { Effect::Set };
        let through = async |connection: &Connection| {
            if how == Store::JudgedAfterwards {
                as_it_is().await;
                guard.follow_up(&[(self.routed.clone(), Effect::Other)]).await;
            } else if how == Store::Set && guard.trusts(route, key, sidecar.now()) {
                as_it_is().await;
                guard.note_plain_set(route, key, &value);
            } else {
                let mut words = vec!["SET".into(), key.clone(), value.clone()];
                words.extend((how == Store::Add).then(|| "NX".into()));
                words.extend(["PX".into(), TTL.as_millis().to_string().into()]);
                guard
                    .store(
                        &self.routed,
                        &[Write { effect, words }],
                        connection.builds.owes(key, sidecar.now()),
                    )
                    .await
                    .unwrap();
            }
            connection.builds.note_write(key, effect, sidecar.now());
            connection.builds.wake();
        };
        self.on_connection(through).await
    }

    /// As `Invalidator` does it.
    pub async fn keep_making_owed_deletes(&self) {
        let (owed, key) = (&self.sidecar.cache.owed_deletes, &self.routed.key);
        loop {
            owed.added.notified().await;
            self.sidecar.redis(|redis, _| redis.values.0.remove(key)).await.unwrap();
            owed.remove(std::slice::from_ref(&self.routed));
        }
    }
}
