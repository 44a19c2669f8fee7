//! Whatever fails, Postgres stays inside its budget and readers get the best answer there is.

use std::time::Instant;

use crate::rig::*;

const QUERY: &str =
    "[[route]]\nkey = 'product:{id}'\nquery = 'select name from products where id = $1'\n";

#[test]
fn reads_go_on_while_redis_is_dead_or_frozen_and_service_returns_with_it() {
    for signal in ["KILL", "STOP"] {
        let mut world = World::new();
        let sidecar = world.settings(&format!("{SLOW}{PRODUCTS}")).redis("timeout = '1s'").start();
        let mut old = sidecar.client();
        eventually(|| old.call("GET product:1; EXISTS product:1"), "p1; 1");
        world.redis.process.signal(signal);
        assert_eq!(old.call("GET product:2; MGET product:3 product:5000"), "p2; [p3, (nil)]");
        eventually(|| sidecar.status("/redis/up"), false);
        let (before, began) = (world.pg.loads(), Instant::now());
        (0..300).for_each(|_| assert_eq!(sidecar.call("GET product:4"), "p4"));
        assert!(world.pg.loads() - before <= began.elapsed().as_secs() + 1);
        assert_has(old.call("SET k v"), "-LOADING snowshed: Redis at");
        assert_eq!(sidecar.http("/readyz"), "ok\n");
        if signal == "KILL" {
            world.redis.process.wait();
            world.redis.launch();
        } else {
            world.redis.process.signal("CONT");
        }
        eventually(|| old.call("GET product:5; EXISTS product:5"), "p5; 1");
    }
}

#[test]
fn reads_go_on_while_redis_is_read_only_or_has_no_data_to_offer() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    assert_eq!(sidecar.call("GET product:1"), "p1");
    world.redis.call(&format!("REPLICAOF 127.0.0.1 {}", free_port()));
    assert_eq!(sidecar.call("GET product:2"), "p2");
    world.redis.call("CONFIG SET replica-serve-stale-data no");
    assert_has(sidecar.client().call("GET product:3; GET other"), "p3; -MASTERDOWN");
}

#[test]
fn a_flood_stays_inside_the_budget_and_does_not_starve_another_route() {
    let world = World::new();
    let other = "[[route]]\nkey = 'other:{id}'\nquery = 'select $1::int'";
    let sidecar = world.sidecar(&format!(
        "changes = 'off'\nmax_queries_per_second = 20\ntimeout = '3s'\n{QUERY}{other}"
    ));
    let began = Instant::now();
    let mut flood: Vec<_> =
        (1..=300).map(|id| sidecar.client().sent(&format!("GET product:{id}"))).collect();
    eventually(|| sidecar.metric("queued_loads") > 100.0, true);
    assert_eq!(sidecar.call("GET other:7"), "7");
    for (client, id) in flood.iter_mut().zip(1..) {
        let reply = client.read();
        assert!(reply == format!("p{id}") || reply.starts_with("-TRYAGAIN snowshed: "), "{reply}");
    }
    assert!(
        world.pg.loads() as f64 <= 20.0 * began.elapsed().as_secs_f64() + 3.0
            && sidecar.served("shed") > 0
    );
}

#[test]
fn a_stuck_route_leaves_a_connection_for_the_others() {
    let world = World::new();
    let sidecar = world.sidecar(&format!(
        "max_connections = 3\n{NO_FEED}{}[[route]]\nkey = 'other'\nquery = 'select 7'",
        QUERY.replace("name", "gated(name)")
    ));
    let _gate = world.pg.close_gate();
    let _stuck = sidecar.client().sent("MGET product:1 product:2 product:3 product:4 product:5");
    world.pg.await_gated_loads(2);
    assert_eq!((sidecar.call("GET other"), sidecar.metric("queued_loads")), ("7".into(), 3.0));
}

