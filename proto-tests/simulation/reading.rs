//! A client, and the path of its reads in the order that `proxy/routed/` takes it.
//!
//! Invariant: every strict read, and every "no such row", is checked against the commits acknowledged before it was sent.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use snowshed::cache::{Answer, Heard, LoadKey, LocalValue, Miss, Precheck, Route};
use snowshed::feed::BarrierResult;

use crate::clock::milliseconds;
use crate::loading::Loader;
use crate::postgres_model::{ROWS, Row, version_of};
use crate::sidecar::Sidecar;
use crate::world::pick;

pub const LOGIN: u64 = 0;

/// One pipeline of reads.
struct Pipeline<'a> {
    loader: &'a Rc<Loader>,
    sidecar: &'a Sidecar,
    route: &'a Arc<Route>,
    /// The table when it was sent.
    rows: [Row; ROWS],
    trusted_era: Option<u64>,
}

pub async fn keep_reading(loader: Rc<Loader>, route: Arc<Route>) {
    let (sidecar, mut last_barrier) = (&*loader.sidecar, None);
    let (longest_pause, most_reads) =
        match sidecar.world.has_busy_clients && route.config.kind.serving().strict {
            true => (3, 128),
            false => pick([(10, 3), (60, 6), (400, 12)]),
        };
    loop {
        sidecar.sleep(milliseconds(1..longest_pause)).await;
        let (rows, arrived_at) = (sidecar.world.postgres.borrow().rows, sidecar.now());
        let trusted_era = pass_barrier(sidecar, &route, &mut last_barrier, arrived_at).await;
        let wanted =
            (0..fastrand::usize(1..=most_reads)).map(|_| fastrand::usize(..ROWS)).collect();
        Pipeline { loader: &loader, sidecar, route: &route, rows, trusted_era }.read(wanted).await;
    }
}

pub async fn pass_barrier(
    sidecar: &Sidecar,
    route: &Route,
    last: &mut Option<BarrierResult>,
    arrived_at: Instant,
) -> Option<u64> {
    let feed = &sidecar.feed;
    feed.vouched_era(route).filter(|_| route.config.kind.serving().strict)?;
    if !last.is_some_and(|result| result.covers(arrived_at)) {
        *last = Some(sidecar.wait(feed.strict_reads.pass()).await)
            .filter(|result| result.era.is_some());
    }
    let era = last.filter(|result| result.covers(arrived_at))?.era;
    era.filter(|_| feed.is_trusted(route, era))
}

