//! What caching libraries do besides `GET`, build and `SET`. The simulation counts what each costs.

use crate::client_loaded::await_hold;
use crate::rig::*;

const PATIENT: &str = "build_timeout = '10m'\nhold = '0s'\n";
const HOLDING: &str = "build_timeout = '1h'\nhold = '1h'\n";
const STRICT: &str = "consistency = 'strict'\n";

/// Waits until a `SET` goes to Redis as it is.
fn await_settled(world: &World, sidecar: &Sidecar) {
    let is_plain = || {
        let records_cleared = world.redis.info("cmdstat_unlink");
        sidecar.call("SET product:998 v") == "OK"
            && world.redis.info("cmdstat_unlink") == records_cleared
    };
    eventually(is_plain, true);
}

#[test]
fn a_hit_that_is_written_back_replaces_nothing_newer_and_does_not_outlive_its_cap() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}"));
    let mut client = sidecar.client();
    let value = || world.redis.call("GET product:1");
    client.call("GET product:1; SET product:1 old");
    world.pg.change_product(&world.redis, 1);
    client.call("SET product:1 old");
    assert_eq!(value(), NIL);
    client.call("GET product:1; SET product:1 new");
    let cap = world.redis.call("PEXPIRETIME product:1");
    for written_back in ["old", "new", "old"] {
        assert_eq!(client.call(&format!("SET product:1 {written_back}")), "OK");
        assert_eq!(
            (value(), world.redis.call("PEXPIRETIME product:1")),
            ("new".into(), cap.clone())
        );
    }
    // A writer's value stays for a second, however often it is written.
    let lives_on =
        || client.call("SET product:2 unasked") == "OK" && world.redis.life("product:2") > 0;
    eventually(lives_on, false);
}

#[test]
fn a_hit_that_passes_for_a_failed_builds_fill_after_the_cap_is_capped_again() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}build_timeout = '2s'\nhold = '0s'"));
    let mut writer = sidecar.client();
    await_settled(&world, &sidecar);
    writer.call("SET product:1 old");
    world.pg.change_product(&world.redis, 1);
    for _ in 0..4 {
        assert_eq!(sidecar.client().call("GET product:1"), NIL);
        writer.call("SET product:1 old; SET product:1 old");
        assert_ne!(world.redis.life("product:1"), -1);
        eventually(|| world.redis.life("product:1"), -2);
    }
}

#[test]
fn a_hash_that_is_written_field_by_field_is_one_fill() {
    let fields =
        "HSET product:1 a 1; HSET product:1 b 2; HSET product:1 c 3; EXPIRE product:1 9000";
    for setting in ["", STRICT] {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{setting}type = 'hash'"));
        let mut client = sidecar.client();
        for _ in 0..3 {
            assert_eq!(client.call("HGETALL product:1"), "[]");
            assert_has(client.call(&format!("MULTI; {fields}; EXEC")), "[1, 1, 1, 1]");
            assert_eq!(
                (world.redis.call("HLEN product:1"), world.redis.life("product:1") > 1000),
                ("3".into(), true)
            );
            world.pg.sql("update products set name = name || '!' where id = 1");
            eventually(|| world.redis.life("product:1"), -2);
        }
        // The rest of a build whose start has been deleted.
        assert_eq!(
            (client.call("HSET product:1 c 3"), world.redis.life("product:1")),
            ("1".into(), -2)
        );
    }
}

#[test]
fn one_readers_pipeline_does_not_wait_for_itself() {
    for (setting, reads) in [
        ("", "GET product:1; GET product:1; GET product:1"),
        ("type = 'hash'", &["HGET product:1 a"; 12].join("; ")),
    ] {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}{setting}"));
        assert_eq!(sidecar.client().call(reads), vec![NIL; reads.split(';').count()].join("; "));
    }
}

#[test]
fn a_strict_route_of_any_type_has_the_barrier_for_hashes() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}type = 'any'"));
    let mut client = sidecar.client();
    for _ in 0..30 {
        assert_eq!(
            client.call("HGET product:1 a; HSET product:1 a v; HGET product:1 a"),
            "(nil); 1; v"
        );
        world.pg.sql("update products set name = name || '!' where id = 1");
    }
}

