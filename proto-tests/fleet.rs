//! What sidecars share: a list of members, one budget, filters and the lead.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Instant;

use serde_json::Value;

use crate::rig::*;

const NAMES: &str = "[[route]]\nkey = 'name:{id}'\ntable = 'products'\nvalue = 'name'\n";
const ONE_BY_ONE: &str =
    "[[route]]\nkey = 'product:{id}'\nquery = 'select $1::bigint from products limit 1'\n";

fn members(sidecar: &Sidecar) -> Vec<Value> {
    sidecar.status("/fleet").as_array().unwrap().clone()
}

fn fleet_of(world: &World, size: usize, config: &str) -> Vec<Sidecar> {
    let fleet: Vec<_> = (0..size).map(|_| world.sidecar(config)).collect();
    eventually(|| fleet.iter().all(|it| it.metric("fleet_members") == size as f64), true);
    fleet
}

fn scans(fleet: &[Sidecar]) -> f64 {
    fleet.iter().map(|it| it.metric("filter_scans_total")).sum()
}

/// Floods the sidecars with cold keys for as long as `watch` runs.
fn flood(fleet: &[Sidecar], watch: impl FnOnce()) {
    let (is_over, next) = (AtomicBool::new(false), AtomicU32::new(fastrand::u32(..1 << 30)));
    std::thread::scope(|scope| {
        for mut client in fleet.iter().cycle().take(12).map(|it| it.client()) {
            let (is_over, next, began) = (&is_over, &next, Instant::now());
            scope.spawn(move || {
                while !is_over.load(SeqCst) && began.elapsed() < PATIENCE {
                    client.call(&format!("GET product:{}", next.fetch_add(1, SeqCst)));
                }
            });
        }
        watch();
        is_over.store(true, SeqCst);
    });
}

#[test]
fn members_see_each_other_their_differences_and_their_ends() {
    let world = World::new();
    let first = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    let mut other =
        world.sidecar(&format!("{NO_FEED}{}{NAMES}", PRODUCTS.replace("'name'", "'id'")));
    let mut third = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    let odd: Vec<_> =
        members(&first).into_iter().filter(|it| it["extra_routes"][0] == "name:{id}").collect();
    assert_eq!((odd.len(), &odd[0]["changed_routes"][0]), (1, &"product:{id}".into()));
    let admin = format!("127.0.0.1:{}", other.admin);
    let top = world.settings("").succeed(&["top", "--once", "--admin", &admin]);
    assert_has(&top, "fleet of 3");
    assert_has(&top, ", without name:{id}, with other SQL for product:{id}");
    other.process.stop("TERM");
    assert_eq!(members(&first).len(), 2);
    third.process.stop("KILL");
    eventually(|| members(&first).len(), 1);
    assert_eq!(world.redis.call("HLEN snowshed:1:{feed}:members"), "3");
}

#[test]
fn a_damaged_list_of_members_mends_itself() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("fleet_queries_per_second = 90\n{NO_FEED}{PRODUCTS}"));
    let junk = r#"totals {"share":1e300,"count":"x"} member:a [ member:b {"count":1,"round":1e99}"#;
    world.redis.call(&format!("HSET snowshed:1:{{feed}}:members {junk}"));
    eventually(|| world.redis.call("HLEN snowshed:1:{feed}:members"), "3");
    eventually(|| (members(&sidecar).len(), sidecar.metric("fleet_share")), (1, 90.0));
}

#[test]
fn one_budget_follows_demand_and_holds_through_a_flush_and_an_outage() {
    let mut world = World::new();
    let fleet =
        fleet_of(&world, 3, &format!("fleet_queries_per_second = 60\n{NO_FEED}{ONE_BY_ONE}"));
    flood(&fleet[..1], || eventually(|| fleet[0].metric("fleet_share") > 45.0, true));
    let (began, before) = (Instant::now(), world.pg.loads());
    flood(&fleet, || {
        let go_on = |pg: &Postgres| {
            let so_far = pg.loads();
            eventually(|| pg.loads() > so_far + 120, true);
        };
        go_on(&world.pg);
        world.redis.call("FLUSHALL");
        go_on(&world.pg);
        world.redis.kill();
        go_on(&world.pg);
        assert!(fleet.iter().all(|it| it.metric("fleet_share") == 20.0));
    });
    let queries = (world.pg.loads() - before) as f64;
    assert!(
        queries <= 1.25 * 60.0 * began.elapsed().as_secs_f64(),
        "{queries} in {:?}",
        began.elapsed()
    );
}

