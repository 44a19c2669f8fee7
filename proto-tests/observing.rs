//! Observing routes, and what `report` and `check` say of an application's keys.

use crate::rig::*;
use crate::sampling::store;

#[test]
fn observing_changes_nothing_and_counts_only_what_would_be_cured() {
    let world = World::new();
    let route =
        format!("{BUILT}observe = true\nhold = '1h'\nabsent = 'N;'\nconsistency = 'strict'");
    let fleet = [(); 2].map(|()| world.sidecar(&route));
    let (follower, mut client) = (&fleet[1], fleet[1].client());
    assert_eq!([(); 4].map(|()| follower.call("GET product:1")), [NIL; 4]);
    assert_eq!(
        client.call("MGET product:0 product:top product:2 product:3 product:4"),
        format!("[{}]", [NIL; 5].join(", "))
    );
    client.call("MSET product:1 old product:2 old product:3 old product:4 old");
    // The application looks after 2 and 3 itself: before the feed has, and after.
    client.call("SET product:2 new");
    world.pg.sql("update products set name = 'new' where id <= 3");
    eventually(|| fleet[0].metric("invalidations_total"), 3.0);
    client.call("DEL product:3; GET product:3; SET product:3 new");
    world.pg.sql("update products set name = 'newer' where id = 1");
    world.pg.sql("update products set name = 'new' where id = 4");

    let observed = |name: &str| follower.status(&format!("/routes/0/observed/{name}"));
    eventually(|| observed("examples/stale_values/0"), "product:4");
    assert_eq!(["stale_values", "duplicate_misses", "absent_misses"].map(observed), [2, 3, 1]);
    world.pg.sql("truncate products");
    eventually(|| fleet[0].process.log().contains("so it is not purged"), true);
    fleet[0].settle();
    assert_eq!(client.call("MGET product:1 product:4; TTL product:1"), "[old, old]; -1");

    let admin = format!("127.0.0.1:{}", follower.admin);
    let report = world.settings(&route).succeed(&["report", "--admin", &admin]);
    assert_has(
        &report,
        "2 cached values outlived changes of their rows, such as product:4 and product:1",
    );
    assert_has(&report, "observe = false");
    assert_has(
        world.settings(&route).succeed(&["top", "--admin", &admin]),
        "observed 2 stale values",
    );
    assert_eq!(follower.metric("observed_total"), 6.0);
}

#[test]
fn report_counts_stale_values_of_whole_tables_and_reads_outside_routes() {
    let world = World::new();
    let route = |key| {
        format!(
            "[[route]]\nkey = '{key}'\nloader = 'client'\ndepends_on = [{{ table = 'products' }}]\nobserve = true\n"
        )
    };
    let sidecar = world.sidecar(&(route("few.{digest}") + &route("many.{digest}")));
    let mut client = sidecar.client();
    // More than the leader takes from its index at once.
    client.call(&format!(
        "MSET few.a old {}",
        (0..2500).map(|n| format!("many.{n} old ")).collect::<String>().trim()
    ));
    for n in 0..20 {
        client.call(&format!("GET few.a; GET menu:{n}; MGET menu:7 token:sesame"));
    }
    // The application's own writes excuse a value for some seconds.
    eventually(
        || {
            world.redis.list("KEYS snowshed:*few.a*").len()
                + world.redis.list("KEYS snowshed:*many.*").len()
        },
        0,
    );
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(
        || [0, 1].map(|at| sidecar.status(&format!("/routes/{at}/observed/stale_values"))),
        [1, 2500],
    );
    assert_eq!(client.call("MGET few.a many.7"), "[old, old]");

    let report =
        world.settings("").succeed(&["report", "--admin", &format!("127.0.0.1:{}", sidecar.admin)]);
    for part in [
        "27% of about 82 reads were under routes",
        "48.8%  menu:{...}",
        "24.4%  token:{...}",
        "ends all of its values: public.products",
    ] {
        assert_has(&report, part);
    }
}

#[test]
fn report_names_a_route_whose_values_change_when_nothing_that_it_follows_has() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}observe = true"));
    let count = |bytes: &str| {
        sidecar.status(&format!("/routes/0/rebuilt_with_{bytes}_bytes")).as_u64().unwrap()
    };
    let report = || {
        world.settings("").succeed(&["report", "--admin", &format!("127.0.0.1:{}", sidecar.admin)])
    };
    eventually(|| (sidecar.call("SET product:1 same").len(), count("same") > 0).1, true);
    assert!(!report().contains("other bytes"));
    // The row of 2 changes between its values, and that of 3 does not.
    sidecar.call("MSET product:2 old product:3 old");
    world.pg.sql("update products set name = 'new' where id = 2");
    eventually(|| sidecar.metric("invalidations_total"), 1.0);
    sidecar.call("MSET product:2 new product:3 new");
    eventually(|| count("other") > 0, true);
    assert_eq!(count("other"), 1);
    assert_has(report(), "It seems to lack a dependency");
}

#[test]
fn check_stops_sql_that_would_put_another_encoding_among_the_applications() {
    let world = World::new();
    let table = "[[route]]\nkey = 'product:{id}'\ntable = 'products'\n";
    for value in
        [&b"\x80\x04sesame"[..], b"\x04\x08sesame", b"a:1:{sesame}", b"{\"value\":\"sesame\"}"]
    {
        store(&world.redis, 0, |n| format!("product:{n}"), value);
        for route in [table, PRODUCTS] {
            let said = world.settings(route).fail(&["check"]) + &world.settings(route).refusal();
            assert!(said.contains("loader = \"client\"") && !said.contains("sesame"), "{said}");
        }
    }
    world
        .settings(&format!("{table}value = \"'{{\\\"value\\\":' || id || '}}'\""))
        .succeed(&["check"]);
    assert_has(
        world.settings(&format!("{BUILT}absent = 'N;'")).fail(&["check"]),
        "`absent` is not in that encoding",
    );
    assert_has(world.settings(BUILT).succeed(&["explain", "product:1"]), "keyv");
    for row in
        [&b"{\"id\":1}"[..], b"{\"value\":\"a row's first column, which is a long one\",\"id\":1}"]
    {
        store(&world.redis, 0, |n| format!("product:{n}"), row);
        world.settings(table).succeed(&["check"]);
    }
}

#[test]
fn report_advises_local_once_a_route_mostly_hits() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    let report = || {
        world.settings("").succeed(&["report", "--admin", &format!("127.0.0.1:{}", sidecar.admin)])
    };
    (1..=30).for_each(|id| drop(sidecar.call(&format!("GET product:{id}"))));
    assert!(!report().contains("local"));
    sidecar.call(&["GET product:1"; 200].join("; "));
    assert_has(report(), "skip Redis");
}
