//! An application that builds its own values among faults, through the real `count_miss` and
//! `FillGuard`. No reader is held, so builds overlap as much as they can.
//!
//! Invariant: every strict read is checked against the commits acknowledged before it was sent, and
//! the application keeps within the limits that the manual states.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use snowshed::cache::{
    Effect, FillGuard, Invalidator, MissKind, RecordCall, RecordServer, Route, RoutedKey, Write,
    count_miss,
};
use snowshed::redis::Failure;
use snowshed::resp::Value;

use crate::clock::milliseconds;
use crate::postgres_model::{ROWS, version_of};
use crate::reading::pass_barrier;
use crate::redis_model::RedisModel;
use crate::sidecar::Sidecar;
use crate::world::{BUILD_TIMEOUT, Fill, Overlap, World, pick};

/// Redis remembers a change for only so long.
const LONGEST_SEND: Duration = Duration::from_secs(1);

/// Runs the scripts, and refuses a fill that is outside the limits.
struct WithinLimits(Rc<Sidecar>);

impl RecordServer for WithinLimits {
    fn run<'a>(
        &'a self,
        route: &'a Route,
        key: &'a Bytes,
        call: &'a RecordCall<'a>,
    ) -> LocalBoxFuture<'a, Result<Value, Failure>> {
        let (sidecar, world, sent_at) = (&self.0, &self.0.world, self.0.now());
        let run = move |redis: &mut RedisModel, now: Instant| {
            // A fill's last word says when its build began.
            if let Some(began) = call.writes.first().and_then(|it| it.words.last()) {
                let built_from = world.clock.began + Duration::from_nanos(version_of(began));
                if world.is_shared_tier && now - sent_at > LONGEST_SEND
                    || !admit_fill(world, key, built_from, now)
                {
                    return Err(Failure::Error("ERR too late".into()));
                }
            }
            let answer = world.scripts.run(redis, now, route, key, call);
            if let [_, _, _, _, Value::Integer(verdict)] = answer.items() {
                world.counts.borrow_mut().fills[*verdict as usize] += 1;
            }
            sidecar.log(|| {
                format!(
                    "{:?} of {key:?} gives {answer:?}, and leaves {:?}",
                    call.script,
                    redis.records.get(key, now)
                )
            });
            Ok(answer)
        };
        Box::pin(async move { sidecar.redis(run).await? })
    }
}

pub struct Builder {
    sidecar: Rc<Sidecar>,
    invalidator: Invalidator,
    guard: Rc<FillGuard>,
}

impl Builder {
    pub fn new(sidecar: &Rc<Sidecar>) -> Rc<Self> {
        let invalidator = sidecar.invalidator(Rc::new(WithinLimits(sidecar.clone())));
        Rc::new(Self {
            sidecar: sidecar.clone(),
            guard: FillGuard::new(&sidecar.cache, &invalidator),
            invalidator,
        })
    }
}

pub async fn keep_building(builder: Rc<Builder>, route: Arc<Route>) {
    let sidecar = &builder.sidecar;
    let (world, mut last_barrier, longest_pause) = (&sidecar.world, None, pick([10, 60, 400]));
    loop {
        sidecar.sleep(milliseconds(1..longest_pause)).await;
        let (row, asked_at) = (fastrand::usize(..pick([2, ROWS])), sidecar.now());
        let (key, before) = (world.settings.key(&route, row), world.postgres.borrow().rows[row]);
        let era = pass_barrier(sidecar, &route, &mut last_barrier, asked_at).await;
        let value = sidecar.redis(|redis, now| redis.values.get(key, now).cloned()).await;
        let is_trusted =
            !route.config.kind.serving().strict || sidecar.feed.is_trusted(&route, era);
        let Some(value) = value.ok().flatten().filter(|_| is_trusted) else {
            world.spawn(build(builder.clone(), route.clone(), row));
            continue;
        };
        world.counts.borrow_mut().strict_built_hits +=
            u64::from(route.config.kind.serving().strict);
        world.ensure(!route.config.kind.serving().strict || version_of(&value) >= before.acknowledged, || {
            let (id, found, wanted) = (sidecar.id, version_of(&value), before.acknowledged);
            format!("a strict read of {key:?} on sidecar {id} got {found}, after version {wanted} had committed")
        });
    }
}

async fn build(builder: Rc<Builder>, route: Arc<Route>, row: usize) {
    let (sidecar, world, asked_at) =
        (&builder.sidecar, &builder.sidecar.world, builder.sidecar.now());
    let routed = RoutedKey { route: route.clone(), key: world.settings.key(&route, row).clone() };
    count_miss(&builder.invalidator, &routed, MissKind::Untrusted).await;

    let replica = world.replica.as_ref().filter(|_| !route.config.kind.serving().strict);
    let version = sidecar
        .postgres(|postgres| replica.map_or(postgres.rows, |it| it.borrow().rows)[row].version)
        .await;
    sidecar.sleep(milliseconds(0..if fastrand::u8(..30) == 0 { 1500 } else { 20 })).await;
    let fill = Fill { route: route.id, row, version, built_from: asked_at };
    match fastrand::u16(..300) {
        0 => {}
        ..100 if world.is_shared_tier => world.fills_for_anyone.borrow_mut().push(fill),
        _ => store(builder.clone(), fill).await,
    }
}

pub async fn keep_taking_fills(builder: Rc<Builder>) {
    let sidecar = &builder.sidecar;
    loop {
        sidecar.sleep(milliseconds(1..20)).await;
        for fill in sidecar.world.fills_for_anyone.take() {
            sidecar.world.spawn(store(builder.clone(), fill));
        }
    }
}

async fn store(builder: Rc<Builder>, Fill { route, row, version, built_from }: Fill) {
    let (world, route) = (&builder.sidecar.world, builder.sidecar.table.get(route).unwrap());
    let routed = RoutedKey { route: route.clone(), key: world.settings.key(route, row).clone() };
    let began = (built_from - world.clock.began).as_nanos() as u64;
    let words: [&[u8]; 6] =
        [b"SET", &routed.key, &version.to_be_bytes(), b"PX", b"3600000", &began.to_be_bytes()];
    let write = Write { effect: Effect::Set, words: words.map(Bytes::copy_from_slice).into() };
    builder.sidecar.log(|| format!("fills {:?} with {version}", routed.key));
    builder.guard.store(&routed, &[write], false).await.ok();
}

/// Refuses a fill once its build, with those that it overlaps, has run for `build_timeout`.
fn admit_fill(world: &World, key: &Bytes, built_from: Instant, now: Instant) -> bool {
    let mut overlaps = world.overlaps.borrow_mut();
    let earlier = overlaps.entry(key.clone()).or_default();
    earlier.retain(|it| now - it.until < BUILD_TIMEOUT);
    let joined = earlier.iter().rev().take_while(|it| it.until > built_from);
    let from = joined.map(|it| it.from).fold(built_from, Instant::min);
    let is_in_time = now - from < BUILD_TIMEOUT;
    earlier.extend(is_in_time.then_some(Overlap { from, until: now }));
    is_in_time
}
