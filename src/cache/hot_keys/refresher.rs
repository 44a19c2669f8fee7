//! Copies a key that is read often into this process, and reloads it before it expires.
//!
//! Invariant: copying and refreshing run in background tasks, and never delay a reply.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::hit_counter::{HitCounter, KeyHash, NextStep, Sampling};
use super::unfilled::life_of_nil;
use super::verifier::Verifier;
use crate::cache::access::read_access::Proof;
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::Priority;
use crate::cache::local::local_cache::{LocalValue, Readers};
use crate::cache::read::cached_value::cached_value;
use crate::cache::read::filler::Filler;
use crate::cache::routes::coverage::Coverage;
use crate::cache::routes::route::Route;
use crate::config::Expiry;
use crate::metrics::Served;
use crate::redis::Client;
use crate::resp::{self, Protocol, Value};

const HITS_TO_COPY: u16 = 2;
const HITS_TO_REFRESH: u16 = 8;
const MAX_READERS: usize = 8;
/// From `PTTL`.
const NO_KEY: i64 = -2;
/// For a key with no TTL.
const LONGEST_COPY: Duration = Duration::from_secs(600);
/// A key can be replaced by one with a shorter TTL, so it is looked at again this often.
const LONGEST_QUIET: Duration = Duration::from_secs(10);

pub struct Refresher {
    cache: Arc<Cache>,
    redis: Client,
    filler: Rc<Filler>,
    counter: RefCell<HitCounter>,
    verifier: Rc<Verifier>,
}

impl Refresher {
    pub fn new(cache: &Arc<Cache>, invalidator: &Invalidator, filler: &Rc<Filler>) -> Self {
        Self {
            cache: cache.clone(),
            redis: invalidator.redis.clone(),
            filler: filler.clone(),
            counter: RefCell::default(),
            verifier: Verifier::new(invalidator),
        }
    }

    /// Counts a hit that Redis has just given to the login of `proof`. False if that reader
    /// should rebuild the value instead, for which the budget has been spent.
    #[inline]
    pub fn hit(
        self: &Rc<Self>,
        route: &Arc<Route>,
        key: &[u8],
        size: usize,
        proof: &Proof,
    ) -> bool {
        let (config, local) = (&route.config, &self.cache.local);
        self.verify_if_neglected(route, key);
        let Some((hash, hits)) = self.count(route, key, Served::Redis, config.kind.serving().local)
        else {
            return true;
        };
        if !config.kind.is_sql() && self.counter.borrow_mut().take_rebuild(hash) {
            return !self.cache.loads.admit_at_once(route, Priority::Normal);
        }
        let is_worth_keeping = hits >= HITS_TO_COPY && size <= local.largest_value;
        if config.kind.serving().local
            && is_worth_keeping
            && local.tracking().is_some()
            && proof.was_allowed()
        {
            // A mixed MGET, and a client with state, ask Redis even for a key that has a copy.
            if local.copy(route, key, proof.login, Instant::now()).is_none() {
                self.spawn_task(route, key, hash, Some(proof.login));
                return true;
            }
        }
        if (config.kind.serving().refresh_ahead && hits.is_multiple_of(HITS_TO_REFRESH)
            || config.kind.loading().stale_for.is_some() && is_worth_keeping)
            && !self.counter.borrow().is_quiet(hash)
        {
            self.spawn_task(route, key, hash, None);
        }
        true
    }

    #[inline]
    pub fn local_hit(self: &Rc<Self>, route: &Arc<Route>, key: &[u8], frame: &[u8]) {
        if resp::is_nil(frame) {
            return route.metrics.served(Served::Local).add(1);
        }
        let Some((hash, hits)) = self.count(route, key, Served::Local, false) else { return };
        if hits.is_multiple_of(HITS_TO_REFRESH)
            && route.config.kind.serving().refresh_ahead
            && !self.counter.borrow().is_quiet(hash)
        {
            self.spawn_task(route, key, hash, None);
        }
    }

    /// Counts a nil that the login of `proof` has been given, for the application to build a value.
    pub fn miss(self: &Rc<Self>, route: &Arc<Route>, key: &Bytes, proof: &Proof) {
        let (local, now, login) = (&self.cache.local, Instant::now(), proof.login);
        let (hash, misses) = self.counter.borrow_mut().touch(route.id, key);
        if misses >= HITS_TO_COPY
            && proof.was_allowed()
            && let Some((life, tracking)) =
                life_of_nil(&self.cache, route, key, now).zip(local.tracking())
            && local.copy(route, key, login, now).is_none()
            && self.counter.borrow_mut().begin_task(hash)
        {
            let (this, route, key) = (self.clone(), route.clone(), key.clone());
            tokio::task::spawn_local(async move {
                let (local, redis) = (&this.cache.local, this.redis.in_db(route.config.db));
                let (reservation, readers) =
                    (local.reserve(&route, &key, now), this.readers(&route, &key));
                if let Ok(Value::Integer(NO_KEY)) = redis.call(&[b"PTTL", &key]).await {
                    let frame = Protocol::Resp2.nil()[..].into();
                    let copy =
                        LocalValue::Copy { frame, tracking, readers: with_reader(readers, login) };
                    local.store(&route, &key, reservation, copy, life, Instant::now());
                }
                this.counter.borrow_mut().end_task(hash, NextStep::QuietFor(Duration::ZERO));
            });
        }
    }

