//! An application that builds its own values, and the path of its misses and fills in the order
//! that `cache/client_loaded/` takes it. No reader is held, so builds overlap as much as they can.
//!
//! Invariant: every strict read is checked against the commits acknowledged before it was sent, and
//! the application keeps within the limits that the manual states.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use snowshed::cache::Route;

use crate::clock::milliseconds;
use crate::postgres_model::{ROWS, version_of};
use crate::reading::pass_barrier;
use crate::redis_model::RedisModel;
use crate::sidecar::Sidecar;
use crate::world::{BUILD_TIMEOUT, Fill, Overlap, World, pick};

/// Redis remembers a change for only so long.
const LONGEST_SEND: Duration = Duration::from_secs(1);

pub async fn keep_building(sidecar: Rc<Sidecar>, route: Arc<Route>) {
    let (world, mut last_barrier, longest_pause) = (&sidecar.world, None, pick([10, 60, 400]));
    loop {
        sidecar.sleep(milliseconds(1..longest_pause)).await;
        let (row, asked_at) = (fastrand::usize(..pick([2, ROWS])), sidecar.now());
        let (key, before) = (world.settings.key(&route, row), world.postgres.borrow().rows[row]);
        let era = pass_barrier(&sidecar, &route, &mut last_barrier, asked_at).await;
        let value = sidecar.redis(|redis, now| redis.values.get(key, now).cloned()).await;
        let is_trusted =
            !route.config.kind.serving().strict || sidecar.feed.is_trusted(&route, era);
        let Some(value) = value.ok().flatten().filter(|_| is_trusted) else {
            world.spawn(build(sidecar.clone(), route.clone(), row));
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

async fn build(sidecar: Rc<Sidecar>, route: Arc<Route>, row: usize) {
    let (world, misses, asked_at) = (&sidecar.world, &route.builds.misses, sidecar.now());
    let key = world.settings.key(&route, row);
    let own = misses.begin_call(key, sidecar.topology.era(), asked_at);
    let miss = |redis: &mut RedisModel, now| {
        let record = redis.record(&route, key, world.issue(), now);
        record.add_lost_misses(&route, own, now).miss(&route, now)
    };
    let record = sidecar.redis(miss).await.ok();
    misses.end_call(key, own, record, sidecar.now());
    misses.open(key, record.map(|id| (own, id)), asked_at, sidecar.now());
    sidecar.log(|| format!("gives nil for {key:?}, in the record {record:?}"));

    let version = sidecar.postgres(|postgres| postgres.rows[row].version).await;
    sidecar.sleep(milliseconds(0..if fastrand::u8(..30) == 0 { 1500 } else { 20 })).await;
    let fill = Fill { route: route.id, row, version, built_from: asked_at };
    match fastrand::u16(..300) {
        0 => {}
        ..100 if world.is_shared_tier => world.fills_for_anyone.borrow_mut().push(fill),
        _ => store(sidecar.clone(), fill).await,
    }
}

pub async fn keep_taking_fills(sidecar: Rc<Sidecar>) {
    loop {
        sidecar.sleep(milliseconds(1..20)).await;
        for fill in sidecar.world.fills_for_anyone.take() {
            sidecar.world.spawn(store(sidecar.clone(), fill));
        }
    }
}

async fn store(sidecar: Rc<Sidecar>, Fill { route, row, version, built_from }: Fill) {
    let (world, sent_at) = (&sidecar.world, sidecar.now());
    let route = sidecar.table.get(route).unwrap();
    let (key, misses) = (world.settings.key(route, row), &route.builds.misses);
    let history = route.history(key, sent_at);
    let own = misses.begin_call(key, sidecar.topology.era(), sent_at);
    let fill = |redis: &mut RedisModel, now: Instant| {
        if world.is_shared_tier && now - sent_at > LONGEST_SEND
            || !admit_fill(world, key, built_from, now)
        {
            return None;
        }
        let record = redis.record(route, key, world.issue(), now).add_lost_misses(route, own, now);
        let ((verdict, life), id) = (record.fill(route, history, now), record.id);
        sidecar.log(|| format!("fills {key:?} with {version}: {history:?}, {own:?}, {verdict:?}"));
        let value = Bytes::copy_from_slice(&version.to_be_bytes());
        redis.values.0.insert(key.clone(), (value, now + life));
        world.counts.borrow_mut().fills[verdict as usize] += 1;
        Some(id)
    };
    let record = sidecar.redis(fill).await.ok().flatten();
    misses.end_call(key, own, record, sidecar.now());
    route.builds.note_fill(key, sidecar.now());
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
