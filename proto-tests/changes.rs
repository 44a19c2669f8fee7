//! Redis follows Postgres, though the application never deletes a key.

use crate::rig::*;

fn every_kind_of_change(world: &World, rest: &str) {
    let rest = format!("{rest}{PRODUCTS}where = \"name <> 'hidden'\"");
    world.pg.sql("update products set name = 'hidden' where id = 5");
    world.setup(&rest);
    let fleet = [(); 2].map(|()| world.sidecar(&rest));
    let all_see = |values: &str| {
        fleet.iter().for_each(|it| {
            it.soon(
                "MGET product:1 product:2 product:3 product:4 product:5 product:5001 product:5003",
                values,
            )
        })
    };
    all_see("[p1, p2, p3, p4, (nil), (nil), (nil)]");
    world.pg.sql(
        "update products set name = 'new' where id = 1; delete from products where id = 2; update products set id = 5003 where id = 3;
         update products set name = 'hidden' where id = 4; update products set name = 'shown' where id = 5; insert into products values (5001, 'born')",
    );
    all_see("[new, (nil), (nil), (nil), shown, born, p3]");
    world.redis.call("MSET unrelated kept product:1:views kept");
    world.pg.sql("truncate products");
    all_see("[(nil), (nil), (nil), (nil), (nil), (nil), (nil)]");
    assert_eq!(world.redis.call("MGET unrelated product:1:views"), "[kept, kept]");
    assert_eq!(fleet.iter().filter(|sidecar| sidecar.leads()).count(), 1);
}

#[test]
fn every_kind_of_change_reaches_every_sidecar_through_the_log() {
    every_kind_of_change(&World::new(), SLOW);
}

#[test]
fn every_kind_of_change_reaches_every_sidecar_through_the_outbox() {
    let world = World { redis: Redis::start(&[]), pg: Postgres::start(&["wal_level=replica"]) };
    assert_has(
        world.settings(&format!("changes = 'outbox'\n{PRODUCTS}")).refusal(),
        "run `snowshed setup`",
    );
    every_kind_of_change(&world, "changes = 'outbox'\ntimeout = '60s'\n");
}

#[test]
fn the_outbox_keeps_a_change_until_redis_has_confirmed_it() {
    let (mut world, rest) = (World::new(), format!("changes = 'outbox'\n{PRODUCTS}"));
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    sidecar.cache("product:1", "p1");
    world.redis.call("SAVE");
    world.redis.kill();
    world.pg.as_superuser("create role clerk; grant all on products to clerk; set role clerk; update products set name = 'new' where id = 1");
    eventually(|| sidecar.leads(), false);
    assert_eq!(world.pg.sql("select count(*) from snowshed_outbox"), "1");
    world.redis.launch();
    eventually(
        || {
            (
                world.pg.sql("select count(*) from snowshed_outbox"),
                stale_keys(&world.redis, &world.pg),
            )
        },
        ("0".into(), vec![]),
    );
}

#[test]
fn query_routes_and_other_columns_are_followed() {
    let world = World::new();
    world.pg.sql(
        "create table items (id int primary key, owner text, note text); alter table items replica identity full;
         alter table items alter owner set storage external; insert into items values (1, 'ann', 'a'), (2, repeat('b', 3000), 'b')",
    );
    let sidecar = world.sidecar(
        "[[route]]\nkey = 'cart:{owner}'\nquery = 'select string_agg(note, null order by id) from items where owner = $1'
         keys = 'select distinct owner from items'\ndepends_on = [{ table = 'items', columns = ['owner'] }]\nparams.owner = { max_length = 3000 }
         [[route]]\nkey = 'total'\nquery = 'select count(*) from items'\ndepends_on = [{ table = 'items' }]
         [[route]]\nkey = 'above:{n}'\nquery = 'select count(*) from items where id > $1'\ndepends_on = [{ table = 'items' }]",
    );
    let read = format!("MGET cart:ann cart:cy cart:{} total above:1", "b".repeat(3000));
    sidecar.soon(&read, "[a, (nil), b, 2, 1]");
    world.pg.sql("update items set owner = 'cy' where id = 1; update items set note = 'toasted' where id = 2; insert into items values (3, 'cy', 'c')");
    sidecar.soon(&read, "[(nil), ac, toasted, 3, 2]");
    assert_eq!(sidecar.status("/routes/0/filter"), "ready");
}

#[test]
fn a_change_defeats_a_slow_load_on_a_follower() {
    let world = World::new();
    let [leader, follower] = [(); 2].map(|()| world.sidecar(&format!("{SLOW}{GATED}")));
    let (gate, mut early) = (world.pg.close_gate(), follower.client().sent("GET product:1"));
    world.pg.await_gated_loads(1);
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| leader.metric("invalidations_total"), 1.0);
    drop(gate);
    assert_eq!(
        (early.read(), world.redis.call("GET product:1"), follower.call("GET product:1")),
        ("p1".into(), NIL.into(), "new".into())
    );
}

#[test]
fn a_reader_that_joins_a_defeated_load_does_not_take_its_value() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{GATED}"));
    let (gate, mut early) = (world.pg.close_gate(), sidecar.client().sent("GET product:1"));
    world.pg.await_gated_loads(1);
    world.pg.sql("update products set name = 'new' where id = 1");
    // As another sidecar would, whose announcement has yet to arrive.
    let lease = world.redis.list("KEYS snowshed:*product:1*").remove(0);
    assert_eq!(world.redis.call(&format!("DEL {lease}")), "1");
    let mut late = sidecar.client().sent("GET product:1; SET joined 1");
    eventually(|| sidecar.call("GET joined"), "1");
    drop(gate);
    assert_eq!((early.read(), late.read()), ("p1".into(), "new".into()));
}

