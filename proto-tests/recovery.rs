//! The feed mends itself, and nothing stale is left once it has.

use crate::rig::*;

fn rename(pg: &Postgres, id: u32) {
    pg.sql(&format!("update products set name = 'new' where id = {id}"));
}

/// Caches the first three products for their whole TTL.
fn fill(sidecar: &Sidecar) {
    sidecar.settle();
    (1..=3).for_each(|id| sidecar.cache(&format!("product:{id}"), &format!("p{id}")));
}

#[test]
fn a_durable_slot_passes_from_leader_to_leader_with_no_purge() {
    let world = World::new();
    world.setup(PRODUCTS);
    let mut fleet: Vec<_> = (0..4).map(|_| world.sidecar(PRODUCTS)).collect();
    fill(&fleet[0]);
    world.redis.call("SET product:99 canary");
    let mut retired = Vec::new();
    for (id, signal) in [(1, "TERM"), (2, "KILL"), (3, "STOP")] {
        let leader = fleet.swap_remove(fleet.iter().position(Sidecar::leads).unwrap());
        leader.process.signal(signal);
        rename(&world.pg, id);
        eventually(|| fleet.iter().any(Sidecar::leads), true);
        fleet[0].soon(&format!("GET product:{id}"), "new");
        retired.push(leader);
    }
    retired[2].process.signal("CONT");
    eventually(|| retired[2].leads(), false);
    assert_eq!(
        (
            world.redis.call("GET product:99"),
            world.pg.sql("select count(*) from pg_replication_slots")
        ),
        ("canary".into(), "1".into())
    );
}

#[test]
fn a_trial_purges_at_each_start_and_leaves_no_slot() {
    let world = World::new();
    world.redis.call("SET product:99 last-years");
    let mut first = world.sidecar(PRODUCTS);
    assert_eq!(world.redis.call("GET product:99"), NIL);
    fill(&first);
    first.process.stop("KILL");
    eventually(|| world.pg.sql("select count(*) from pg_replication_slots"), "0");
    rename(&world.pg, 1);
    assert_eq!(world.sidecar(PRODUCTS).call("GET product:1"), "new");
}

#[test]
fn setup_during_a_trial_replaces_the_temporary_slot() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.setup(PRODUCTS);
    eventually(|| sidecar.status("/feed/durable"), true);
    eventually(|| world.pg.column("select slot_name from pg_replication_slots"), ["snowshed"]);
}

#[test]
fn a_slot_that_was_remade_lost_or_stranded_is_noticed() {
    let mishaps = [
        "select pg_drop_replication_slot('snowshed'); select pg_create_logical_replication_slot('snowshed', 'pgoutput')",
        "alter system set max_slot_wal_keep_size = 0; select pg_reload_conf(); create table a as select generate_series(1, 200000); select pg_switch_wal(); checkpoint; checkpoint",
        "drop publication snowshed; update products set name = 'new' where id = 2",
    ];
    for mishap in mishaps {
        let world = World::new();
        world.setup(PRODUCTS);
        fill(&world.sidecar(PRODUCTS));
        eventually(|| world.pg.sql("select active from pg_replication_slots"), "f");
        rename(&world.pg, 1);
        mishap.split("; ").for_each(|sql| drop(world.pg.as_superuser(sql)));
        let sidecar = world.sidecar(PRODUCTS);
        eventually(
            || (stale_keys(&world.redis, &world.pg), sidecar.status("/feed/durable")),
            (vec![], true.into()),
        );
    }
}

#[test]
fn a_restart_or_a_silent_connection_of_postgres_is_survived() {
    let mut world = World::new();
    world.setup(PRODUCTS);
    let relay = Relay::to(world.pg.port);
    let url = format!("postgres://app@127.0.0.1:{}/shop", relay.port);
    let sidecar = Settings::new(&world.redis.url())
        .postgres(&url, &format!("max_lag = '1s'\n{PRODUCTS}"))
        .start();
    fill(&sidecar);
    relay.silence();
    rename(&world.pg, 1);
    eventually(|| sidecar.status("/feed/state"), "stale");
    sidecar.soon("GET product:1", "new");
    world.pg.process.stop("QUIT");
    world.pg.launch();
    rename(&world.pg, 2);
    sidecar.soon("GET product:2", "new");
}

#[test]
fn a_failover_of_postgres_that_loses_a_commit_purges() {
    let mut world = World::new();
    world.setup(PRODUCTS);
    let (mut standby, relay) = (world.pg.standby(), Relay::to(world.pg.port));
    let url = format!("postgres://app@127.0.0.1:{}/shop", relay.port);
    let sidecar = Settings::new(&world.redis.url()).postgres(&url, PRODUCTS).start();
    standby.process.stop("INT");
    rename(&world.pg, 1);
    eventually(|| sidecar.metric("invalidations_total"), 1.0);
    sidecar.soon("GET product:1", "new");
    world.pg.process.stop("QUIT");
    standby.launch();
    standby.as_superuser("select pg_promote()");
    relay.redirect(standby.port);
    sidecar.soon("GET product:1", "p1");
}

#[test]
fn a_redis_restored_from_an_old_snapshot_loses_what_had_changed() {
    for leader_saw_it in [true, false] {
        let mut world = World::new();
        world.setup(PRODUCTS);
        let mut sidecar = world.sidecar(PRODUCTS);
        fill(&sidecar);
        world.redis.call("SAVE");
        rename(&world.pg, 1);
        sidecar.soon("GET product:1", "new");
        if !leader_saw_it {
            sidecar.process.stop("TERM");
        }
        world.redis.kill();
        world.redis.launch();
        let _successor = (!leader_saw_it).then(|| world.sidecar(PRODUCTS));
        eventually(|| stale_keys(&world.redis, &world.pg), Vec::<String>::new());
    }
}