#[test]
fn an_add_replaces_the_old_value_that_took_its_place() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}"));
    let mut client = sidecar.client();
    client.call("GET product:1; SET product:1 old");
    world.pg.change_product(&world.redis, 1);
    client.call("GET product:1; SET product:1 old");
    assert_eq!(
        client.call("SET product:1 new NX; SET product:1 newer NX; GET product:1"),
        "OK; (nil); new"
    );
}

#[test]
fn a_library_sees_its_own_ttl_and_cannot_lift_the_cap() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}"));
    let mut client = sidecar.client();
    client.call("GET product:1; SET product:1 v EX 90000");
    for (command, least) in
        [("PING", 89_000), ("EXPIRE product:1 80000", 79_000), ("GETEX product:1 EX 70000", 69_000)]
    {
        client.call(command);
        assert!((1..=600_000).contains(&world.redis.life("product:1")), "{command}");
        let said = client.call("TTL product:1; MULTI; PTTL product:1; EXEC");
        let numbers: Vec<u64> =
            said.split(|it: char| !it.is_ascii_digit()).flat_map(str::parse).collect();
        assert!(
            [numbers[0], numbers[1] / 1000].iter().all(|it| (least..=least + 1000).contains(it)),
            "{said}"
        );
    }
    let script = "SET product:1 v EX 9000; TTL product:1; EXPIRE product:1 700 GT; EXPIRE product:1 800 LT; \
        MULTI; TTL product:1; EXPIREAT product:1 9000000000; EXEC; EXPIRETIME product:1";
    assert_has(
        client.call(script).replace("8999;", "9000;").replace("[799", "[800"),
        "OK; 9000; 0; 1; OK; QUEUED; QUEUED; [800, 1]; 9000000000",
    );
    world.redis.call("ACL SETUSER app on >a ~product:* +@all");
    assert_eq!(sidecar.client().call("AUTH app a; EXPIRETIME product:1"), "OK; 9000000000");
    client.call("PERSIST product:1");
    assert_eq!(client.call("TTL product:1; TTL product:2"), "-1; -2");
    assert!(world.redis.life("product:1") > 0);
    client.call("EXPIRE product:1 100");
    assert!(client.call("TTL product:1").parse::<u32>().unwrap() <= 100);
}

#[test]
fn on_a_strict_route_one_more_fill_than_there_are_stale_misses_must_agree() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    sidecar.client().call("GET product:1; GET product:1");
    world.pg.change_product(&world.redis, 1);
    let is_kept = |value| {
        assert_eq!(
            sidecar.client().call(&format!("GET product:1; SET product:1 {value}")),
            "(nil); OK"
        );
        world.redis.call("EXISTS product:1") == "1"
    };
    assert_eq!(
        ["old", "old", "new", "new", "new"].map(is_kept),
        [false, false, false, false, true]
    );
    assert_eq!(sidecar.problems("fills"), "");
    world.pg.change_product(&world.redis, 1);
    assert_eq!(["1", "2", "3", "4", "5", "6", "7", "8"].map(is_kept), [false; 8]);
    assert_has(sidecar.problems("fills"), "many misses have had no fill");
}

#[test]
fn a_strict_route_that_has_seen_a_write_with_no_miss_trusts_no_fill_of_a_changed_key() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    let mut client = sidecar.client();
    client.call("GET product:2; SET product:2 v; SET product:2 v");
    assert_has(sidecar.problems("fills"), "with no miss first");
    client.call("GET product:1");
    world.pg.change_product(&world.redis, 1);
    client.call("SET product:1 writers; GET product:1; SET product:1 old");
    assert_eq!(world.redis.call("MGET product:1 product:2"), "[(nil), v]");
}

#[test]
fn a_miss_counts_once_although_the_connection_to_redis_breaks_during_its_build() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    sidecar.call("GET product:1");
    world.redis.call("CLIENT KILL TYPE normal");
    eventually(|| (world.redis.call("SET product:2 v"), sidecar.call("GET product:2")).1, "v");
    sidecar.call("SET product:1 built");
    assert_eq!(
        ["fresh_misses", "stale_misses"].map(|kind| world.redis.open_misses("product:1", kind)),
        [0, 0]
    );
}

