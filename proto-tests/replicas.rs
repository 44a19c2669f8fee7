//! Loads from replicas, and values that an application builds from them.

use std::time::{Duration, Instant};

use crate::rig::*;

const STRICT: &str =
    "[[route]]\nkey = 'strict:{id}'\ntable = 'products'\nvalue = 'name'\nconsistency = 'strict'\n";

fn listing(replica: &Postgres) -> String {
    format!("replicas = ['{}']\n", replica.url())
}

/// Loads other rows until the replica has taken one.
fn await_use(sidecar: &Sidecar, redis: &Redis) {
    let (loads, mut id) = (|| sidecar.status("/replicas/0/loads").as_u64().unwrap(), 0);
    let before = loads();
    let load = || {
        id = 100 + (id + 1) % 800;
        redis.call(&format!("DEL product:{id}"));
        assert_eq!(sidecar.call(&format!("GET product:{id}")), format!("p{id}"));
        loads() > before
    };
    eventually(load, true);
}

fn assert_fresh_after_a_commit(world: &World, sidecar: &Sidecar, name: &str) {
    world.redis.call("SET product:1 old");
    world.pg.sql(&format!("update products set name = '{name}' where id = 1"));
    assert_eq!(sidecar.call("GET strict:1"), name);
    eventually(|| world.redis.call("EXISTS product:1"), "0");
    assert_eq!(sidecar.call("GET product:1"), name);
}

#[test]
fn loads_and_scans_leave_the_primary_and_everything_shows_it() {
    let world = World::new();
    let replica = world.pg.standby();
    let settings =
        world.settings(&format!("{}{PRODUCTS}filter = true\n{STRICT}", listing(&replica)));
    let sidecar = settings.start();
    let scans = r"query ~* 'count.*products'";
    assert_eq!((world.pg.statements(scans), replica.statements(scans) > 0), (0, true));
    await_use(&sidecar, &world.redis);
    assert!(replica.loads() > 0);
    for round in 0..50 {
        assert_fresh_after_a_commit(&world, &sidecar, &format!("v{round}"));
    }
    // An asynchronous commit has returned before it is even flushed.
    world.pg.sql("set synchronous_commit = off; update products set name = 'lazy' where id = 2");
    assert_eq!(sidecar.call("GET strict:2"), "lazy");
    let address = format!("127.0.0.1:{}", replica.port);
    assert_has(settings.succeed(&["check"]), &format!("the replica {address} is"));
    assert!(sidecar.status("/replicas/0/share_of_loads").as_f64() > Some(0.0));
    eventually(|| sidecar.metric("replica_lag_seconds"), 0.0);
}

#[test]
fn a_replica_in_any_trouble_gives_nothing_old_and_costs_no_error() {
    let world = World::new();
    let (mut replica, relay) = (world.pg.standby(), Relay::to(0));
    relay.redirect(replica.port);
    let listed = format!("replicas = ['postgres://app@127.0.0.1:{}/shop']\n", relay.port);
    let sidecar = world.sidecar(&format!("{listed}{PRODUCTS}{STRICT}"));

    await_use(&sidecar, &world.redis);
    replica.pause_replay();
    assert_fresh_after_a_commit(&world, &sidecar, "paused");
    eventually(|| sidecar.metric("replica_lag_seconds") > 0.5, true);
    replica.resume_replay();

    await_use(&sidecar, &world.redis);
    relay.silence();
    assert_fresh_after_a_commit(&world, &sidecar, "silent");
    relay.cut();

    await_use(&sidecar, &world.redis);
    replica.process.stop("QUIT");
    assert_fresh_after_a_commit(&world, &sidecar, "dead");
    replica.launch();

    // It then writes more log than the primary, so its position alone would pass.
    await_use(&sidecar, &world.redis);
    replica.as_superuser("select pg_promote()");
    replica.sql("update products set name = 'forked'; create table noise as select generate_series(1, 50000)");
    assert_fresh_after_a_commit(&world, &sidecar, "promoted");
    eventually(|| sidecar.problems("replica").contains("promoted"), true);
}

#[test]
fn a_load_that_a_replica_cancels_goes_to_the_primary() {
    let world = World::new();
    let replica = world.pg.standby();
    let sidecar = world.sidecar(&format!("{SLOW}{}{GATED}", listing(&replica)));
    await_use(&sidecar, &world.redis);
    let _gate = replica.close_gate();
    let (mut client, mut id) = (sidecar.client(), 0);
    // The primary may still take one now and then.
    while replica.waiting_for("advisory") == "0" {
        id += 1;
        client.send(&format!("GET product:{id}"));
        let is_cached = || world.redis.call(&format!("EXISTS product:{id}")) == "1";
        eventually(|| replica.waiting_for("advisory") != "0" || is_cached(), true);
    }
    replica.as_superuser(
        "select pg_cancel_backend(pid) from pg_stat_activity where wait_event ilike 'advisory'",
    );
    (1..=id).for_each(|id| assert_eq!(client.read(), format!("p{id}")));
}