    #[inline]
    fn count(
        &self,
        route: &Route,
        key: &[u8],
        served: Served,
        always: bool,
    ) -> Option<(KeyHash, u16)> {
        route.metrics.served(served).add(1);
        let mut counter = self.counter.borrow_mut();
        match counter.tick() {
            Sampling::Skip if !always => return None,
            Sampling::Sample => self.cache.top_keys.record(key),
            Sampling::Skip | Sampling::Count => {}
        }
        Some(counter.touch(route.id, key))
    }

    #[cold]
    fn spawn_task(
        self: &Rc<Self>,
        route: &Arc<Route>,
        key: &[u8],
        hash: KeyHash,
        copy_for: Option<u64>,
    ) {
        if !self.counter.borrow_mut().begin_task(hash) {
            return;
        }
        let (this, route, key) = (self.clone(), route.clone(), Bytes::copy_from_slice(key));
        tokio::task::spawn_local(async move {
            let next = match this.copy(&route, &key, copy_for).await {
                Some(left) if route.config.kind.is_sql() => NextStep::QuietFor(
                    this.refresh_if_due(&route, &key, left).await.min(LONGEST_QUIET),
                ),
                Some(left) => this.rebuild_if_due(&route, &key, left),
                None => NextStep::QuietFor(LONGEST_QUIET),
            };
            this.counter.borrow_mut().end_task(hash, next);
        });
    }

    /// Keeps what the route wants kept, and gives the time that the key has left, if it expires.
    async fn copy(&self, route: &Route, key: &[u8], login: Option<u64>) -> Option<Duration> {
        let (local, redis) = (&self.cache.local, self.redis.in_db(route.config.db));
        // An alias is never invalidated, so it is never copied or refreshed.
        if route.config.kind.is_sql() && !self.may_reload(route, key) {
            return None;
        }
        let (reservation, tracking) = (local.reserve(route, key, Instant::now()), local.tracking());
        let readers = self.readers(route, key);
        let wants_value = login.is_some()
            || route.config.kind.loading().stale_for.is_some() && readers.is_empty();
        let get = async {
            if wants_value {
                cached_value(&redis, route.config.value_type(), key).await.ok()?
            } else {
                None
            }
        };
        let (value, left) = tokio::join!(get, async { redis.call(&[b"PTTL", key]).await });
        let left = match left.ok()?.integer()? {
            -1 => None,
            left => Some(Duration::from_millis(left.try_into().unwrap_or(0))),
        };
        let (value, life) = match (value, login.zip(tracking)) {
            (Some(value), Some((login, tracking))) => {
                let readers = with_reader(readers, login);
                (
                    LocalValue::Copy { frame: resp::bulk(&value)[..].into(), tracking, readers },
                    LONGEST_COPY,
                )
            }
            (Some(value), None) => (LocalValue::LastKnown(value[..].into()), LONGEST_QUIET),
            _ => return left,
        };
        local.store(route, key, reservation, value, left.unwrap_or(life), Instant::now());
        left
    }

    fn readers(&self, route: &Route, key: &[u8]) -> Readers {
        match self.cache.local.get(route, key).map(|entry| entry.value) {
            Some(LocalValue::Copy { readers, .. }) => readers,
            _ => Readers::new(),
        }
    }

    #[inline]
    pub fn verify_if_neglected(&self, route: &Arc<Route>, key: &[u8]) {
        if route.is_neglected() {
            self.verifier.note_hit(route, key);
        }
    }

    fn may_reload(&self, route: &Route, key: &[u8]) -> bool {
        self.cache.routes().is_loadable(route, key) && route.owns(key)
    }

    fn rebuild_if_due(&self, route: &Route, key: &[u8], left: Duration) -> NextStep {
        let window = route.builds.refresh_window();
        if !route.config.kind.serving().refresh_ahead || !self.may_reload(route, key) {
            return NextStep::QuietFor(LONGEST_QUIET);
        }
        if left > window {
            return NextStep::QuietFor((left - window).min(LONGEST_QUIET));
        }
        // So that the next read goes to Redis.
        self.cache.local.forget(route, key);
        NextStep::Rebuild
    }

    /// Gives how long the key can be left alone.
    async fn refresh_if_due(&self, route: &Arc<Route>, key: &Bytes, left: Duration) -> Duration {
        let (Expiry::After { ttl, .. }, true) =
            (route.config.kind.loading().expiry, route.config.kind.serving().refresh_ahead)
        else {
            return left;
        };
        let leases = &self.filler.leases;
        let window =
            (ttl / 10).clamp(leases.lease_life(), leases.longest_refresh_window()).min(ttl / 3);
        // An uncovered route's fills are meant to expire at once.
        if left > window || route.coverage() == Coverage::Uncovered {
            return left.abs_diff(window);
        }
        self.filler.refresh(route, key, window).await;
        window / 4
    }
}

fn with_reader(mut readers: Readers, login: u64) -> Readers {
    readers.retain(|known| *known != login);
    readers.truncate(MAX_READERS - 1);
    readers.insert(0, login);
    readers
}
