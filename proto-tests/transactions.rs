//! A command means the same in a transaction as it does alone.

use crate::rig::*;

const ROWS: &str = "[[route]]\nkey = 'row:{id}'\ntable = 'products'\ntype = 'hash'\n";

fn exec(client: &mut Client, commands: &str) -> String {
    client.call(&format!("MULTI; {commands}; EXEC")).rsplit("QUEUED; ").next().unwrap().to_owned()
}

#[test]
fn every_read_loads_and_sees_only_the_commands_before_it() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}absent = 'none'\n{ROWS}"));
    let client = &mut sidecar.client();
    assert_eq!(client.call("EXISTS product:8 other product:9; GETEX product:7 EX 50"), "2; p7");
    for (commands, replies) in [
        ("GET product:1; MGET other product:2 product:5000", "[p1, [(nil), p2, none]]"),
        (
            "EXISTS product:3; EXISTS product:4 other row:5000 row:4; GETEX product:5 PERSIST; TTL product:5",
            "[1, 2, p5, -1]",
        ),
        (
            "GET product:6; SET product:6 mine; GET product:6; DEL product:6; GET product:6",
            "[p6, OK, mine, 1, p6]",
        ),
        (
            "HGET row:1 name; HGET row:1 note; HSET row:1 note n; HDEL row:1 name; HGETALL row:1",
            "[p1, (nil), 1, 1, [id, 1, note, n]]",
        ),
        ("DEL row:2; HSET row:2 name mine; EXPIRE row:2 5; HGET row:2 name", "[0, 1, 0, p2]"),
        (
            "HDEL row:3 none; HGETALL row:3; EXPIRE row:3 0; HLEN row:3",
            "[0, [id, 3, name, p3], 1, 2]",
        ),
        ("SET product:11 v IFNOTHING; EXISTS product:11 product:12", "[-ERR syntax error, 2]"),
        ("DEL product:1; EXISTS product:1 product:1 product:2", "[1, 3]"),
        ("STRLEN product:13; GETDEL product:14; GET product:1", "[3, p14, p1]"),
        ("SELECT 1; GET product:10; SELECT 0; GET product:010", "[OK, (nil), OK, p10]"),
    ] {
        assert_eq!(exec(client, commands), replies);
    }
    assert_eq!(world.redis.call("MGET product:2 product:14 row:2"), "[p2, (nil), (nil)]");
}

#[test]
fn a_write_to_a_field_starts_from_the_row_and_stays() {
    let world = World::new();
    world.pg.sql("alter table products add stock int default 10");
    world.redis.call("ACL SETUSER shop on >s ~row:* +@all");
    let sidecar = world.sidecar(ROWS);
    for (id, opening) in [(1, "PING"), (2, "HELLO 3 AUTH shop s"), (3, "WATCH row:3")] {
        let client = &mut sidecar.client();
        client.call(opening);
        assert_eq!(
            exec(client, &format!("HINCRBY row:{id} stock -1; HLEN row:{id}; HMSET row:{id} a b")),
            "[9, 3, OK]"
        );
        assert_eq!(
            world.redis.call(&format!("HMGET row:{id} stock name a")),
            format!("[9, p{id}, b]")
        );
    }
    assert_eq!(exec(&mut sidecar.client(), "HINCRBY row:5000 stock -1"), "[-1]");
    assert_eq!(world.redis.call("EXISTS row:5000"), "0");
}

#[test]
fn a_strict_read_passes_the_barrier_when_its_exec_arrives() {
    let world = World::new();
    let strict = "consistency = 'strict'\n";
    let sidecar = world.sidecar(&format!(
        "{SLOW}{PRODUCTS}{strict}{}{strict}",
        BUILT.replace("product:", "page:")
    ));
    sidecar.cache("product:1", "p1");
    let mut client = sidecar.client();
    assert_eq!(client.call("GET page:1; SET page:1 old; GET page:1"), "(nil); OK; old");
    client.call("MULTI; GET product:1; GET page:1");
    let got = world.pg.holding_the_feed(|| {
        world.pg.sql("update products set name = 'new' where id = 1");
        client.call("EXEC; GETEX page:1 EX 60")
    });
    assert_eq!(got, "[new, (nil)]; (nil)");
}

#[test]
fn watch_still_works_and_a_failed_load_runs_nothing() {
    let world = World::new();
    let sidecar = world.sidecar(&PRODUCTS.replace("'name'", "'name || 1 / (id - 13)'"));
    let client = &mut sidecar.client();
    client.call("WATCH product:1");
    assert_eq!(exec(client, "GET product:1; SET copy 1"), "[p10, OK]");
    client.call("WATCH copy");
    world.redis.call("SET copy 2");
    assert_eq!(exec(client, "GET product:2; SET copy 3"), NIL);
    assert_has(
        exec(client, "SET copy 4; GET product:13"),
        "-EXECABORT snowshed: Transaction discarded because a key could not be loaded",
    );
    assert_eq!(client.call("GET copy; EXEC"), "2; -ERR EXEC without MULTI");
}

#[test]
fn a_transaction_ends_under_the_routes_of_its_exec() {
    let world = World::new();
    let sidecar = world.sidecar(ROWS);
    let mut client = sidecar.client();
    client.call("MULTI; SET product:1 stale");
    sidecar.reload(&world.settings(&format!("{ROWS}{BUILT}consistency = 'strict'")));
    sidecar.settle();
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| sidecar.metric("invalidations_total"), 2.0);
    assert_eq!(client.call("EXEC; GET product:1"), "[OK]; (nil)");
}