impl Pipeline<'_> {
    fn trusts_redis(&self) -> bool {
        !self.route.config.kind.serving().strict
            || self.sidecar.feed.is_trusted(self.route, self.trusted_era)
    }

    fn heard(&self, barrier: Option<BarrierResult>) -> Heard {
        match self.route.config.kind.serving().strict {
            false => self.sidecar.feed.heard(self.route, barrier),
            true if self.trusts_redis() => Heard::Everything,
            true => Heard::Unknown,
        }
    }

    fn key(&self, row: usize) -> &Bytes {
        self.sidecar.world.settings.key(self.route, row)
    }

    async fn read(&self, mut wanted: Vec<usize>) {
        let (sidecar, route, now) = (self.sidecar, self.route, self.sidecar.now());
        let local = &sidecar.cache.local;
        wanted.retain(|row| {
            let copy =
                local.copy(route, self.key(*row), LOGIN, now).filter(|_| self.trusts_redis());
            copy.map(|value| self.answer(*row, Some(&value), "a local copy")).is_none()
        });
        let Some(&first) = wanted.first() else { return };
        let reservation = local.reserve(route, self.key(first), now);
        let get =
            |redis: &mut _, now| wanted.iter().map(|row| self.get(redis, *row, now)).collect();
        let values: Vec<_> = sidecar.redis(get).await.unwrap_or_else(|_| vec![None; wanted.len()]);
        match (&values[0], fastrand::u8(..100)) {
            (Some((value, life)), ..5) => {
                let copy = LocalValue::Copy {
                    frame: value[..].into(),
                    tracking: local.tracking().unwrap(),
                    readers: [LOGIN].into_iter().collect(),
                };
                local.store(route, self.key(first), reservation, copy, *life, sidecar.now());
            }
            (Some(_), 5) => {
                drop(sidecar.world.spawn(self.loader.clone().refresh(route.clone(), first)))
            }
            _ => {}
        }
        let (mut misses, miss) =
            (Vec::new(), if self.trusts_redis() { Miss::Fill } else { Miss::Bypass });
        for (row, value) in wanted.into_iter().zip(values) {
            match value.filter(|_| miss == Miss::Fill) {
                Some((value, _)) => self.answer(row, Some(&value), "Redis"),
                None => {
                    let precheck =
                        Precheck::of_valid_key(local, route, self.key(row), miss, sidecar.now());
                    match precheck.confirmed(route, || self.heard(None)) {
                        Precheck::Answered(Answer::Absent, _) => {
                            self.answer(row, None, "the filter or the negative cache")
                        }
                        _ => misses.push(row),
                    }
                }
            }
        }
        futures_util::future::join_all(misses.into_iter().map(|row| self.read_through(row, miss)))
            .await;
    }

    /// The value, and how long it has left.
    fn get(
        &self,
        redis: &crate::redis_model::RedisModel,
        row: usize,
        now: Instant,
    ) -> Option<(Bytes, Duration)> {
        let (value, until) = redis.values.0.get(self.key(row))?;
        Some((value.clone(), until.checked_duration_since(now)?))
    }

    async fn read_through(&self, row: usize, mut miss: Miss) {
        let mut answer = self.load(row, miss).await;
        if miss != Miss::Bypass && !self.trusts_redis() {
            miss = Miss::Bypass;
            answer = self.load(row, miss).await;
        }
        match answer {
            Answer::Value(value) => self.answer(row, Some(value.bytes()), "a load"),
            Answer::Absent => self.answer(row, None, "a load"),
            Answer::Failed(_) => self.sidecar.world.counts.borrow_mut().failed_reads += 1,
        }
    }

    async fn load(&self, row: usize, miss: Miss) -> Answer {
        if let Some(answer) = self.load_after(None, row, miss).await {
            return answer;
        }
        let barrier = self.sidecar.wait(self.sidecar.feed.strict_reads.pass()).await;
        self.sidecar.world.counts.borrow_mut().barriers_for_absence += 1;
        self.load_after(Some(barrier), row, miss).await.unwrap()
    }

    /// None if it must first pass the barrier.
    async fn load_after(
        &self,
        barrier: Option<BarrierResult>,
        row: usize,
        miss: Miss,
    ) -> Option<Answer> {
        let (sidecar, key, mut fills) = (self.sidecar, self.key(row), miss == Miss::Fill);
        let (cache, asked_at) = (&sidecar.cache, sidecar.now());
        loop {
            let precheck =
                Precheck::of_valid_key(&cache.local, self.route, key, miss, sidecar.now());
            let priority = match precheck.confirmed(self.route, || self.heard(barrier)) {
                Precheck::Answered(answer, _) => return Some(answer),
                Precheck::Load(priority) => priority,
                Precheck::Unconfirmed => return None,
                Precheck::Invalid(_) | Precheck::Alias(_) => unreachable!("the key is valid"),
            };
            let (loader, route) = (self.loader.clone(), self.route.clone());
            let load_key = LoadKey { route: route.id, key: key.clone(), fills };
            let load = cache
                .singleflight
                .join(&load_key, move || loader.load(route, row, fills, priority));
            let result = sidecar.wait(load.wait()).await;
            match result.is_unconfirmed(self.route, asked_at).then(|| self.heard(barrier)) {
                Some(Heard::NotAsked) => return None,
                Some(Heard::Unknown) => fills = false,
                _ if result.is_good_for(asked_at) => return Some(result.answer.clone()),
                _ => {}
            }
        }
    }

    fn answer(&self, row: usize, value: Option<&[u8]>, source: &str) {
        let (world, acknowledged) = (&self.sidecar.world, self.rows[row].acknowledged);
        let mut counts = world.counts.borrow_mut();
        if self.route.config.kind.serving().strict {
            counts.strict_reads += 1;
            counts.strict_hits += u64::from(source != "a load");
        } else {
            counts.eventual_reads += 1;
            if value.is_some() {
                return;
            }
        }
        let version =
            value.map_or_else(|| world.postgres.borrow().rows[row].last_absent, version_of);
        world.ensure(version >= acknowledged, || {
            let (id, key, found) = (self.sidecar.id, self.key(row), value.map(version_of));
            format!("a read of {key:?} on sidecar {id} got {found:?} from {source}, after version {acknowledged} had committed")
        });
    }
}
