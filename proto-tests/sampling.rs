//! `snowshed init --from-redis`: routes from what Redis holds.

use std::io::Write;

use crate::rig::*;

fn set(client: &mut Client, key: &str, value: &[u8]) {
    let head = format!(
        "*4\r\n$5\r\nSETEX\r\n${}\r\n{key}\r\n$3\r\n900\r\n${}\r\n",
        key.len(),
        value.len()
    );
    assert_eq!(client.write(&[head.as_bytes(), value, b"\r\n"].concat()).read(), "OK");
}

pub fn store(redis: &impl Server, db: u32, key: impl Fn(u32) -> String, value: &[u8]) {
    let mut client = redis.client();
    client.call(&format!("SELECT {db}"));
    (1..=200).for_each(|n| set(&mut client, &key(n), value));
}

/// Stores a pickle for each row, whose one column is a key, a space and the value's text.
fn store_rows(redis: &impl Server, pg: &Postgres, sql: &str, encode: fn(Vec<u8>) -> Vec<u8>) {
    let mut client = redis.client();
    for row in pg.column(sql) {
        let (key, text) = row.split_once(' ').unwrap();
        set(&mut client, key, &encode([b"\x80\x05\x8c", text.as_bytes(), b"\x94sesame"].concat()));
    }
}

fn compressed(value: Vec<u8>) -> Vec<u8> {
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    encoder.write_all(&value).unwrap();
    encoder.finish().unwrap()
}

/// Gives the text from its first route on, and each route's key with its table or its SQL.
fn init(redis_url: &str, pg: &Postgres) -> (String, Vec<String>) {
    let mut init = std::process::Command::new(env!("CARGO_BIN_EXE_snowshed"));
    let output = init
        .args(["init", "--from-redis", "--redis", redis_url, "--postgres", &pg.url()])
        .output()
        .unwrap();
    let [text, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(
        output.status.success() && !(text.clone() + &notes).contains("sesame"),
        "{text}{notes}"
    );
    let shown = |it: &toml::Value| {
        assert_eq!(it["observe"].as_bool(), Some(true));
        let sources = ["table", "reads", "depends_on"]
            .map(|name| it.get(name).map(|it| it.to_string()).unwrap_or_default());
        format!("{} {}", it["key"].as_str().unwrap(), sources.concat())
    };
    let mut routes: Vec<_> = text.parse::<toml::Table>().unwrap()["route"]
        .as_array()
        .unwrap()
        .iter()
        .map(shown)
        .collect();
    routes.sort();
    (text.split_once("\"off\"\n").unwrap().1.into(), routes)
}

#[test]
fn a_name_is_enough_only_where_nothing_speaks_against_it() {
    let world = World::new();
    world.pg.sql(
        "create table shop_category (code int primary key); insert into shop_category select generate_series(1, 200);
         create table \"Accounts\" (id uuid primary key);
         insert into \"Accounts\" select ('00000000-0000-0000-0000-' || lpad(n::text, 12, '0'))::uuid from generate_series(1, 200) n;
         create table orders (id int primary key); create table switches (is_on bool primary key)",
    );
    store(&world.redis, 0, |n| format!(":1:product:{n}"), b"\x80\x05sesame");
    store(&world.redis, 0, |n| format!(":1:product:{n}:reviews"), b"\x80\x05sesame");
    store(&world.redis, 0, |n| format!("memo_product:{n}"), b"!\x80\x05sesame");
    store(
        &world.redis,
        0,
        |n| format!("profile/00000000-0000-0000-0000-{n:012}"),
        b"\x04\x08sesame",
    );
    store(&world.redis, 1, |n| format!("laravel_cache:category:{n}"), b"s:6:\"sesame\";");
    store(&world.redis, 0, |n| format!("order:{n}"), b"{\"value\":\"sesame\"}");
    store(&world.redis, 0, |n| format!("views:product:{n}"), b"7");
    store(&world.redis, 0, |n| format!("session:sesame{n:020}x"), b"sesame");
    for not_a_cache in ["lock:product", "product:page", "kept:product"] {
        store(&world.redis, 0, |n| format!("{not_a_cache}:{n}"), b"\x80\x05sesame");
    }
    (1..=200).for_each(|n| drop(world.redis.call(&format!("PERSIST kept:product:{n}"))));
    world.redis.call("SET site_menu sesame; LPUSH mail sesame");

    let (text, routes) = init(&world.redis.url(), &world.pg);
    let expected = [
        ":1:product:{id} \"products\"",
        "laravel_cache:category:{code} \"shop_category\"",
        "memo_product:{id} \"products\"",
        "profile/{id} '\"Accounts\"'",
    ];
    assert_eq!(routes, expected, "{text}");
    for part in [
        "db = 1",
        "# key = \":1:product:{id}:reviews\"",
        "they have no TTL",
        "\"80054e2e\"",
        "\"2180054e2e\"",
        "#   order:{...} (200 keys): holding keyv",
        "#   views:product:{...} (200 keys): they hold numbers",
        "#   session:{...} (200 keys): \"session\" suggests",
        "#   site_menu (1 key): holding text",
        "#   mail (1 key): they hold hashes, lists",
    ] {
        assert_has(&text, part);
    }
    world.settings(&text).succeed(&["check"]);
    let kept = world.settings(&BUILT.replace("product:", "kept:product:"));
    assert_has(kept.succeed(&["check"]), "its keys have no TTL");
}

#[test]
fn values_show_their_rows_by_any_indexed_column_on_a_cluster() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    pg.sql(
        "update products set name = md5('product' || id);
         create table people (id int primary key, slug text unique, bio text, status text);
         insert into people select n, translate(md5(n::text), '0123456789', 'ghijk-mnop')::char(9) || 'x', md5('bio' || n), 'active'
         from generate_series(1, 40) n;
         create table lines (basket int, product bigint references products, primary key (basket, product));
         insert into lines select n, n + 100 from generate_series(1, 40) n;
         create table store (key text primary key, value text);
         insert into store select 'thumbs|' || md5(n::text), md5('value' || n) from generate_series(1, 40) n",
    );
    let proxy = cluster.settings().start();
    store_rows(&proxy, &pg, "select 'a:' || id || ' active ' || bio from people", compressed);
    store_rows(&proxy, &pg, "select 'b:' || slug || ' ' || bio from people", |it| it);
    store_rows(
        &proxy,
        &pg,
        "select 'c:' || id % 2 || ':' || basket || ' ' || name from lines join products on id = product",
        |it| it,
    );
    store_rows(&proxy, &pg, "select ':1:' || key || ' ' || value from store", |it| it);
    store_rows(&proxy, &pg, "select 'd:' || id || ' active' from people", |it| it);
    store_rows(&proxy, &pg, "select 'cart:' || id || ' ' || bio from people", |it| it);
    pg.sql("update people set bio = md5(bio) where id <= 7");

    let (text, routes) = init(&cluster.url(), &pg);
    let expected = [
        ":1:{key} \"store\"",
        "a:{id} \"people\"",
        "b:{slug} \"people\"",
        r#"c:{id}:{basket} ['select given.* from lines own join products given on given."id" = own."product" where own."basket" = $2']"#,
    ];
    assert_eq!(routes, expected, "{text}");
    assert_eq!(text.matches("# 7 of 40 sampled values already disagree").count(), 2, "{text}");
    for part in [r"thumbs\|", "#   d:{...} (40 keys)", "\"cart\" suggests"] {
        assert_has(&text, part);
    }
    cluster.settings().postgres(&pg.url(), &text.replace("observe = true", "")).succeed(&["check"]);
}

