//! Purges share a scan, and a route that writes purge needs none while its index can be trusted.

use crate::rig::*;

const PRICES: &str = "[[route]]\nkey = 'price:{id}'
    query = 'select gated(name || n) from products, rate where products.id = $1'
    keys = 'select id from products'
    depends_on = [{ table = 'products', columns = ['id'] }, { table = 'rate' }]\n";

fn shop() -> World {
    let world = World::new();
    world.pg.sql("create table rate (id int primary key, n int); insert into rate values (1, 0)");
    world.redis.call("DEBUG POPULATE 20000 other");
    world
}

fn scans(redis: &Redis) -> u64 {
    let stats = redis.info("cmdstat_scan");
    stats.split([',', '=']).nth(1).map_or(0, |calls| calls.parse().unwrap())
}

/// Waits for the purge, and gives its number of `SCAN` calls.
fn change_rate(world: &World, sidecar: &Sidecar, rate: u32) -> u64 {
    sidecar.cache("price:1", &format!("p1{}", rate - 1));
    let before = scans(&world.redis);
    world.pg.sql(&format!("update rate set n = {rate}"));
    sidecar.cache("price:1", &format!("p1{rate}"));
    scans(&world.redis) - before
}

#[test]
fn routes_that_are_purged_together_share_a_scan() {
    let cost = |count: usize| {
        let world = shop();
        let routes = (0..count).map(|n| PRODUCTS.replace("product:", &format!("r{n}:")));
        let sidecar = world.sidecar(&routes.collect::<String>());
        (0..count).for_each(|n| sidecar.cache(&format!("r{n}:1"), "p1"));
        let (before, purges) = (scans(&world.redis), sidecar.metric("purges_total"));
        world.pg.sql("truncate products");
        eventually(|| sidecar.metric("purges_total") >= purges + count as f64, true);
        assert_eq!(world.redis.call("KEYS r*"), "[]");
        assert_eq!(world.redis.call("EXISTS other:0 other:19999"), "2");
        scans(&world.redis) - before
    };
    let (one, twenty) = (cost(1), cost(20));
    assert!(twenty <= 3 * one, "{twenty} calls against {one}");
}

#[test]
fn an_index_has_every_writers_keys_and_spares_the_scan_and_the_filter() {
    let world = shop();
    let sidecar = world.sidecar(PRICES);
    change_rate(&world, &sidecar, 1);
    let filter_scans = || world.pg.statements("query ~ 'select id from products'");
    sidecar.settle();
    let before = filter_scans();
    // As an older release would fill it.
    world.redis.call("SET price:2 old");
    assert_eq!(change_rate(&world, &sidecar, 2), 0);
    assert_eq!(world.redis.call("EXISTS price:2"), "0");
    assert_eq!(change_rate(&world, &sidecar, 3), 0);
    sidecar.settle();
    assert!(before > 0 && filter_scans() == before);
}

#[test]
fn an_index_is_not_trusted_once_a_write_may_have_gone_unreported() {
    let world = shop();
    let sidecar = world.sidecar(PRICES);
    change_rate(&world, &sidecar, 1);
    let clients = world.redis.call("CLIENT LIST");
    let tracker = clients.lines().find(|it| it.contains("flags=tB")).expect(&clients);
    let id = tracker.split([' ', '=']).nth(1).unwrap();
    world.redis.client().call(&format!("CLIENT KILL ID {id}; SET price:2 unreported"));
    change_rate(&world, &sidecar, 2);
    eventually(|| world.redis.call("EXISTS price:2"), "0");
    assert_eq!(change_rate(&world, &sidecar, 3), 0);
}

#[test]
fn a_new_leader_scans_once() {
    let world = shop();
    world.setup(PRICES);
    let mut first = world.sidecar(PRICES);
    let second = world.sidecar(PRICES);
    second.cache("price:2", "p20");
    first.process.stop("TERM");
    eventually(|| second.leads(), true);
    assert!(change_rate(&world, &second, 1) > 0);
    assert_eq!(second.call("GET price:2"), "p21");
    assert_eq!(change_rate(&world, &second, 2), 0);
}

#[test]
fn a_user_who_may_not_track_gets_scans_and_a_problem() {
    let world = shop();
    world.redis.call("ACL SETUSER default -client|tracking");
    let sidecar = world.sidecar(PRICES);
    assert!(change_rate(&world, &sidecar, 1) > 0);
    assert_has(sidecar.problems("redis"), "allow CLIENT TRACKING");
}

#[test]
fn a_load_in_flight_does_not_outlive_a_purge_by_the_index() {
    let world = shop();
    let sidecar = world.sidecar(&format!("{SLOW}{PRICES}"));
    change_rate(&world, &sidecar, 1);
    let (gate, purges) = (world.pg.close_gate(), sidecar.metric("purges_total"));
    let mut reader = sidecar.client().sent("GET price:2");
    world.pg.await_gated_loads(1);
    world.pg.sql("update rate set n = 2");
    eventually(|| sidecar.metric("purges_total") > purges, true);
    assert_eq!(world.redis.call("KEYS *lease*"), "[]");
    drop(gate);
    reader.read();
    assert_ne!(world.redis.call("GET price:2"), "p21");
}
