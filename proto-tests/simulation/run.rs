//! One seeded run: spells of writes and faults, each followed by a calm.
//!
//! Invariant: in each calm the feed must catch up, and nothing stale may then remain anywhere.

use std::rc::Rc;
use std::time::Duration;

use snowshed::cache::{Answer, Miss, Precheck};
use snowshed::config::RouteId;
use snowshed::feed::Follower;
use tokio::time::sleep;

use crate::building::{Builder, keep_building, keep_taking_fills};
use crate::clock::milliseconds;
use crate::faults::FaultPlan;
use crate::following::{build_filters, follow, probe, reassess};
use crate::leading::stand_for_election;
use crate::loading::Loader;
use crate::postgres_model::{Commit, ROWS, version_of};
use crate::reading::{LOGIN, keep_reading};
use crate::replica_model::keep_replaying;
use crate::sidecar::Sidecar;
use crate::world::{BUILD_TIMEOUT, Counts, Fill, Settings, World, pick};

const SPELLS: usize = 3;
const TICK: Duration = Duration::from_millis(10);
/// Longer than any freeze, an election and a purge together.
const LONGEST_RECOVERY: Duration = Duration::from_secs(20);
/// What was stored while the feed did not vouch for it may last a second.
const SETTLE: Duration = Duration::from_millis(1100);

/// Gives the promise that was broken, if one was.
pub fn run(settings: &Rc<Settings>, seed: u64) -> Result<Counts, String> {
    in_virtual_time(seed, async {
        let (world, faults) = (Rc::new(World::new(settings)), Rc::default());
        world.spawn(keep_replaying(Rc::clone(&world)));
        let mut fleet = [(); 3].map(|()| start_sidecar(&world, &faults));
        for spell in 0..SPELLS {
            // Only a key that has been left alone this long has its fills stored with no cap.
            if spell > 0 && fastrand::u8(..3) == 0 {
                sleep(BUILD_TIMEOUT).await;
            }
            suffer(&world, &faults, &mut fleet).await;
            recover(&world, &faults, &mut fleet).await;
            if let Some(broken) = world.broken.take() {
                return Err(broken);
            }
        }
        Ok(world.counts.take())
    })
}

pub fn in_virtual_time<T>(seed: u64, run: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, run)
}

pub async fn join_feed(sidecar: &Rc<Sidecar>, faults: Rc<FaultPlan>) {
    let (world, tail) = (&sidecar.world, sidecar.redis(|redis, _| redis.tail()).await);
    world.spawn(follow(sidecar.clone(), Follower::new(tail.ok())));
    world.spawn(reassess(sidecar.clone()));
    world.spawn(probe(sidecar.clone()));
    world.spawn(stand_for_election(sidecar.clone(), faults));
}

fn start_sidecar(world: &Rc<World>, faults: &Rc<FaultPlan>) -> Rc<Sidecar> {
    let (sidecar, world) = (Sidecar::new(world), world.clone());
    let (started, faults) = (sidecar.clone(), faults.clone());
    world.clone().spawn(async move {
        join_feed(&sidecar, faults).await;
        world.spawn(build_filters(sidecar.clone()));
        let (loader, builder) = (Loader::start(&sidecar), Builder::new(&sidecar));
        if world.is_shared_tier {
            world.spawn(keep_taking_fills(builder.clone()));
        }
        for route in sidecar.routes() {
            if route.config.kind.is_guarded() {
                world.spawn(keep_building(builder.clone(), route.clone()));
                continue;
            }
            for _ in 0..if route.config.kind.serving().strict { 3 } else { 1 } {
                world.spawn(keep_reading(loader.clone(), route.clone()));
            }
        }
    });
    started
}

fn replace_the_dead(world: &Rc<World>, faults: &Rc<FaultPlan>, fleet: &mut [Rc<Sidecar>]) {
    fleet
        .iter_mut()
        .filter(|it| it.is_dead.get())
        .for_each(|it| *it = start_sidecar(world, faults));
}

async fn suffer(world: &Rc<World>, faults: &Rc<FaultPlan>, fleet: &mut [Rc<Sidecar>]) {
    faults.begin_spell();
    let (fault_odds, write_odds, hiding_odds) =
        (pick([15, 60, 200]), pick([1, 4, 30]), pick([8, 60, 10_000]));
    let mut is_in_burst = false;
    world.is_calm.set(false);
    for _ in 0..fastrand::u32(200..800) {
        sleep(milliseconds(1..2 * TICK.as_millis() as u64)).await;
        replace_the_dead(world, faults, fleet);
        faults.take_snapshot(world);
        if fastrand::u32(..write_odds) == 0 {
            world.spawn(commit(world.clone(), fastrand::u32(..hiding_odds) == 0));
        }
        // Faults come in bursts, to land while the last one is being repaired.
        if fastrand::u32(..if is_in_burst { 6 } else { fault_odds }) == 0 {
            let holder = world.postgres.borrow().slot_holder;
            let leader = fleet
                .iter()
                .find(|it| holder.is_some() && it.term.get() == holder && fastrand::bool());
            let sidecar = leader.unwrap_or(&fleet[fastrand::usize(..fleet.len())]);
            faults.inflict(sidecar);
            is_in_burst = fastrand::bool();
        }
    }
}