#[test]
fn on_cluster_too() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let sidecar = cluster.settings().postgres(&pg.url(), &format!("{PRODUCTS}{ROWS}")).start();
    let client = &mut sidecar.client();
    assert_eq!(exec(client, "GET product:1; SET {product:1}:copy 1"), "[p1, OK]");
    assert_eq!(exec(client, "HINCRBY row:7 id 1; HGETALL row:7"), "[8, [id, 8, name, p7]]");
}

#[test]
fn a_tracking_client_hears_of_each_reply_that_redis_does_not_hold() {
    let world = World::new();
    world.pg.as_superuser("create extension citext");
    world.pg.sql("create table users (email citext primary key); insert into users values ('kim')");
    let sidecar = world.sidecar(&format!(
        "{PRODUCTS}[[route]]\nkey = 'user:{{email}}'\ntable = 'users'\nvalue = 'email'"
    ));
    sidecar.cache("user:kim", "kim");
    let mut client = sidecar.client();
    client.call("HELLO 3; CLIENT TRACKING ON");
    for (key, reply) in [("product:5000", NIL), ("user:KIM", "kim")] {
        assert_eq!(client.call(&format!("GET {key}")), reply);
        assert_eq!(client.read(), format!(">[invalidate, [{key}]]"));
    }
    assert_eq!(exec(&mut client, "GET product:5001"), "[(nil)]");
    assert_eq!(client.read(), ">[invalidate, [product:5001]]");

    let (mut listener, mut reader) = (sidecar.client(), sidecar.client());
    let id = listener.call("CLIENT ID");
    listener.call("SUBSCRIBE __redis__:invalidate");
    assert_eq!(
        reader.call(&format!("CLIENT TRACKING ON REDIRECT {id}; GET product:5002")),
        "OK; (nil)"
    );
    assert_has(listener.read(), "product:5002");
}

#[test]
fn a_held_mget_gives_what_was_stored_together() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}hold = '1h'"));
    let mut builder = sidecar.client();
    assert_eq!(builder.call("MGET product:1 made"), "[(nil), (nil)]");
    let before = world.redis.info("cmdstat_evalsha");
    let mut waiter = sidecar.client().sent("MGET product:1 made");
    eventually(|| world.redis.info("cmdstat_evalsha") != before, true);
    exec(&mut builder, "SET product:1 v; SET made 7");
    assert_eq!(waiter.read(), "[v, 7]");
}

#[test]
fn two_workers_share_the_barrier_the_builds_and_a_reload() {
    let world = World::new();
    let settings = |routes: &str| {
        world.settings(&format!("{SLOW}{routes}")).top("workers = 2").with_default_timeouts()
    };
    let routes = format!(
        "{PRODUCTS}consistency = 'strict'\n{}consistency = 'strict'\nhold = '1h'\n",
        BUILT.replace("product:", "page:")
    );
    let sidecar = settings(&routes).start();
    // Clients are dealt to the workers in turn.
    let [mut first, mut second] = [(); 2].map(|()| sidecar.client());
    for version in 0..20 {
        world.pg.sql(&format!("update products set name = '{version}' where id = 1"));
        assert_eq!(
            [first.call("GET product:1"), exec(&mut second, "GET product:1")],
            [format!("{version}"), format!("[{version}]")]
        );
    }
    assert_eq!(first.call("GET page:2"), NIL);
    let mut second = second.sent("GET page:2");
    assert_eq!([first.call("SET page:2 built"), second.read()], ["OK", "built"]);
    sidecar.reload(&settings(&format!("{routes}{ROWS}")));
    assert_eq!([first.call("HGET row:3 name"), second.call("HGET row:4 name")], ["p3", "p4"]);
}

#[test]
fn of_two_who_watch_a_row_that_redis_lacks_only_one_writes_to_it() {
    let world = World::new();
    let sidecar = world.sidecar(ROWS);
    let mut clients = [(); 2].map(|()| sidecar.client());
    clients.iter_mut().for_each(|it| assert_eq!(it.call("WATCH row:7; HGET row:7 id"), "OK; 7"));
    assert_eq!(clients.each_mut().map(|it| exec(it, "HINCRBY row:7 id -7")), ["[0]", NIL]);
}

#[test]
fn a_write_to_a_field_on_a_strict_route_starts_from_the_last_commit() {
    let world = World::new();
    world.pg.sql("alter table products add stock int default 10");
    let sidecar = world.sidecar(&format!("{SLOW}{ROWS}consistency = 'strict'"));
    eventually(
        || sidecar.call("HGET row:1 stock") == "10" && world.redis.life("row:1") > 1000,
        true,
    );
    let got = world.pg.holding_the_feed(|| {
        world.pg.sql("update products set stock = 1 where id = 1");
        sidecar.call("HINCRBY row:1 stock -1")
    });
    assert_eq!(got, "0");
}

#[test]
fn a_transaction_of_reads_is_answered_while_redis_is_down() {
    let mut world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    let mut client = sidecar.client();
    assert_eq!(exec(&mut client, "GET product:1"), "[p1]");
    world.redis.kill();
    eventually(|| sidecar.metric("redis_up"), 0.0);
    assert_eq!(
        exec(&mut sidecar.client(), "GET product:2; MGET product:3 product:5000"),
        "[p2, [p3, (nil)]]"
    );
    assert_has(sidecar.client().call("MULTI; GET other"), "-LOADING");
}
