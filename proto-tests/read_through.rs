//! Loading, with no feed.

use crate::rig::*;

fn gets(ids: std::ops::RangeInclusive<u32>) -> String {
    ids.map(|id| format!("GET product:{id}")).collect::<Vec<_>>().join("; ")
}

#[test]
fn a_miss_is_loaded_once_and_stored_as_json() {
    let world = World::new();
    let sidecar =
        world.sidecar("changes = 'off'\n[[route]]\nkey = 'product:{id}'\ntable = 'products'");
    let trials = world.pg.loads();
    let row = r#"{"id":7,"name":"p7"}"#;
    assert_eq!(
        [
            sidecar.call("GET product:7"),
            sidecar.call("GET product:7"),
            world.redis.call("GET product:7")
        ],
        [row; 3]
    );
    assert_eq!(
        sidecar.client().call("SET other v; MGET other product:7 product:0"),
        format!("OK; [v, {row}, (nil)]")
    );
    assert_eq!(
        (world.pg.loads() - trials, sidecar.served("loaded"), sidecar.served("redis")),
        (2, 2, 2)
    );
    assert_eq!(sidecar.client().call("SELECT 1; GET product:8"), "OK; (nil)");
}

#[test]
fn routes_take_odd_names_composite_keys_and_every_type() {
    let world = World::new();
    let id = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    world.pg.sql(&format!(
        r#"create schema "My Shop"; create domain code as varchar(20);
           create table "My Shop"."Or""ders" ("Owner" uuid, code code, line smallint, blob bytea, live bool, primary key ("Owner", code, line));
           insert into "My Shop"."Or""ders" values ('{id}', 'a''%\b', -3, '\x0d0a41', true), ('{id}', 'dead', 1, '\x41', false);"#
    ));
    let sidecar = world.sidecar(
        r#"changes = 'off'
        [[route]]
        key = 'o:{Owner}:{code}:{line:04}'
        table = '"My Shop"."Or""ders"'
        value = 'blob -- raw'
        where = 'live'
        filter = true
        absent = 'none'
        [[route]]
        key = 'range:{low}-{high}'
        db = 2
        ttl = 'never'
        query = "select string_agg(name, ',' order by id) from products where id between $1 and $2;"
        "#,
    );
    assert_eq!(sidecar.call(&format!(r"GET o:{id}:a'%\b:-003")), "\r\nA");
    assert_eq!(
        sidecar.call(&format!(r"MGET o:{}:a'%\b:-3 o:{id}:dead:0001", id.to_uppercase())),
        "[\r\nA, none]"
    );
    assert_eq!(
        world.redis.list("KEYS o:*"),
        [format!(r"o:{id}:a'%\b:-003")],
        "only one spelling is stored"
    );
    assert_eq!(
        sidecar.client().call("SELECT 2; MGET range:2-4 range:4-2; TTL range:2-4"),
        "OK; [p2,p3,p4, (nil)]; -1"
    );
}

#[test]
fn a_write_to_another_spelling_removes_the_stored_one() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    assert_eq!(sidecar.call("GET product:007"), "p7");
    world.pg.sql("update products set name = 'new' where id = 7");
    assert_eq!(sidecar.client().call("DEL product:007; GET product:007"), "1; new");
}

#[test]
fn cold_keys_share_queries_and_expire_apart() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}ttl = '1000s'\njitter = '300s'"));
    assert_eq!(
        sidecar.client().call(&gets(1..=1000)),
        (1..=1000).map(|id| format!("p{id}")).collect::<Vec<_>>().join("; ")
    );
    assert!(world.pg.loads() <= 200, "{}", world.pg.loads());
    let ttls: Vec<u32> = world
        .redis
        .client()
        .call(&gets(1..=1000).replace("GET", "TTL"))
        .split("; ")
        .map(|ttl| ttl.parse().unwrap())
        .collect();
    assert!(
        ttls.iter().all(|ttl| (900..=1300).contains(ttl))
            && ttls.iter().max().unwrap() - ttls.iter().min().unwrap() > 250
    );
}

