//! The first hour: proposing routes, observing them, and reporting what they would cure.

use crate::rig::*;

fn store(redis: &impl Server, db: u32, key: impl Fn(u32) -> String, value: &[u8]) {
    let mut client = redis.client();
    client.call(&format!("SELECT {db}"));
    for key in (1..=200).map(key) {
        let head = format!(
            "*4\r\n$5\r\nSETEX\r\n${}\r\n{key}\r\n$3\r\n900\r\n${}\r\n",
            key.len(),
            value.len()
        );
        assert_eq!(client.write(&[head.as_bytes(), value, b"\r\n"].concat()).read(), "OK");
    }
}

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
    eventually(|| fleet[0].process.log().contains("purging"), true);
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
fn init_proposes_routes_that_run_and_prints_no_value() {
    let world = World::new();
    world.pg.sql(
        "create table shop_category (code int primary key); insert into shop_category select generate_series(1, 200);
         create table \"Accounts\" (id uuid primary key);
         insert into \"Accounts\" select ('00000000-0000-0000-0000-' || lpad(n::text, 12, '0'))::uuid from generate_series(1, 200) n;
         create table orders (id int primary key)",
    );
    store(&world.redis, 0, |n| format!(":1:product:{n}"), b"\x80\x05sesame");
    store(&world.redis, 0, |n| format!(":1:product:{n}:reviews"), b"\x80\x05sesame");
    store(
        &world.redis,
        0,
        |n| format!("profile/00000000-0000-0000-0000-{n:012}"),
        b"\x04\x08sesame",
    );
    store(&world.redis, 1, |n| format!("laravel_cache:category:{n}"), b"s:6:\"sesame\";");
    store(&world.redis, 0, |n| format!("order:{n}"), b"{\"value\":\"sesame\"}");
    store(&world.redis, 0, |n| format!("views:product:{n}"), b"7");
    store(&world.redis, 0, |n| format!("session:sesame{n:026}"), b"sesame");
    for not_a_cache in ["lock:product", "product:page", "kept:product"] {
        store(&world.redis, 0, |n| format!("{not_a_cache}:{n}"), b"\x80\x05sesame");
    }
    (1..=200).for_each(|n| drop(world.redis.call(&format!("PERSIST kept:product:{n}"))));
    let mut init = std::process::Command::new(env!("CARGO_BIN_EXE_snowshed"));
    init.args([
        "init",
        "--from-redis",
        "--redis",
        &world.redis.url(),
        "--postgres",
        &world.pg.url(),
    ]);
    let output = init.output().unwrap();
    let [text, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(
        output.status.success() && !(text.clone() + &notes).contains("sesame"),
        "{text}{notes}"
    );

    let config: toml::Table = text.parse().unwrap();
    let shown = |it: &toml::Value| {
        format!(
            "{} {} {}",
            it["key"].as_str().unwrap(),
            it["table"].as_str().unwrap(),
            it["observe"]
        )
    };
    let mut routes: Vec<_> = config["route"].as_array().unwrap().iter().map(shown).collect();
    routes.sort();
    let expected = [
        ":1:product:{id} products true",
        "laravel_cache:category:{code} shop_category true",
        "profile/{id} \"Accounts\" true",
    ];
    assert_eq!(routes, expected, "{text}");
    for part in [
        "db = 1",
        "# key = \":1:product:{id}:reviews\"",
        "they have no TTL",
        "80054e2e",
        "#   order:{...} in database 0: 200 of",
        "holding keyv",
        "#   views:product:",
    ] {
        assert_has(&text, part);
    }
    world.settings(&text[text.find("[[route]]").unwrap()..]).succeed(&["check"]);
    let kept = world.settings(&BUILT.replace("product:", "kept:product:"));
    assert_has(kept.succeed(&["check"]), "its keys have no TTL");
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
    store(&world.redis, 0, |n| format!("product:{n}"), b"{\"id\":1}");
    world.settings(table).succeed(&["check"]);
}