#[test]
fn a_quiet_follower_holds_no_connection() {
    let world = World::new();
    let fleet = fleet_of(&world, 4, &format!("{PRODUCTS}consistency = 'strict'"));
    fleet
        .iter()
        .zip(1..)
        .for_each(|(it, id)| it.cache(&format!("product:{id}"), &format!("p{id}")));
    eventually(
        || world.pg.as_superuser("select count(*) from pg_stat_activity where usename = 'app'"),
        "3",
    );
}

#[test]
fn a_copied_filter_is_caught_up_from_the_stream() {
    let world = World::new();
    let mut fleet = fleet_of(&world, 2, PRODUCTS);
    let header =
        || world.redis.call(&format!("GET {}", world.redis.list("KEYS *filter:*:header")[0]));
    let stored = header();
    world.pg.sql("insert into products values (0, 'born')");
    fleet[0].soon("GET product:0", "born");
    world.redis.call("DEL product:0");
    fleet.push(world.sidecar(PRODUCTS));
    assert_eq!(fleet[2].call("MGET product:0 product:1000 product:-5"), "[born, p1000, (nil)]");
    assert_eq!((scans(&fleet), fleet[2].served("filter"), header()), (1.0, 1, stored));
}

#[test]
fn a_copy_that_is_partial_damaged_foreign_or_too_old_is_discarded() {
    let world = World::new();
    let _fleet = fleet_of(&world, 2, PRODUCTS);
    for (damage, cause) in [
        ("part", "a part of it is missing"),
        ("bits", "it is damaged"),
        ("seed", "another build made it"),
        ("as_of", "the stream does not go on from it"),
    ] {
        let name = &world.redis.list("KEYS *filter:*:header")[0];
        let mut header: Value =
            serde_json::from_str(&world.redis.call(&format!("GET {name}"))).unwrap();
        let part = name.replace("header", &format!("{:x}:0", header["id"].as_u64().unwrap()));
        match damage {
            "part" => drop(world.redis.call(&format!("DEL {part}"))),
            "bits" => drop(world.redis.call(&format!("SETRANGE {part} 0 {}", "\0".repeat(500)))),
            "seed" => header["shape"]["seed"] = 1.into(),
            _ => header["as_of"] = "1-1".into(),
        }
        world.redis.call(&format!("SET {name} {header}"));
        let late = world.sidecar(PRODUCTS);
        eventually(|| late.process.log().contains(cause), true);
        assert!(
            (1..=1000)
                .step_by(37)
                .all(|id| late.call(&format!("GET product:{id}")) == format!("p{id}"))
        );
    }
}

#[test]
fn after_a_purge_or_a_gap_one_sidecar_scans_for_all() {
    let world = World::new();
    let fleet = fleet_of(&world, 4, PRODUCTS);
    let obtained =
        |it: &Sidecar| it.metric("filter_scans_total") + it.metric("filter_copies_total");
    world.pg.sql(
        "alter table products alter name type varchar; insert into products values (0, 'born')",
    );
    eventually(|| fleet.iter().all(|it| obtained(it) >= 2.0), true);
    fleet.iter().for_each(Sidecar::settle);
    assert_eq!(scans(&fleet), 2.0);
    world.redis.call("FLUSHALL");
    eventually(|| fleet.iter().all(|it| obtained(it) >= 3.0), true);
    fleet.iter().for_each(Sidecar::settle);
    // One for the gap in the stream, unless the purge that follows comes first.
    assert!(scans(&fleet) <= 4.0);
    assert!(fleet.iter().all(|it| it.call("GET product:0") == "born"));
}

#[test]
fn a_canary_with_a_new_route_takes_the_lead_and_purges_no_other() {
    let world = World::new();
    world.setup(PRODUCTS);
    let fleet = fleet_of(&world, 3, PRODUCTS);
    fleet[0].cache("product:1", "p1");
    let mut canary = world.settings(&format!("{PRODUCTS}{NAMES}")).serve();
    canary.cache("name:2", "p2");
    assert!(canary.leads());
    world.pg.sql("update products set name = 'new' where id = 2");
    canary.soon("GET name:2", "new");
    canary.process.stop("TERM");
    world.pg.change_product(&world.redis, 3);
    assert_eq!(world.redis.call("GET product:1"), "p1");
}