#[test]
fn a_stampede_on_three_sidecars_is_one_query_even_if_its_starter_leaves() {
    let world = World::new();
    let fleet =
        [(); 3].map(|()| world.settings(&format!("{NO_FEED}{GATED}")).top("workers = 2").start());
    let trials = world.pg.loads();
    let (gate, starter) = (world.pg.close_gate(), fleet[0].client().sent("GET product:1"));
    world.pg.await_gated_loads(1);
    let mut crowd: Vec<_> = fleet
        .iter()
        .cycle()
        .take(90)
        .map(|sidecar| sidecar.client().sent("GET product:1"))
        .collect();
    eventually(|| fleet.iter().map(|sidecar| sidecar.metric("commands_total")).sum::<f64>(), 91.0);
    drop((starter, gate));
    assert!(crowd.iter_mut().all(|client| client.read() == "p1"));
    assert_eq!(world.pg.loads() - trials, 1);
}

#[test]
fn made_up_keys_are_stopped_by_validation_the_filter_or_the_negative_cache() {
    let world = World::new();
    let filtered = world.sidecar(&format!("{NO_FEED}{PRODUCTS}filter = true\nfalse_positive_rate = 1e-9\ninvalid = 'error'\nparams.id = {{ min = 1 }}"));
    let trials = world.pg.loads();
    assert!(filtered.client().call(&gets(5001..=6000)).split("; ").all(|reply| reply == NIL));
    for bad in ["-1", "abc", "99999999999999999999", "1;drop"] {
        assert_has(
            filtered.call(&format!("GET product:{bad}")),
            "-ERR snowshed: invalid key: {id}",
        );
    }
    assert_eq!(
        (world.pg.loads() - trials, filtered.served("filter"), filtered.served("invalid")),
        (0, 1000, 4)
    );

    let unfiltered = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    let trials = world.pg.loads();
    (0..50).for_each(|_| assert_eq!(unfiltered.call("GET product:5000"), NIL));
    assert_eq!(
        (
            world.pg.loads() - trials,
            unfiltered.served("negative"),
            world.redis.call("EXISTS product:5000")
        ),
        (1, 49, "0".into())
    );
}

#[test]
fn with_no_feed_a_new_row_appears_after_negative_ttl_or_a_rebuild() {
    let world = World::new();
    let fleet =
        ["negative_ttl = '200ms'", "filter = true\nrebuild_every = '200ms'\nnegative_ttl = '0s'"]
            .map(|setting| world.sidecar(&format!("{NO_FEED}{PRODUCTS}{setting}")));
    for (sidecar, id) in fleet.iter().zip([5000, 5001]) {
        assert_eq!(sidecar.call(&format!("GET product:{id}")), NIL);
        world.pg.sql(&format!("insert into products values ({id}, 'born')"));
        eventually(|| sidecar.call(&format!("GET product:{id}")), "born");
    }
}

#[test]
fn filter_first_spares_redis_and_still_shows_a_clients_write() {
    let world = World::new();
    let sidecar = world.sidecar(&format!(
        "{NO_FEED}{PRODUCTS}filter = true\nfalse_positive_rate = 1e-9\nfilter_first = true"
    ));
    let mut client = sidecar.client();
    client.call("HELLO 3");
    world.redis.call("SET product:5000 direct");
    eventually(|| client.call("GET product:5000"), NIL);
    assert_eq!(client.call("SET product:5000 own; GET product:5000"), "OK; own");
    assert_eq!(client.send("GET product:5001; QUIT").read_to_end(), r"_\r\n+OK\r\n");
}

#[test]
fn a_pipeline_gets_the_replies_that_its_commands_would_get_one_at_a_time() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{GATED}"));
    let gate = world.pg.close_gate();
    let mut client = sidecar
        .client()
        .sent("GET product:1; INCR passed; EXISTS product:1; SET product:1 mine; GET product:1");
    world.pg.await_gated_loads(1);
    assert_eq!(world.redis.call("MGET passed product:1"), "[1, (nil)]");
    drop(gate);
    assert_eq!([(); 5].map(|()| client.read()), ["p1", "1", "1", "OK", "mine"]);
}