#[test]
fn a_standby_of_another_cluster_is_never_read() {
    let (world, other) = (World::new(), Postgres::start(&[]));
    other.sql("update products set name = 'foreign'; create table noise as select generate_series(1, 50000)");
    let replica = other.standby();
    let settings = world.settings(&format!("{}{PRODUCTS}", listing(&replica)));
    assert_has(settings.fail(&["check"]), "another cluster");
    let sidecar = settings.start();
    (1..20).for_each(|id| assert_eq!(sidecar.call(&format!("GET product:{id}")), format!("p{id}")));
    eventually(|| sidecar.problems("replica").contains("another cluster"), true);
}

#[test]
fn a_value_built_from_a_lagging_replica_goes_when_that_catches_up_or_is_lost() {
    let cases = ["usual", "outbox", "new leader", "other settings", "promoted"];
    for (case, feed) in cases.map(|it| (it, if it == "outbox" { it } else { "logical" })) {
        let world = World::new();
        let replica = world.pg.standby();
        if case == "other settings" {
            replica.set("bytea_output", "escape");
        }
        let rest = format!("changes = '{feed}'\n{}{BUILT}build_timeout = '2s'", listing(&replica));
        world.setup(&rest);
        let settings = world.settings(&rest);
        let mut sidecar = settings.start();
        replica.pause_replay();
        world.pg.change_product(&world.redis, 1);
        let changed_at = Instant::now();
        // In the end the change is too old for any cap.
        let build = || {
            if sidecar.call("GET product:1") == NIL {
                let old = replica.sql("select name from products where id = 1");
                sidecar.call(&format!("SET product:1 {old} EX 900"));
            }
            let ttl: i64 = world.redis.call("TTL product:1").parse().unwrap();
            ttl > 100 && changed_at.elapsed() > Duration::from_secs(4)
        };
        eventually(build, true);
        assert_eq!(sidecar.call("GET product:1"), "p1");
        if case == "new leader" {
            sidecar.process.stop("TERM");
            sidecar = settings.start();
        }
        match case {
            "promoted" => drop(replica.as_superuser("select pg_promote()")),
            _ => replica.resume_replay(),
        }
        eventually(|| world.redis.call("EXISTS product:1"), "0");
        sidecar.settle();
    }
}

#[test]
fn a_quiet_fleet_holds_one_connection_to_a_replica() {
    let world = World::new();
    let replica = world.pg.standby();
    let settings = world.settings(&format!("{}{PRODUCTS}", listing(&replica)));
    let fleet = [(); 3].map(|()| settings.start());
    fleet.iter().for_each(|it| await_use(it, &world.redis));
    eventually(
        || replica.as_superuser("select count(*) from pg_stat_activity where usename = 'app'"),
        "1",
    );
}

#[test]
fn a_standby_of_a_promoted_standby_is_never_read() {
    let world = World::new();
    let middle = world.pg.standby();
    let replica = middle.standby();
    // With no feed there is no leader, who might notice first.
    let sidecar = world.sidecar(&format!("{NO_FEED}{}{PRODUCTS}", listing(&replica)));
    await_use(&sidecar, &world.redis);
    middle.as_superuser("select pg_promote()");
    middle.sql("update products set name = 'forked'; create table noise as select generate_series(1, 20000)");
    eventually(|| replica.sql("select name from products where id = 1"), "forked");
    assert_eq!(sidecar.call("GET product:1"), "p1");
}

#[test]
fn a_scan_gives_way_to_a_migration_on_either_server() {
    for has_replica in [false, true] {
        let world = World::new();
        let replica = world.pg.standby();
        replica.set("max_standby_streaming_delay", "-1");
        let (scanned, listed) =
            if has_replica { (&replica, listing(&replica)) } else { (&world.pg, String::new()) };
        let _gate = scanned.close_gate();
        let route = "[[route]]\nkey = 'p:{id}'\nquery = 'select name from products where id = $1'\nkeys = 'select id from products where gated(name) = name'";
        let _sidecar = world.settings(&format!("{SLOW}{listed}{route}")).serve();
        scanned.await_gated_loads(1);
        world.pg.sql("set lock_timeout = '30s'; alter table products add column note text");
        let columns = "select count(*) from pg_attribute where attname = 'note'";
        eventually(|| replica.sql(columns), "1");
    }
}