#[test]
fn a_record_in_the_first_format_makes_a_fill_suspect() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    sidecar.call("GET product:1");
    let name = world.redis.list("KEYS snowshed:1:build:*:product:1").remove(0);
    let record = r#"{"id":"77","stale":1,"stale_until":9000000000000,"fresh":1,"fresh_until":9000000000000}"#;
    world.redis.call(&format!("SET {name} {record}"));
    let other = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}"));
    assert_eq!(other.client().call("GET product:1; SET product:1 old"), "(nil); OK");
    assert_eq!(world.redis.life("product:1"), -2);
    let kept = world.redis.call(&format!("GET {name}"));
    assert!(kept.contains(r#""stale":1"#) && kept.contains(r#""fresh":1"#), "{kept}");
}

#[test]
fn a_set_of_an_unchanged_key_is_plain_and_is_undone_if_it_overtook_a_change() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}build_timeout = '1s'"));
    for id in 1.. {
        await_settled(&world, &sidecar);
        // The leader goes on deleting, while the stream goes unread.
        world.redis.call("ACL LOG RESET");
        world.redis.call("ACL SETUSER default -xread");
        eventually(|| world.redis.call("ACL LOG").contains("xread"), true);
        world.pg.change_product(&world.redis, id);
        let key = format!("product:{id}");
        sidecar.call(&format!("SET {key} old"));
        // Otherwise the sidecar had already noticed that it was behind.
        let was_plain = world.redis.life(&key) == -1;
        world.redis.call("ACL SETUSER default +xread");
        eventually(|| world.redis.call(&format!("GET {key}")), NIL);
        if was_plain {
            break;
        }
    }
}

#[test]
fn every_way_to_read_is_held_and_passes_the_barrier() {
    let ways = [
        ("", "GETEX product:1 EX 600", "SET product:1 v", NIL, "v"),
        (
            "type = 'hash'",
            "HMGET product:1 a b",
            "HSET product:1 a v",
            "[(nil), (nil)]",
            "[v, (nil)]",
        ),
        (
            "type = 'hash'",
            "HGETALL product:1",
            "MULTI; HMSET product:1 a v; EXPIRE product:1 600; EXEC",
            "[]",
            "[a, v]",
        ),
    ];
    for (setting, read, fill, miss, hit) in ways {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}{STRICT}{setting}"));
        let mut builder = sidecar.client();
        assert_eq!(builder.call(read), miss);
        let mut reader = sidecar.client().sent(read);
        await_hold(&world.redis);
        builder.call(fill);
        assert_eq!([reader.read(), reader.call(read)], [hit; 2]);
        // With no stream to read, only the barrier can know that Redis's value is in doubt.
        world.redis.call("ACL SETUSER default -xread");
        eventually(|| world.redis.call("ACL LOG").contains("xread"), true);
        world.pg.sql("update products set name = 'new' where id = 2");
        assert_eq!(reader.call(read), miss);
        assert_eq!(reader.call(&format!("MULTI; {read}; EXEC")), format!("OK; QUEUED; [{miss}]"));
        assert_eq!(
            (world.redis.call("EXISTS product:1"), sidecar.problems("fills")),
            ("1".into(), "".into())
        );
    }
}

#[test]
fn asking_whether_a_key_exists_is_a_miss_that_holds_nobody() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}{STRICT}"));
    let replies =
        ["EXISTS", "GET", "EXISTS"].map(|read| sidecar.client().call(&format!("{read} product:1")));
    assert_eq!(replies, ["0", NIL, "0"]);
    assert_eq!(
        sidecar.client().call("EXISTS product:2; SET product:2 v; EXISTS product:2"),
        "0; OK; 1"
    );
    world.pg.sql("update products set name = 'new' where id = 2");
    assert_eq!(
        (sidecar.call("EXISTS product:2"), sidecar.problems("fills")),
        ("0".into(), "".into())
    );
}

#[test]
fn a_late_fill_of_a_hash_does_not_stay_and_a_missing_field_is_no_miss() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{PATIENT}{STRICT}type = 'hash'"));
    let mut client = sidecar.client();
    client.call("HGETALL product:1");
    world.pg.change_product(&world.redis, 1);
    assert_eq!(
        (client.call("HSET product:1 a old b old"), world.redis.life("product:1")),
        ("2".into(), -2)
    );
    client.call("HGETALL product:1; HSET product:1 a new");
    assert_eq!(client.call("HGET product:1 b; HGET product:1 a"), "(nil); new");
    assert_eq!(world.redis.open_misses("product:1", "fresh_misses"), 0);
}