#[test]
fn a_commit_that_is_streamed_before_it_is_visible_is_waited_for() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("max_lag = '1s'\n{SLOW}{PRODUCTS}"));
    assert_eq!(sidecar.call("GET product:1"), "p1");
    world.pg.set("synchronous_standby_names", "nobody");
    std::thread::scope(|scope| {
        scope.spawn(|| world.pg.sql("update products set name = 'new' where id = 1"));
        eventually(|| world.pg.waiting_for("SyncRep"), "1");
        // The feed falls behind only if it has the commit and is holding it back.
        let held_back = || sidecar.status("/feed/state") == "stale";
        eventually(|| held_back() || sidecar.metric("invalidations_total") > 0.0, true);
        let seen = (held_back(), sidecar.status("/routes/0/filter"), sidecar.call("GET product:1"));
        world.pg.set("synchronous_standby_names", "");
        assert_eq!(seen, (true, "suspect".into(), "p1".into()));
    });
    sidecar.soon("GET product:1", "new");
}

#[test]
fn strict_reads_see_every_commit_and_hits_read_no_table() {
    let world = World::new();
    let fleet = [(); 2].map(|()| {
        world.sidecar(&format!(
            "{SLOW}{PRODUCTS}consistency = 'strict'\nlocal = true\nfilter_first = true"
        ))
    });
    let (mut db, mut clients) = (world.pg.connect(), fleet.each_ref().map(Server::client));
    // Its log records leave the flush point inside one of them.
    let _bulk = world.pg.session("create table bulk (n int); commit; begin; insert into bulk select generate_series(1, 100000)");
    for n in 0..100 {
        let (client, born) = (&mut clients[n % 2], 5000 + n);
        db.batch_execute(&format!("update products set name = 'v{n}' where id = 1")).unwrap();
        assert_eq!(
            client.call(&format!("GET product:1; MGET product:1 product:{born}")),
            format!("v{n}; [v{n}, (nil)]")
        );
        db.batch_execute(&format!("insert into products values ({born}, 'born')")).unwrap();
        assert_eq!(client.call(&format!("GET product:{born}")), "born");
    }
    let loads_for_hits = || {
        let before = world.pg.loads();
        (0..50).for_each(|_| assert_eq!(clients[0].call("GET product:1"), "v99"));
        world.pg.loads() - before
    };
    eventually(loads_for_hits, 0);
}

#[test]
fn with_the_leader_frozen_a_strict_read_goes_to_postgres() {
    let world = World::new();
    let [leader, follower] =
        [(); 2].map(|()| world.sidecar(&format!("{SLOW}{PRODUCTS}consistency = 'strict'")));
    eventually(
        || (follower.call("GET product:1"), world.redis.call("GET product:1")),
        ("p1".into(), "p1".into()),
    );
    leader.process.signal("STOP");
    world.pg.sql(
        "update products set name = 'new' where id = 1; insert into products values (5000, 'born')",
    );
    assert_eq!(
        follower.client().call("GET product:1; MGET product:1 product:5000"),
        "new; [new, born]"
    );
}

#[test]
fn the_filter_grows_by_rebuilding() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    let before = sidecar.metric("filter_bytes");
    world.pg.sql("insert into products select i, 'born' from generate_series(1001, 20000) i");
    eventually(|| sidecar.metric("filter_bytes") > before * 10.0, true);
    sidecar.soon("MGET product:1001 product:20000 product:20001", "[born, born, (nil)]");
}

#[test]
fn with_no_feed_a_delete_reaches_every_sidecar() {
    let world = World { redis: Redis::start(&[]), pg: Postgres::start(&["wal_level=replica"]) };
    let [writer, reader] = [(); 2].map(|()| {
        world.sidecar(&format!("{SLOW}{PRODUCTS}negative_ttl = '1h'\nconsistency = 'ttl'"))
    });
    assert_has(world.settings(PRODUCTS).refusal(), "ALTER SYSTEM SET wal_level = logical");
    assert_eq!(
        (reader.call("GET product:5000"), reader.status("/feed/state")),
        (NIL.into(), "off".into())
    );
    world.pg.sql("insert into products values (5000, 'born')");
    writer.call("DEL product:5000");
    reader.soon("GET product:5000", "born");
    assert_has(world.settings(&format!("{PRODUCTS}consistency = 'strict'")).refusal(), "wal_level");
}

#[test]
fn a_second_delete_outlives_the_sidecar_that_owed_it() {
    let (world, rest) = (World::new(), format!("{NO_FEED}{PRODUCTS}delete_again_after = '1h'"));
    let mut writer = world.sidecar(&rest);
    writer.call("DEL product:1");
    writer.process.stop("KILL");
    world.redis.call("SET product:1 refilled-too-early");
    let schedule = world.redis.call("KEYS *again*").trim_matches(['[', ']']).to_owned();
    // It is now due.
    assert_eq!(world.redis.call(&format!("ZUNIONSTORE {schedule} 1 {schedule} WEIGHTS 0")), "1");
    world.sidecar(&rest).soon("MGET product:1", "[p1]");
}
