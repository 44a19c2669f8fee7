//! What one client does harms neither another client nor Postgres.

use crate::rig::*;

#[test]
fn a_miss_on_a_watched_key_is_answered_and_aborts_nothing() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    let mut client = sidecar.client();
    assert_eq!(
        client.call("WATCH product:1 product:2; GET product:1; MGET product:2 product:3; MULTI; SET copy p1; EXEC"),
        "OK; p1; [p2, p3]; OK; QUEUED; [OK]"
    );
    assert_eq!(world.redis.client().call("EXISTS product:1; EXISTS product:3"), "0; 1");
    sidecar.cache("product:1", "p1");
}

#[test]
fn a_stalled_redis_delays_writes_and_logins_and_not_routed_reads() {
    let world = World::new();
    let sidecar = world.settings(&format!("{SLOW}{PRODUCTS}")).with_default_timeouts().start();
    sidecar.cache("product:1", "p1");
    let [mut reader, mut counter, mut deleter, mut late] = [(); 4].map(|()| sidecar.client());
    [&mut reader, &mut counter, &mut deleter, &mut late]
        .iter_mut()
        .for_each(|it| assert_eq!(it.call("PING"), "PONG"));
    world.redis.process.signal("STOP");
    counter.send("INCR n");
    deleter.send("SET product:3 mine; GET product:3");
    assert_eq!(reader.call("GET product:2"), "p2");
    assert_eq!(sidecar.status("/redis/up"), false);
    late.send("SELECT 5; INCR n");
    assert_eq!(reader.call("GET product:4"), "p4");
    world.redis.process.signal("CONT");
    assert_eq!(
        [counter.read(), deleter.read(), deleter.read(), late.read(), late.read()],
        ["1", "OK", "mine", "OK", "1"]
    );
    assert_eq!(reader.call("ECHO next"), "next");
}

#[test]
fn a_write_whose_lease_cannot_be_removed_is_refused() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{GATED}"));
    let (gate, mut reader) = (world.pg.close_gate(), sidecar.client());
    reader.send("GET product:1");
    world.pg.await_gated_loads(1);
    // A script may name a key and write nothing, so Redis would take this one.
    world.redis.call("CONFIG SET min-replicas-to-write 1");
    assert_has(sidecar.call("EVAL return 1 product:1"), "-NOREPLICAS");
    drop(gate);
    assert_eq!(reader.read(), "p1");
}

#[test]
fn a_row_that_keeps_changing_takes_one_connection() {
    let world = World::new();
    let sidecar = world.sidecar(&format!(
        "{SLOW}{GATED}[[route]]\nkey = 'plain:{{id}}'\nquery = 'select $1::int'"
    ));
    let gate = world.pg.close_gate();
    let readers = (1..=6).map(|version| {
        let reader = sidecar.client().sent("GET product:1");
        world.pg.await_gated_loads(1);
        world.pg.sql(&format!("update products set name = 'v{version}' where id = 1"));
        eventually(|| sidecar.metric("invalidations_total"), f64::from(version));
        assert_eq!(sidecar.call(&format!("GET plain:{version}")), version.to_string());
        reader
    });
    let readers: Vec<_> = readers.collect();
    assert_eq!(world.pg.waiting_for("advisory"), "1");
    drop(gate);
    readers.into_iter().skip(1).for_each(|mut reader| assert_eq!(reader.read(), "v6"));
}

#[test]
fn a_clients_value_is_not_refreshed_away_before_it_expires() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    let mut client = sidecar.client();
    client.call("SET product:1 mine PX 4000");
    eventually(
        || {
            let reply = client.call("GET product:1; PTTL product:1");
            let (value, left) = reply.split_once("; ").unwrap();
            assert!(value == "mine" && left.len() <= 4, "{reply}");
            left.parse::<u32>().unwrap() < 1500
        },
        true,
    );
    assert_eq!(sidecar.metric("refreshes_total"), 1.0);
    sidecar.soon("GET product:1", "p1");
}

#[test]
fn deleting_made_up_keys_leaves_the_filter_alone() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    for thousand in 1..=70 {
        let keys: Vec<_> =
            (0..1000).map(|n| format!("product:{}", thousand * 10_000 + n)).collect();
        assert_eq!(sidecar.call(&format!("DEL {}", keys.join(" "))), "0");
    }
    let keys: Vec<_> = (5000..5200).map(|id| format!("product:{id}")).collect();
    sidecar.call(&format!("MGET {}", keys.join(" ")));
    assert!(sidecar.served("filter") > 190);
    assert_eq!(sidecar.process.log().matches("built the filter").count(), 1);
}

#[test]
fn a_swapped_database_reaches_every_sidecars_memory() {
    let world = World::new();
    let rest = format!("{NO_FEED}{PRODUCTS}db = 1\nlocal = true");
    let (swapper, other) = (world.sidecar(&rest), world.sidecar(&rest));
    let mut client = other.client();
    client.call("SELECT 1");
    eventually(|| client.call("GET product:1") == "p1" && other.served("local") > 0, true);
    swapper.client().call("SELECT 2; SET product:1 swapped; SWAPDB 1 2");
    eventually(|| client.call("GET product:1"), "swapped");
}

#[test]
fn a_database_that_is_swapped_back_in_is_purged() {
    let world = World::new();
    let rest = format!("{PRODUCTS}db = 1");
    let (_leader, follower) = (world.sidecar(&rest), world.sidecar(&rest));
    let mut client = follower.client();
    client.call("SELECT 2; SET product:1 old; SELECT 1; SWAPDB 1 2");
    eventually(|| client.call("GET product:1"), "p1");
}