#[test]
fn every_kind_of_write_takes_the_lease_from_a_slow_load() {
    let world = World::new();
    let [reader, writer] = [(); 2].map(|()| world.sidecar(&format!("{NO_FEED}{GATED}")));
    let writes = [
        "DEL K",
        "PING; UNLINK other K",
        "MULTI; DEL K; EXEC",
        "EVAL return(redis.call('del',KEYS[1])) 1 K",
        "SELECT 1; MULTI; SELECT 0; DEL K; EXEC",
        "DEL product:999; DEL K",
    ];
    for (id, write) in (1..).zip(writes) {
        let (key, gate) = (format!("product:{id}"), world.pg.close_gate());
        let mut early = reader.client().sent(&format!("GET {key}"));
        world.pg.await_gated_loads(1);
        world.pg.sql(&format!("update products set name = 'new' where id = {id}"));
        writer.client().call(&write.replace(" K", &format!(" {key}")));
        let mut late = reader.client().sent(&format!("GET {key}"));
        drop(gate);
        assert_eq!(
            (early.read(), late.read(), world.redis.call(&format!("GET {key}"))),
            (format!("p{id}"), "new".into(), "new".into()),
            "{write}"
        );
    }
}

#[test]
fn a_fill_does_not_overwrite_what_was_written_straight_to_redis() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{GATED}"));
    let (gate, mut early) = (world.pg.close_gate(), sidecar.client().sent("GET product:1"));
    world.pg.await_gated_loads(1);
    world.redis.call("SET product:1 direct");
    drop(gate);
    assert_eq!((early.read(), sidecar.call("GET product:1")), ("p1".into(), "direct".into()));
}

#[test]
fn a_dead_lease_holder_does_not_wedge_its_key() {
    let world = World::new();
    let [mut doomed, survivor] =
        [(); 2].map(|()| world.sidecar(&format!("changes = 'off'\n{GATED}")));
    let (gate, _client) = (world.pg.close_gate(), doomed.client().sent("GET product:1"));
    eventually(|| world.redis.list("KEYS snowshed:1:lease:*").len(), 1);
    doomed.process.stop("KILL");
    drop(gate);
    eventually(
        || Some(survivor.call("GET product:1")).filter(|reply| !reply.starts_with("-TRYAGAIN")),
        Some("p1".into()),
    );
}

#[test]
fn one_bad_key_fails_alone_and_is_not_remembered() {
    let world = World::new();
    world.pg.sql("create table twins as select id, name from products; insert into twins values (9, 'again')");
    let sidecar = world.sidecar(&format!(
        "{NO_FEED}[[route]]\nkey = 'product:{{id}}'\ntable = 'twins'\nvalue = '10 / (id - 5)'"
    ));
    let replies = sidecar.client().call(&gets(1..=10));
    let failed: Vec<_> = (1..)
        .zip(replies.split("; GET").flat_map(|all| all.split("; ")))
        .filter(|(_, reply)| reply.starts_with("-TRYAGAIN"))
        .collect();
    assert_eq!(failed.iter().map(|(id, _)| *id).collect::<Vec<_>>(), [5, 9], "{replies}");
    assert_has(
        sidecar.call("MGET product:1 product:5"),
        "-TRYAGAIN snowshed: Postgres said: division by zero",
    );
}

#[test]
fn it_starts_and_forwards_while_postgres_is_down() {
    let mut world = World::new();
    world.pg.process.stop("INT");
    let sidecar = world.settings(PRODUCTS).serve();
    assert_eq!(sidecar.client().call("SET product:2 cached; GET product:2"), "OK; cached");
    assert_has(sidecar.call("GET product:1"), "-TRYAGAIN snowshed: Postgres is unreachable");
    world.pg.launch();
    sidecar.soon("GET product:1", "p1");
    sidecar.settle();
}