#[test]
fn a_stampede_on_one_connection_gets_that_connections_fill() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}"));
    let mut client = sidecar.client();
    assert_eq!([(); 2].map(|()| client.call("GET product:1")), [NIL; 2]);
    client.send(&["GET product:1"; 200].join("; "));
    eventually(|| sidecar.metric("commands_total"), 202.0);
    await_hold(&world.redis);
    client.send("SET product:1 built");
    assert_eq!([(); 200].map(|()| client.read()), ["built"; 200]);
    assert_eq!(client.read(), "OK");
    // However many are held, none keeps other work waiting.
    sidecar.call("GET product:2");
    assert!(
        client.call(&format!("{}PING", "GET product:2; ".repeat(200))).ends_with("(nil); PONG")
    );
}

#[test]
fn a_missing_row_holds_nobody_and_stores_nothing_until_the_application_fills_it() {
    for setting in ["", STRICT] {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}{setting}"));
        assert_eq!([(); 3].map(|()| sidecar.client().call("GET product:0")), [NIL; 3]);
        assert_eq!(world.redis.call("KEYS *product:0"), "[]");
        let is_cached = || {
            if sidecar.call("GET product:-1") == NIL {
                sidecar.call("SET product:-1 none");
            }
            world.redis.life("product:-1") > 1000
        };
        eventually(is_cached, true);
    }
}

#[test]
fn nobody_waits_for_long_for_a_row_that_has_been_deleted() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}{HOLDING}absent = 'none'"));
    world.pg.sql("delete from products where id = 1");
    eventually(|| sidecar.client().call("GET product:1"), "none");
    world.pg.sql("insert into products values (1, 'back')");
    assert_eq!(sidecar.client().call("GET product:1; PING"), "(nil); PONG");
}

#[test]
fn a_key_that_encodes_its_column_is_followed_or_else_named() {
    let world = World::new();
    world.pg.sql("create table plans (email text primary key, plan text)");
    world.pg.sql(
        "insert into plans select 'k m+' || n || '@x.org', 'free' from generate_series(1, 40) n",
    );
    let route = |key: &str, rest: &str| {
        format!("[[route]]\nkey = '{key}:{{email}}'\ntable = 'plans'\n{rest}\n")
    };
    let (client_loaded, url) = ("loader = 'client'\n", "params.email = { encoding = 'form' }\n");
    let routes = [
        route("built", &format!("{client_loaded}{url}")),
        route("loaded", &format!("value = 'plan'\n{url}")),
        route("blind", client_loaded),
        route("observed", &format!("{client_loaded}observe = true")),
    ];
    let settings = world.settings(&routes.concat());
    let sidecar = settings.start();
    let mut client = sidecar.client();
    let (php, form) = ("k%20m%2B1%40x.org", "k+m%2b1%40x.org");
    assert_eq!(client.call(&format!("GET built:{form}; SET built:{form} free")), "(nil); OK");
    let read = format!("MGET built:{php} built:{form} loaded:{php} loaded:{form}");
    assert_eq!(client.call(&read), "[free, free, free, free]");
    world.pg.sql("update plans set plan = 'paid' where email = 'k m+1@x.org'");
    eventually(|| client.call(&read), "[(nil), (nil), paid, paid]");
    for (name, n) in
        ["built", "blind", "observed"].into_iter().flat_map(|it| (2..40).map(move |n| (it, n)))
    {
        client.call(&format!(
            "GET {name}:k%20m%2B{n}%40x.org; SET {name}:k%20m%2B{n}%40x.org plan{n}"
        ));
    }
    let is_named = |name| {
        sidecar.problems("fills").contains(&format!("\"{name}:{{email}}\": the application fills"))
    };
    eventually(|| ["built", "blind", "observed"].map(is_named), [false, true, true]);
    let report = settings.succeed(&["report", "--admin", &format!("127.0.0.1:{}", sidecar.admin)]);
    assert!(
        report.contains("yet many were filled") && !report.contains("also set `absent`"),
        "{report}"
    );
}
