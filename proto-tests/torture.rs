//! Writers, readers and faults at once, from a seed.
//!
//! A strict read never gives a version older than the last commit acknowledged before it began,
//! and no eventual key is stale once the feed has caught up. `TORTURE_READS`, `TORTURE_FAULTS` and
//! `TORTURE_SEED` make a longer or different run.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::time::Duration;

use crate::rig::*;

const ROWS: usize = 40;
const KINDS_OF_FAULT: u64 = 10;
const PIPELINE: usize = 16;
const ROUTES: &str = "max_lag = '2s'
[[route]]\nkey = 'strict:{id}'\ntable = 'products'\nvalue = 'name'\nconsistency = 'strict'\nlocal = true
[[route]]\nkey = 'product:{id}'\ntable = 'products'\nvalue = 'name'\nlocal = true
[[route]]\nkey = 'built:{id}'\nloader = 'client'\ntable = 'products'\nconsistency = 'strict'\nlocal = true";

struct Arena {
    acknowledged: [AtomicU64; ROWS],
    ports: [AtomicU16; 3],
    strict_reads: AtomicU64,
    eventual_reads: AtomicU64,
    built_hits: AtomicU64,
    errors: AtomicU64,
    is_over: AtomicBool,
}

/// Stops the other threads, however this one ends.
struct Ending<'a>(&'a Arena);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
    }
}

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(format!("TORTURE_{name}")).map_or(usual, |text| text.parse().unwrap())
}

impl Arena {
    fn reads(&self) -> u64 {
        self.strict_reads.load(SeqCst) + self.eventual_reads.load(SeqCst)
    }

    fn write(&self, mut db: postgres::Client, mut random: fastrand::Rng) {
        let _ending = Ending(self);
        while !self.is_over.load(SeqCst) {
            let id = random.usize(..ROWS);
            let upsert = "insert into products values ($1, '1') on conflict (id) do update set name = products.name::int8 + 1 returning name::int8";
            let version: i64 = db.query_one(upsert, &[&(id as i64)]).unwrap().get(0);
            self.acknowledged[id].fetch_max(version as u64, SeqCst);
            std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
        }
    }

    fn read(&self, sidecar: usize, mut random: fastrand::Rng) {
        let (_ending, mut client) = (Ending(self), None);
        while !self.is_over.load(SeqCst) {
            let Some(mut connected) =
                client.take().or_else(|| Client::connect(self.ports[sidecar].load(SeqCst)).ok())
            else {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            };
            let asked = [(); PIPELINE]
                .map(|()| (random.bool(), random.usize(..ROWS)))
                .map(|(strict, id)| (strict, id, self.acknowledged[id].load(SeqCst)));
            connected.send(
                &asked
                    .map(|(strict, id, _)| {
                        format!("GET {}:{id}", if strict { "strict" } else { "product" })
                    })
                    .join("; "),
            );
            let replies = asked.map(|_| connected.read());
            for ((strict, id, floor), reply) in asked.into_iter().zip(&replies) {
                let Some(version) = reply.parse::<u64>().ok().or((reply == NIL).then_some(0))
                else {
                    self.errors.fetch_add(1, SeqCst);
                    continue;
                };
                assert!(
                    !strict || version >= floor,
                    "strict:{id} gave {reply} after {floor} was committed"
                );
                if strict { &self.strict_reads } else { &self.eventual_reads }.fetch_add(1, SeqCst);
            }
            client = (replies[PIPELINE - 1] != "(closed)").then_some(connected);
        }
    }

    /// A cache-aside application, whose fills go on another connection than its reads.
    fn build(&self, sidecar: usize, mut db: postgres::Client, mut random: fastrand::Rng) {
        let (_ending, mut pool) = (Ending(self), None);
        while !self.is_over.load(SeqCst) {
            let connect = || Client::connect(self.ports[sidecar].load(SeqCst)).ok();
            let Some((mut reader, mut writer)) = pool.take().or_else(|| connect().zip(connect()))
            else {
                std::thread::sleep(Duration::from_millis(10));
                continue;
            };
            let id = random.usize(..ROWS);
            let (floor, mut reply) =
                (self.acknowledged[id].load(SeqCst), reader.call(&format!("GET built:{id}")));
            if let Ok(version) = reply.parse::<u64>() {
                assert!(version >= floor, "built:{id} gave {version} after {floor} was committed");
                self.built_hits.fetch_add(1, SeqCst);
            } else if reply == NIL {
                let select = "select coalesce(max(name), '0') from products where id = $1";
                let version: String = db.query_one(select, &[&(id as i64)]).unwrap().get(0);
                std::thread::sleep(Duration::from_millis(random.u64(..60)));
                reply = writer.call(&format!("SET built:{id} {version} EX 600"));
            }
            pool = (reply != "(closed)").then_some((reader, writer));
        }
    }

    fn await_reads(&self, more: u64) {
        let goal = self.reads() + more;
        while self.reads() < goal && !self.is_over.load(SeqCst) {
            let before = self.reads();
            eventually(|| self.reads() > before || self.is_over.load(SeqCst), true);
        }
    }
}