#[test]
fn a_redis_that_goes_back_in_time_under_a_sitting_leader_has_its_deletes_repeated() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    fill(&sidecar);
    world.redis.call("SAVE");
    rename(&world.pg, 1);
    sidecar.soon("GET product:1", "new");
    eventually(
        || world.redis.call("XRANGE snowshed:1:{feed}:stream - +").contains("product:1"),
        true,
    );
    // No connection is lost, as behind a proxy that hides a failover.
    assert_eq!(world.redis.call("DEBUG RELOAD NOSAVE"), "OK");
    assert_repaired_with_no_purge(&world, &sidecar);
}

#[test]
fn a_delete_lost_between_two_marks_is_repeated_though_no_follower_sees_the_loss() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    fill(&sidecar);
    let (mut redis, stream) = (world.redis.client(), "snowshed:1:{feed}:stream");
    redis.call("ACL SETUSER default -xread");
    eventually(|| world.redis.info("blocked_clients"), "0");
    let (mark, mut id) = (world.redis.list("KEYS snowshed:1:mark*").remove(0), 100);
    let lose_a_delete = || {
        id += 1;
        redis.call(&format!("WATCH {mark}"));
        rename(&world.pg, id);
        let key = format!("product:{id}");
        eventually(|| redis.call(&format!("XRANGE {stream} - +")).contains(&key), true);
        let newest = world.redis.list(&format!("XREVRANGE {stream} + - COUNT 1")).remove(0);
        redis.call(&format!("MULTI; XDEL {stream} {newest}; SET {key} old; EXEC"))
    };
    eventually(lose_a_delete, "OK; QUEUED; QUEUED; [1, OK]");
    assert_repaired_with_no_purge(&world, &sidecar);
}

#[track_caller]
fn assert_repaired_with_no_purge(world: &World, sidecar: &Sidecar) {
    eventually(|| stale_keys(&world.redis, &world.pg), Vec::<String>::new());
    assert_eq!((world.redis.call("GET product:3"), sidecar.later_purges()), ("p3".into(), 0.0));
}

#[test]
fn a_flushed_redis_is_a_gap_after_which_no_row_is_missed() {
    let world = World::new();
    let [leader, follower] = [(); 2].map(|()| world.sidecar(PRODUCTS));
    follower.process.signal("STOP");
    // Two changes, as the follower's blocked read takes the first with it.
    for id in [5000, 5001] {
        let before = leader.metric("invalidations_total");
        world.pg.sql(&format!("insert into products values ({id}, 'born')"));
        eventually(|| leader.metric("invalidations_total"), before + 1.0);
        leader.soon(&format!("GET product:{id}"), "born");
    }
    world.redis.call("FLUSHALL");
    follower.process.signal("CONT");
    follower.soon("GET product:5001", "born");
    follower.settle();
    eventually(|| follower.metric("feed_gaps_total") >= 1.0, true);
}

#[test]
fn a_full_redis_still_gets_invalidations_and_readers_still_get_rows() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    fill(&sidecar);
    world.redis.call("CONFIG SET maxmemory 1 maxmemory-policy noeviction");
    world.pg.sql(
        "update products set name = 'new' where id = 1; insert into products values (5000, 'born')",
    );
    sidecar.soon("MGET product:1 product:5000", "[new, born]");
    assert_eq!(
        (world.redis.call("EXISTS product:1"), sidecar.status("/feed/state")),
        ("0".into(), "live".into())
    );
}

#[test]
fn a_rollout_that_changes_a_route_trusts_nothing_until_it_has_purged() {
    let world = World::new();
    world.setup(PRODUCTS);
    let mut old = world.sidecar(PRODUCTS);
    fill(&old);
    let new = world.settings(&PRODUCTS.replace("'name'", "'upper(name)'")).serve();
    eventually(|| new.status("/feed/lag_seconds").is_number(), true);
    new.soon("GET product:4", "P4");
    assert!(world.redis.call("PTTL product:4").parse::<i32>().unwrap() <= 1000);
    assert_eq!(
        (new.status("/routes/0/coverage"), new.status("/routes/0/filter")),
        ("uncovered".into(), "building".into())
    );
    old.process.stop("TERM");
    new.settle();
    assert_eq!(new.call("GET product:1"), "P1");
}

#[test]
fn postgres_going_back_in_time_on_one_timeline_purges() {
    let mut world = World::new();
    world.setup(PRODUCTS);
    let swap_data = |pg: &mut Postgres, script: &str| {
        pg.process.stop("INT");
        assert!(
            std::process::Command::new("sh")
                .args(["-c", script])
                .current_dir(pg.process.home())
                .status()
                .unwrap()
                .success()
        );
        pg.launch();
    };
    swap_data(&mut world.pg, "cp -a data snapshot");
    let mut sidecar = world.sidecar(PRODUCTS);
    world.pg.sql("update products set name = 'lost'");
    eventually(|| sidecar.metric("invalidations_total"), 1000.0);
    sidecar.soon("GET product:1", "lost");
    sidecar.process.stop("TERM");
    swap_data(&mut world.pg, "rm -r data && mv snapshot data");
    world.sidecar(PRODUCTS).soon("GET product:1", "p1");
}

#[test]
fn an_evicted_state_is_not_taken_for_the_very_first_start() {
    let world = World::new();
    fill(&world.sidecar(PRODUCTS));
    eventually(|| world.pg.sql("select count(*) from pg_replication_slots"), "0");
    rename(&world.pg, 1);
    assert_eq!(world.redis.client().call("DEL snowshed:1:{feed}:state; GET product:1"), "1; p1");
    world.sidecar(PRODUCTS).soon("GET product:1", "new");
}