#[test]
fn timed_out_queries_are_stopped_and_the_breaker_opens_and_closes() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("changes = 'off'\ntimeout = '300ms'\n{GATED}"));
    let gate = world.pg.close_gate();
    eventually(
        || {
            sidecar
                .call("GET product:1")
                .starts_with("-TRYAGAIN snowshed: the circuit breaker is open")
        },
        true,
    );
    assert_eq!(sidecar.status("/routes/0/breaker"), "open");
    world.pg.await_gated_loads(0);
    drop(gate);
    sidecar.soon("GET product:1", "p1");
    eventually(|| sidecar.status("/routes/0/breaker"), "closed");
}

#[test]
fn a_connection_that_went_silent_is_replaced() {
    let world = World::new();
    let relay = Relay::to(world.pg.port);
    let url = format!("postgres://app@127.0.0.1:{}/shop", relay.port);
    let sidecar = Settings::new(&world.redis.url())
        .postgres(&url, &format!("changes = 'off'\nmax_connections = 1\n{PRODUCTS}"))
        .start();
    sidecar.soon("GET product:1", "p1");
    relay.silence();
    assert_has(sidecar.call("GET product:2"), "-TRYAGAIN");
    sidecar.soon("GET product:2", "p2");
}

#[test]
fn a_failed_load_gives_the_last_known_value_then_the_fallback() {
    let mut world = World::new();
    let sidecar = world.sidecar(&format!(
        "{NO_FEED}{PRODUCTS}ttl = '300ms'\nstale_for = '1h'\nfallback = 'sorry'"
    ));
    assert_eq!(
        sidecar.client().call("MGET product:1 product:2; DEL product:2").split("; ").next(),
        Some("[p1, p2]")
    );
    world.pg.process.stop("QUIT");
    eventually(|| world.redis.call("EXISTS product:1"), "0");
    // Losing the stream is no word that a value has changed.
    eventually(|| world.redis.call("XLEN snowshed:1:{feed}:stream"), "1");
    world.redis.call("FLUSHALL");
    eventually(|| sidecar.metric("feed_gaps_total"), 1.0);
    assert_eq!(sidecar.call("MGET product:1 product:2 product:3"), "[p1, sorry, sorry]");
    assert_eq!(
        (world.redis.call("KEYS product:*"), sidecar.served("stale"), sidecar.served("fallback")),
        ("[]".into(), 1, 2)
    );
}

#[test]
fn a_hot_key_is_refreshed_once_for_the_fleet_and_a_cold_one_expires() {
    let world = World::new();
    let fleet = [(); 2].map(|()| world.sidecar(&format!("{NO_FEED}{PRODUCTS}ttl = '1h'")));
    assert_eq!(fleet[0].call("MGET product:1 product:2"), "[p1, p2]");
    world.pg.sql("update products set name = 'new' where id <= 2");
    world.redis.client().call("EXPIRE product:1 50; EXPIRE product:2 50");
    let before = world.pg.loads();
    eventually(|| fleet.each_ref().map(|sidecar| sidecar.call("GET product:1")), ["new"; 2]);
    assert_eq!((world.pg.loads() - before, fleet[0].call("GET product:2")), (1, "p2".into()));
    assert!(world.redis.call("TTL product:1").parse::<u32>().unwrap() > 3000);
}

#[test]
fn a_refresh_does_not_undo_a_write() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("changes = 'off'\ntimeout = '15s'\n{GATED}ttl = '1h'"));
    world.redis.call("SET product:1 old EX 15");
    let gate = world.pg.close_gate();
    eventually(
        || (sidecar.call("GET product:1"), world.pg.waiting_for("advisory")),
        ("old".into(), "1".into()),
    );
    // Nor does it wait for all of the new TTL.
    world.redis.call("SET product:1 direct EX 3600");
    drop(gate);
    eventually(|| sidecar.metric("fills_refused_total"), 1.0);
    assert_eq!(world.redis.call("GET product:1"), "direct");
}