#[test]
fn bad_sql_is_refused_with_its_route_and_remedy() {
    let world = World::new();
    world.pg.sql("create table odd (at timetz primary key, id int); create table hidden (id int primary key); alter table hidden enable row level security, force row level security");
    let routes = [
        ("table = 'nothing'", "there is no table \"nothing\""),
        (
            "table = 'products'\nvalue = 'nme'",
            "column \"nme\" does not exist; correct the route's SQL",
        ),
        ("table = 'hidden'", "BYPASSRLS"),
        ("query = 'select 1'", "the key has 1 placeholders but the query has 0"),
        ("query = 'select id, name from products where id = $1'", "must be one column"),
        ("query = 'select 1 from odd where at = $1'", "$1 is time"),
        ("query = 'delete from products where id = $1 returning name'", "correct the route's SQL"),
    ];
    let text: String = routes
        .iter()
        .zip(0..)
        .map(|((source, _), n)| format!("[[route]]\nkey = 'r{n}:{{id}}'\n{source}\n"))
        .collect();
    let refusal =
        world.settings(&format!("{text}[[route]]\nkey = 'd:{{at}}'\ntable = 'odd'")).refusal();
    for ((_, remedy), n) in routes.iter().zip(0..) {
        assert_has(
            refusal
                .lines()
                .find(|line| line.contains(&format!("route \"r{n}:{{id}}\"")))
                .expect(&refusal),
            remedy,
        );
    }
    assert_has(refusal, "the column \"at\" is time");
}

#[test]
fn a_pipelined_delete_of_another_spelling_keeps_its_place() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    assert_eq!(
        sidecar.client().call("SET product:7 mine; DEL product:007; GET product:7"),
        "OK; 1; p7"
    );
}

#[test]
fn a_row_too_large_for_redis_is_served_and_spoils_no_other_fill() {
    let world =
        World { redis: Redis::start(&["--proto-max-bulk-len", "1mb"]), pg: Postgres::start(&[]) };
    world.pg.sql("update products set name = repeat('x', 2000000) where id = 5");
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    assert!(sidecar.client().call(&gets(1..=20)).len() > 2_000_000);
    assert_eq!(
        (world.redis.list("KEYS product:*").len(), world.redis.call("KEYS *lease*")),
        (19, "[]".into())
    );
}

#[test]
fn a_set_beats_a_load_in_flight_whether_or_not_it_removes_the_lease() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{GATED}"));
    for (id, (ttl, keeps_lease)) in
        (1..).zip([("", true), (" EX 600", true), (" PX 1", false), (" NX", false)])
    {
        let gate = world.pg.close_gate();
        let mut reader = sidecar.client().sent(&format!("GET product:{id}"));
        world.pg.await_gated_loads(1);
        assert_eq!(sidecar.call(&format!("SET product:{id} mine{ttl}")), "OK");
        assert_eq!(world.redis.call("KEYS *lease*") != "[]", keeps_lease, "{ttl}");
        drop(gate);
        assert_eq!(reader.read(), format!("p{id}"));
        assert_ne!(world.redis.call(&format!("GET product:{id}")), format!("p{id}"));
    }
}

#[test]
fn a_refresh_leaves_a_value_that_was_set_again_meanwhile() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{GATED}"));
    let gate = world.pg.close_gate();
    let is_refreshing = || {
        sidecar.client().call(&format!("SET product:1 p1 PX 4000{}", "; GET product:1".repeat(20)));
        eventually(
            || {
                world.redis.call("EXISTS product:1") == "0"
                    || world.pg.waiting_for("advisory") != "0"
            },
            true,
        );
        world.redis.call("KEYS *lease*") != "[]"
    };
    eventually(is_refreshing, true);
    assert_eq!(sidecar.call("SET product:1 p1 EX 36000"), "OK");
    drop(gate);
    eventually(|| world.redis.call("KEYS *lease*"), "[]");
    assert!(world.redis.life("product:1") > 30_000_000);
}