#[test]
fn nothing_is_stale_under_kills_pauses_and_cut_connections() {
    let (seed, reads, faults) =
        (setting("SEED", 1), setting("READS", 20_000), setting("FAULTS", KINDS_OF_FAULT));
    let (mut world, mut random) = (World::new(), fastrand::Rng::with_seed(seed));
    world.pg.sql("truncate products");
    world.setup(ROUTES);
    let (to_redis, to_postgres) = (Relay::to(world.redis.port()), Relay::to(world.pg.port));
    let settings =
        Settings::new(&format!("redis://127.0.0.1:{}", to_redis.port)).redis("timeout = '2s'");
    let replica = world.pg.standby();
    let settings = settings.postgres(
        &format!("postgres://app@127.0.0.1:{}/shop", to_postgres.port),
        &format!("replicas = ['{}']\n{ROUTES}", replica.url()),
    );
    let mut fleet = [(); 3].map(|()| settings.start());
    let (strict_reads, eventual_reads, built_hits, errors, is_over) = Default::default();
    let arena = &Arena {
        acknowledged: [const { AtomicU64::new(0) }; ROWS],
        ports: fleet.each_ref().map(|it| it.port().into()),
        strict_reads,
        eventual_reads,
        built_hits,
        errors,
        is_over,
    };

    std::thread::scope(|scope| {
        let _ending = Ending(arena);
        for (db, random) in [(); 2].map(|()| (world.pg.connect(), random.fork())) {
            scope.spawn(move || arena.write(db, random));
        }
        for (reader, random) in (0..6).map(|reader| (reader, random.fork())) {
            scope.spawn(move || arena.read(reader % 3, random));
        }
        for (builder, db, random) in (0..6).map(|n| (n, world.pg.connect(), random.fork())) {
            scope.spawn(move || arena.build(builder % 3, db, random));
        }
        let mut kinds: Vec<_> = (0..faults).map(|n| n % KINDS_OF_FAULT).collect();
        random.shuffle(&mut kinds);
        for kind in kinds {
            world.redis.call("SAVE");
            arena.await_reads(reads / faults / 2);
            let victim = fleet
                .iter()
                .position(Sidecar::leads)
                .filter(|_| random.u8(..4) > 0)
                .unwrap_or(random.usize(..3));
            let pause = Duration::from_millis(random.u64(100..3000));
            let freeze = |process: &Process| {
                process.signal("STOP");
                std::thread::sleep(pause);
                process.signal("CONT");
            };
            match kind {
                0 | 1 => {
                    fleet[victim].process.stop(if kind == 0 { "KILL" } else { "TERM" });
                    fleet[victim] = settings.serve();
                    arena.ports[victim].store(fleet[victim].port(), SeqCst);
                }
                2 => freeze(&fleet[victim].process),
                3 => freeze(&world.redis.process),
                4 => to_redis.cut(),
                5 => to_postgres.cut(),
                6 => to_redis.silence(),
                7 => drop(world.redis.call("FLUSHALL")),
                8 => {
                    replica.pause_replay();
                    arena.await_reads(reads / faults / 2);
                    std::thread::sleep(pause);
                    replica.resume_replay();
                }
                _ => {
                    world.redis.kill();
                    world.redis.launch();
                }
            }
            arena.await_reads(reads / faults / 2 + 1);
            fleet.iter().for_each(Sidecar::settle);
        }
        // So that Redis is not empty for the last look.
        arena.await_reads(ROWS as u64 * 20);
    });

    // Only the feed can mend a key now: nothing reads, and nothing expires for minutes.
    let mut redis = world.redis.client();
    let mut cached = |route: &str| {
        let held = (0..ROWS).map(|id| (id, redis.call(&format!("GET {route}:{id}"))));
        held.filter(|(_, value)| value != NIL).collect::<Vec<_>>()
    };
    for route in ["product", "strict", "built"] {
        let is_stale = |(id, value): &(usize, String)| {
            *value != arena.acknowledged[*id].load(SeqCst).to_string()
        };
        eventually(|| cached(route).into_iter().find(is_stale), None);
        assert!(route == "built" || !cached(route).is_empty(), "no key of {route} was cached");
    }
    for (sidecar, id) in fleet.iter().flat_map(|sidecar| (0..ROWS).map(move |id| (sidecar, id))) {
        let version = arena.acknowledged[id].load(SeqCst);
        sidecar.soon(
            &format!("GET product:{id}"),
            &if version == 0 { NIL.into() } else { version.to_string() },
        );
    }
    let commits: u64 = arena.acknowledged.iter().map(|version| version.load(SeqCst)).sum();
    let Arena { strict_reads, eventual_reads, built_hits, errors, .. } = arena;
    assert!(built_hits.load(SeqCst) > 0, "no built value was served");
    assert!(replica.loads() > 0, "the replica took no load");
    // A killed sidecar fails the pipelines that it held, but few faults should reach a client.
    assert!(errors.load(SeqCst) <= arena.reads() / 10, "{errors:?} reads failed");
    println!(
        "seed {seed}: {faults} faults, {commits} commits, {strict_reads:?} strict and {eventual_reads:?} eventual reads, {built_hits:?} strict hits on built values, {errors:?} errors, none stale"
    );
}