#[test]
fn the_keys_of_libraries_get_routes_that_follow_their_rows() {
    let world = World::new();
    world.pg.sql(
        "create table django_session (session_key varchar(40) primary key); insert into django_session values ('k1'), ('k2');
         create table thumbnail_kvstore (key varchar(200) primary key, value text);
         insert into thumbnail_kvstore values ('sorl-thumbnail||image||a1'), ('sorl-thumbnail||image||b2');
         create table journal (words text)",
    );
    let digest = |table: &str| {
        format!("app:1:{}", sha1_smol::Sha1::from(format!("default:{table}")).hexdigest())
    };
    let changed = format!(
        "app:1:django.contrib.sessions.cached_dbk1 app:1:sorl-thumbnail||image||a1 {}",
        digest("products")
    );
    let kept = format!(
        "app:1:django.contrib.sessions.cached_dbk2 app:1:sorl-thumbnail||image||b2 app:1:django.contrib.sessions.cachek1 {}",
        digest("some query")
    );
    let keys = || changed.split(' ').chain(kept.split(' '));
    keys().for_each(|key| drop(world.redis.call(&format!("SET {key} sesame"))));

    let (text, _) = init(&world.redis.url(), &world.pg);
    for part in [
        "they live only in Redis",
        "they hang off cachalot's table keys",
        "no table whose changes can be followed",
    ] {
        assert_has(&text, part);
    }
    let sidecar = world.sidecar(&text.replace("observe = true", "build_timeout = '1s'"));
    keys().for_each(|key| {
        eventually(
            || sidecar.call(&format!("GET {key}; SET {key} v EX 600; TTL {key}")).ends_with("600"),
            true,
        )
    });
    world.pg.sql("delete from django_session where session_key = 'k1'; delete from thumbnail_kvstore where key like '%a1'; delete from products");
    eventually(|| world.redis.call(&format!("EXISTS {changed}; EXISTS {kept}")), "0; 4");
}