async fn commit(world: Rc<World>, hides_rows: bool) {
    let rows = (0..fastrand::usize(1..if hides_rows { 8 } else { 3 }))
        .map(|_| fastrand::usize(..ROWS))
        .collect();
    let Some(xid) = world.postgres.borrow_mut().write_to_log(Commit {
        rows,
        hides_rows,
        at: world.clock.now(),
    }) else {
        return;
    };
    world.logged.notify_waiters();
    world.delay().await;
    let mut postgres = world.postgres.borrow_mut();
    postgres.make_visible(xid);
    if world.is_shared_tier && fastrand::u8(..4) == 0 {
        let row = postgres.log[xid].rows[0];
        world.spawn(write_through(world.clone(), row, postgres.rows[row].version));
    }
    world.counts.borrow_mut().commits += 1;
    world.log(|| {
        let rows: Vec<_> =
            postgres.log[xid].rows.iter().map(|row| (row, postgres.value(*row))).collect();
        format!("COMMIT at position {}: {rows:?}, hidden: {hides_rows}", xid + 1)
    });
}

/// The writer stores its own version on the last route, perhaps after a later writer has.
async fn write_through(world: Rc<World>, row: usize, version: u64) {
    let (built_from, routes) = (world.clock.now(), world.settings.config.routes.len());
    let route = RouteId::sequence().nth(routes - 1).unwrap();
    sleep(milliseconds(0..pick([5, 5, 300, 5000]))).await;
    world.fills_for_anyone.borrow_mut().push(Fill { route, row, version, built_from });
}

async fn recover(world: &Rc<World>, faults: &Rc<FaultPlan>, fleet: &mut [Rc<Sidecar>]) {
    world.is_calm.set(true);
    world.evicts_marks.set(false);
    let (deadline, mut caught_up_at) = (world.clock.now() + LONGEST_RECOVERY, None);
    while caught_up_at.is_none_or(|at| world.clock.now() < at + SETTLE) {
        sleep(TICK * 10).await;
        replace_the_dead(world, faults, fleet);
        let has_caught_up =
            futures_util::future::join_all(fleet.iter().map(|it| has_caught_up(it))).await;
        let position = world.postgres.borrow().position();
        let is_replayed = world.replica.as_ref().is_none_or(|it| it.borrow().replayed == position);
        caught_up_at = caught_up_at
            .or(Some(world.clock.now()))
            .filter(|_| is_replayed && !has_caught_up.contains(&false));
        if world.clock.now() > deadline {
            return world.ensure(false, || "the feed has not caught up".into());
        }
    }
    fleet.iter().for_each(|sidecar| ensure_nothing_is_stale(sidecar));
}

async fn has_caught_up(sidecar: &Sidecar) -> bool {
    let (feed, era) = (&sidecar.feed, sidecar.feed.strict_reads.pass().await.era);
    let (view, catalog) = (feed.view.lock(), sidecar.world.postgres.borrow().catalog.to_string());
    sidecar.routes().all(|route| {
        feed.is_trusted(route, era)
            && view.epoch(route).is_some_and(|it| it.basis.whole.catalog == catalog)
    })
}

fn ensure_nothing_is_stale(sidecar: &Sidecar) {
    let (world, local, now) = (&sidecar.world, &sidecar.cache.local, sidecar.now());
    for (route, row) in sidecar.routes().flat_map(|route| (0..ROWS).map(move |row| (route, row))) {
        let (key, current) = (world.settings.key(route, row), world.postgres.borrow().value(row));
        let check = |place: &str, kept: Option<&[u8]>| {
            world.ensure(kept == current.as_deref(), || {
                format!(
                    "{place} still gives {kept:?} for {key:?} on sidecar {}, and not {current:?}",
                    sidecar.id
                )
            });
        };
        if let Some((value, until)) =
            world.redis.borrow().values.0.get(key).filter(|(_, until)| now < *until)
        {
            // On an eventual route a late fill may stay until its cap.
            let postgres = world.postgres.borrow();
            let version = postgres.rows[row].version;

            if !route.config.kind.is_guarded() {
                check("Redis", Some(value));
            } else if version_of(value) != version
                && (route.config.kind.serving().strict || *until > now + BUILD_TIMEOUT)
            {
                world.ensure(false, || {
                    format!(
                        "Redis still gives {} for {key:?}, and not {version}",
                        version_of(value)
                    )
                });
            }
        }
        local.copy(route, key, LOGIN, now).inspect(|value| check("a local copy", Some(value)));
        match Precheck::of_valid_key(local, route, key, Miss::Fill, now) {
            Precheck::Answered(Answer::Value(value), _) => {
                check("the local cache", Some(value.bytes()))
            }
            Precheck::Answered(..) => check("the filter or the negative cache", None),
            _ => {}
        }
    }
}