#[test]
fn a_canary_that_could_not_lead_unseats_nobody() {
    let world = World::new();
    let leader = world.sidecar(PRODUCTS);
    world.pg.as_superuser("create role thin login replication connection limit 2 in role app");
    let settings = Settings::new(&world.redis.url());
    let canary = settings
        .postgres(&world.pg.url().replace("app@", "thin@"), &format!("{PRODUCTS}{NAMES}"))
        .serve();
    eventually(|| canary.process.log().contains("cannot take the lead"), true);
    assert!(
        leader.leads()
            && !world.redis.call("XRANGE snowshed:1:{feed}:stream - +").contains("wants_lead")
    );
}

#[test]
fn a_member_with_a_lower_budget_still_has_its_part() {
    let world = World::new();
    let start = |budget: u32| {
        world.sidecar(&format!("fleet_queries_per_second = {budget}\n{NO_FEED}{ONE_BY_ONE}"))
    };
    let fleet = [start(200), start(40)];
    let shares = || fleet.each_ref().map(|it| it.metric("fleet_share").round());
    flood(&fleet, || eventually(shares, [100.0, 20.0]));
}

#[test]
fn commits_that_touch_no_route_do_not_each_enter_the_stream() {
    let world = World::new();
    world.pg.sql("create table other (id serial)");
    let fleet = fleet_of(&world, 2, &format!("{PRODUCTS}consistency = 'strict'"));
    let entries = || world.redis.call("XLEN snowshed:1:{feed}:stream").parse::<f64>().unwrap();
    let (began, before, mut writer) = (Instant::now(), entries(), world.pg.connect());
    (0..2000).for_each(|_| writer.batch_execute("insert into other default values").unwrap());
    world.pg.sql("update products set name = 'new' where id = 1");
    // One in 20 ms, the heartbeats and the update.
    assert!(entries() - before <= 56.0 * began.elapsed().as_secs_f64() + 5.0);
    assert!(fleet.iter().all(|it| it.call("GET product:1") == "new"));
}

#[test]
fn a_filter_outlives_a_purge_only_if_the_leader_has_its_keys() {
    let world = World::new();
    let route = "[[route]]\nkey = 'product:{id}'\nquery = 'select name from products where id = $1'
        depends_on = [{ table = 'products' }]\nconsistency = 'strict'\n";
    let leader = world.sidecar(route);
    let follower = world.sidecar(&format!("{route}keys = 'select id from products'"));
    leader.cache("product:1", "p1");
    world.pg.sql("insert into products values (0, 'born')");
    eventually(|| world.redis.call("EXISTS product:1"), "0");
    follower.cache("product:1", "p1");
    follower.settle();
    assert_eq!(follower.call("GET product:0"), "born");
}

#[test]
fn a_guarded_route_is_purged_once_the_last_member_guards_it() {
    let guarded = format!("{NAMES}{BUILT}");
    for before in [NAMES.to_owned(), format!("{guarded}observe = true")] {
        let world = World::new();
        world.setup(&guarded);
        let (canary, last) = (world.sidecar(&guarded), world.settings(&before).serve());
        canary.cache("name:2", "p2");
        assert_eq!(last.call("GET product:1"), NIL);
        world.pg.change_product(&world.redis, 1);
        assert_eq!(last.client().call("SET product:1 old; TTL product:1"), "OK; -1");
        eventually(|| canary.problems("rollout").contains("fills are not guarded"), true);
        assert_eq!(world.redis.call("GET product:1"), "old");
        last.reload(&world.settings(&guarded));
        eventually(|| world.redis.call("EXISTS product:1"), "0");
        eventually(|| canary.problems("rollout"), "");
        assert!(canary.leads());
    }
}

#[test]
fn the_purge_that_ends_a_rollout_outlives_the_leader() {
    let (world, guarded) = (World::new(), format!("{NAMES}{BUILT}"));
    world.setup(&guarded);
    let (mut canary, mut last) = (world.sidecar(&guarded), world.sidecar(NAMES));
    assert_eq!(last.client().call("SET product:1 unjudged"), "OK");
    eventually(|| canary.problems("rollout").contains("fills are not guarded"), true);
    // Any heartbeat from now on says so.
    let beats = || world.redis.call("HGET snowshed:1:{feed}:state ledger");
    for _ in 0..2 {
        let before = beats();
        eventually(|| beats() != before, true);
    }
    canary.process.signal("STOP");
    last.process.stop("TERM");
    canary.process.stop("KILL");
    assert_eq!(world.redis.call("GET product:1"), "unjudged");
    let _next = world.sidecar(&guarded);
    eventually(|| world.redis.call("EXISTS product:1"), "0");
}
