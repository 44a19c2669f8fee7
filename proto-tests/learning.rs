//! `snowshed learn`, between an application and both of its servers.

use std::io::{Read, Write};
use std::process::Command;

use postgres::types::ToSql;
use postgres::{NoTls, SimpleQueryMessage};

use crate::rig::*;

const SHOP: &str = "
    update products set name = md5('product' || id);
    create table members (id uuid primary key, email text unique, nickname text);
    insert into members select md5('id' || n)::uuid, n || '@sesame.example', md5('member' || n) from generate_series(1, 20) n;
    alter table members replica identity full;
    create table lines (basket int, product bigint, primary key (basket, product));
    insert into lines select n, n * 2 from generate_series(1, 20) n;
    create table notices (id int primary key, words text); insert into notices values (1, md5('notice'));
    create table visits (id int primary key, path text); insert into visits values (1, md5('visit'));
    create table journal (words text); insert into journal values (md5('journal'))";

struct Learning {
    process: Process,
    port: u16,
    sql_port: u16,
}

impl Server for Learning {
    fn port(&self) -> u16 {
        self.port
    }
}

impl Learning {
    fn start(world: &World, postgres_url: &str) -> Self {
        let (mut process, port, sql_port) = (Process::new(), free_port(), free_port());
        let mut command = Command::new("sh");
        command.args(["-c", "exec \"$@\" > \"$0\""]).arg(process.path("learnt.toml"));
        command.args([
            env!("CARGO_BIN_EXE_snowshed"),
            "learn",
            "--redis",
            &world.redis.url(),
            "--postgres",
            postgres_url,
        ]);
        command.args([
            "--listen",
            &format!("127.0.0.1:{port}"),
            "--postgres-listen",
            &format!("127.0.0.1:{sql_port}"),
        ]);
        process.spawn(&mut command);
        eventually(|| process.log().contains("Point the application") || process.has_ended(), true);
        assert!(!process.has_ended(), "{}", process.log());
        Self { process, port, sql_port }
    }

    fn visitor(&self) -> Visitor {
        let url = format!("postgres://app@127.0.0.1:{}/shop", self.sql_port);
        Visitor { cache: self.client(), db: postgres::Client::connect(&url, NoTls).unwrap() }
    }

    /// What it prints from its first route on, which holds no value.
    fn finish(mut self) -> String {
        assert!(self.process.stop("INT").success(), "{}", self.process.log());
        let text = std::fs::read_to_string(self.process.path("learnt.toml")).unwrap();
        assert!(!(self.process.log() + &text).contains("sesame"), "{text}");
        text.split_once("\"off\"\n").unwrap().1.into()
    }
}

struct Visitor {
    cache: Client,
    db: postgres::Client,
}

impl Visitor {
    /// With binary parameters.
    fn extended(&mut self, sql: &str, parameter: &(dyn ToSql + Sync)) -> String {
        self.db
            .query(sql, &[parameter])
            .unwrap()
            .iter()
            .map(|row| row.get::<_, String>(0))
            .collect()
    }

    fn simple(&mut self, sql: &str) -> String {
        let first = |it: &SimpleQueryMessage| {
            if let SimpleQueryMessage::Row(row) = it { row.get(0).map(str::to_owned) } else { None }
        };
        self.db.simple_query(sql).unwrap().iter().filter_map(first).collect()
    }

    fn cached(&mut self, key: &str, build: impl FnOnce(&mut Self) -> String) -> String {
        match self.cache.call(&format!("GET {key}")) {
            nil if nil == NIL => {
                let value = format!("<{}>", build(self));
                self.cache.call(&format!("SET {key} {value} EX 600"));
                value
            }
            value => value,
        }
    }

    fn product(&mut self, id: i64) -> String {
        self.extended("select name from products where id = $1", &id)
    }

    /// What every request does, so that it falls inside other visitors' builds.
    fn browse(&mut self) {
        self.cache.call("GET browsing");
        self.simple("select path from visits");
    }
}

fn digest(n: i64) -> String {
    sha1_smol::Sha1::from(n.to_string()).hexdigest()
}

/// For each key, the tables that its route follows, with a star on those that it follows as wholes.
fn followed(world: &World, routes: &str) -> Vec<String> {
    let settings = world.settings(&routes.replace("observe = true", ""));
    let report: serde_json::Value =
        serde_json::from_str(&settings.succeed(&["check", "--format", "json"])).unwrap();
    let config: toml::Table = routes.parse().unwrap();
    let shown = |(route, checked): (&toml::Value, &serde_json::Value)| {
        assert_eq!(route["observe"].as_bool(), Some(true));
        let table = |it: &serde_json::Value| {
            let star = if it["deletes"].to_string().contains("every") { "*" } else { "" };
            it["table"].as_str().unwrap().replace("public.", "") + star
        };
        let tables = std::collections::BTreeSet::from_iter(
            checked["dependencies"].as_array().unwrap().iter().map(table),
        );
        format!("{}: {}", route["key"].as_str().unwrap(), Vec::from_iter(tables).join(" "))
    };
    let mut all: Vec<_> = config["route"]
        .as_array()
        .unwrap()
        .iter()
        .zip(report["routes"].as_array().unwrap())
        .map(shown)
        .collect();
    all.sort();
    all
}

#[test]
fn each_build_gets_its_own_sql_though_another_visitor_works_inside_it() {
    let world = World::new();
    world.pg.sql(SHOP);
    let learning = Learning::start(&world, &world.pg.url());
    let (mut ann, mut bob) = (learning.visitor(), learning.visitor());
    for n in 1..=12_i64 {
        let mut meanwhile = |value: String| {
            (n % 4 != 0).then(|| bob.browse());
            value
        };
        let email = format!("{n}@sesame.example");
        ann.cached(&format!("member:{email}"), |it| {
            meanwhile(it.simple(&format!(
                "select nickname from members where email = '{email}' /* sesame */"
            )))
        });
        ann.cached(&format!("basket-{n:03}"), |it| {
            // Only some builds read the notices, and no value shows that.
            (n % 6 == 0).then(|| it.simple("select count(*) from notices where words <> 'sesame'"));
            meanwhile(it.extended(
                "select name from lines join products on id = product where basket = $1",
                &(n as i32),
            ))
        });
        ann.cached(&format!("search:{}", digest(n)), |it| {
            meanwhile(it.simple(&format!("select name from products where id in ({n}00, {n}01)")))
        });
        let name = ann.product(n + 500);
        ann.cached(&format!("card:{}", n + 500), |_| meanwhile(name));
        // The inner key is a hit by now, so none of its SQL runs.
        ann.cached(&format!("page:{}", n + 500), |it| {
            meanwhile(it.cached(&format!("card:{}", n + 500), |_| unreachable!()))
        });
        let slug = ["about", "jobs", "terms-of-use"][n as usize % 3];
        ann.cached(&format!("text:{slug}"), |it| {
            it.simple(&format!(
                "select words from notices where '{slug}' > '' union all table journal"
            ))
        });
        let n = n + 200;
        if ann.cache.call(&format!("HGETALL row:{n}")) == "[]" {
            let name = ann.product(n);
            ann.cache.call(&format!("MULTI; HSET row:{n} name {name}; EXPIRE row:{n} 600; EXEC"));
        }
    }
    let routes = learning.finish();
    let expected = [
        "basket-{basket:03}: lines notices* products",
        "card:{id}: products",
        "member:{email}: members",
        "page:{id}: products",
        "row:{id}: products",
        "search:{part}: products*",
        "text:{part}: notices*",
    ];
    assert_eq!(followed(&world, &routes), expected, "{routes}");
    for part in [
        "12 times before the miss",
        "ignore_tables = [\"journal\"]",
        "type = \"hash\"",
        "#   browsing (1 key): they were never filled",
    ] {
        assert_has(&routes, part);
    }

    let sidecar = world.sidecar(&routes.replace("observe = true", "build_timeout = '1s'"));
    let keys = "card:501 page:501 page:502 basket-001";
    keys.split(' ').for_each(|key| {
        eventually(
            || sidecar.call(&format!("GET {key}; SET {key} v EX 600; TTL {key}")).ends_with("600"),
            true,
        )
    });
    world.pg.sql("update products set name = 'new' where id = 501");
    eventually(|| world.redis.call(&format!("MGET {keys}")), "[(nil), (nil), v, v]");
}

#[test]
fn a_pool_that_lends_one_connection_to_everybody_does_not_widen_a_route() {
    let world = World::new();
    world.pg.sql(SHOP);
    let learning = Learning::start(&world, &world.pg.url());
    let (mut pool, mut other) = (learning.visitor(), learning.client());
    for n in 1..=12_i64 {
        other.call(&format!("GET product:{}", n + 100));
        pool.cache.call(&format!("GET product:{n}"));
        let (theirs, ours) = (pool.product(n + 100), pool.product(n));
        (n % 3 == 0).then(|| pool.simple("select path from visits"));
        other.call(&format!("SET product:{} {theirs}", n + 100));
        pool.cache.call(&format!("SET product:{n} {ours}"));
    }
    let routes = learning.finish();
    assert_eq!(followed(&world, &routes), ["product:{id}: products"], "{routes}");
}

#[test]
fn version_keys_get_the_tables_of_the_keys_that_hang_off_them() {
    let world = World::new();
    world.pg.sql(SHOP);
    let learning = Learning::start(&world, &world.pg.url());
    let mut ann = learning.visitor();
    let table_key = format!(":1:{}", sha1_smol::Sha1::from("default:members").hexdigest());
    for n in 1..=4 {
        for (function, version, sql) in [
            ("news", "Ab3dEf", "select words from notices"),
            ("total", "Zz9+Qq", "select count(*) from lines"),
        ] {
            ann.cache.call(&format!(
                "MGET app_{function}_memver; SETNX app_{function}_memver {version}"
            ));
            ann.cached(&format!("app_{}{version}", &digest(n)[..16]), |it| it.simple(sql));
        }
        // With cachalot, even the build of another key may run no SQL.
        ann.cache.call(&format!("MSET {table_key} 1.5 :1:{} rows", digest(n)));
        ann.cached(":1:count", |it| {
            it.cache.call(&format!("MGET {table_key} :1:{}", digest(n))).len().to_string()
        });
    }
    let routes = learning.finish();
    let found = followed(&world, &routes);
    for route in [
        "app_news_memver: notices",
        "app_total_memver: lines",
        ":1:count: members",
        &format!("{table_key}: members"),
    ] {
        assert!(found.contains(&route.to_owned()), "{found:?} {routes}");
    }
    assert_has(&routes, "#   app_{...} (8 keys): they hang off Flask-Caching's version keys");
    assert_has(&routes, "#   :1:{...} (4 keys): they hang off cachalot's table keys");
}

#[test]
fn no_route_takes_sessions_locks_counters_flags_or_queues() {
    let world = World::new();
    world.pg.sql(SHOP);
    let learning = Learning::start(&world, &world.pg.url());
    let mut ann = learning.visitor();
    for n in 1..=8 {
        // No word says that these are sessions, and they hold a row's text.
        let (visitor, row) = (format!("v:{}", digest(n)), "select name from products where id = 1");
        let name = ann.cached(&visitor, |it| it.simple(row));
        ann.cache.call(&format!("GET {visitor}"));
        ann.simple(row);
        ann.cache.call(&format!("SET {visitor} {name}sesame{n}"));
        ann.cached(&format!("w:{}", digest(n)), |it| it.simple(row));
        ann.cache.call(&format!("GET w:{0}; EXPIRE w:{0} 900", digest(n)));
        ann.cached(&format!("session:{}", digest(n)), |it| it.simple(row));
        ann.cached(&format!("paid:{}", digest(n)), |it| {
            it.simple(&format!("update visits set path = path; {row}"))
        });
        ann.cached(&format!("mailed:{n}"), |it| it.product(n)[..0].into());
        ann.cache.call(&format!("MGET tries:{n} turn:{n}"));
        ann.product(n);
        let basket = n + 10;
        ann.cache
            .call(&format!("SET tries:{n} {n}0; SET turn:{n} t{n} NX EX 9; GET total:{basket}"));
        let total = ann.simple(&format!("select sum(product) from lines where basket = {basket}"));
        ann.cache.call(&format!("SET total:{basket} {total} NX"));
        ann.cache.call(&format!("SET busy:{n} sesame NX EX 9"));
        ann.cached(&format!("views:{n}"), |it| it.product(n).len().to_string());
        ann.cache.call(&format!("APPEND views:{n} 1; LPUSH work {n}; INCR user:{n}:visits"));
        let email = format!("{n}@sesame.example");
        ann.cached(&format!("user:{}", email.replace('@', ":")), |it| {
            it.extended(
                "select nickname from members where replace(email, '@', ':') = $1",
                &email.replace('@', ":"),
            )
        });
    }
    let routes = learning.finish();
    assert_eq!(
        followed(&world, &routes),
        ["total:{basket}: lines", "user:{part}: members*"],
        "{routes}"
    );
    for part in [
        "except = [\"user:*:visits\"]",
        "v:{...} (8 keys): they are read, changed and stored again",
        "each use renews their TTL",
        "\"session\" suggests",
        "their builds write to Postgres",
        "they all hold the same value",
        "numbers that no statement gave",
        "stored with NX",
        "busy:{...} (8 keys): they are stored with no miss before",
        "views:{...} (8 keys): they are changed in place",
        "work (1 key): they are changed in place",
    ] {
        assert_has(&routes, part);
    }
}

#[test]
fn both_conversations_pass_as_they_are_under_the_applications_own_login() {
    let world = World::new();
    world.pg.as_superuser("create role other login password 'open sesame'");
    let rules = "host all other 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n";
    std::fs::write(world.pg.as_superuser("show hba_file"), rules).unwrap();
    world.pg.as_superuser("select pg_reload_conf()");
    let learning = Learning::start(&world, &world.pg.url());
    let as_other = |password: &str| {
        postgres::Client::connect(
            &format!(
                "host=127.0.0.1 port={} user=other dbname=shop password='{password}'",
                learning.sql_port
            ),
            NoTls,
        )
    };
    eventually(
        || as_other("wrong").err().and_then(|it| it.code().map(|it| it.code().to_owned())),
        Some("28P01".into()),
    );
    assert_eq!(
        as_other("open sesame")
            .unwrap()
            .query_one("select user::text", &[])
            .unwrap()
            .get::<_, &str>(0),
        "other"
    );

    let (mut ann, large) = (learning.visitor(), "sesame".repeat(3 << 20));
    assert!(ann.extended("select $1::text", &large) == large);
    assert!(ann.db.query("select 1 / 0", &[]).is_err());
    let (mut copy, mut copied) =
        (ann.db.copy_in("copy products from stdin").unwrap(), String::new());
    copy.write_all(b"5000\tcopied\n").unwrap();
    copy.finish().unwrap();
    ann.db
        .copy_out("copy (select name from products where id = 5000) to stdout")
        .unwrap()
        .read_to_string(&mut copied)
        .unwrap();
    assert_eq!(copied, "copied\n");
    let cancel = ann.db.cancel_token();
    std::thread::scope(|threads| {
        let sleeping = threads.spawn(|| ann.db.simple_query("select pg_sleep(600)").is_err());
        eventually(|| world.pg.waiting_for("PgSleep"), "1");
        cancel.cancel_query(NoTls).unwrap();
        assert!(sleeping.join().unwrap());
    });

    let script = format!(
        "HELLO 3; SET large {large}; STRLEN large; SELECT 99; MULTI; GET a; EXEC; nonsense; SUBSCRIBE news; PING"
    );
    let after_hello =
        |mut client: Client| client.call(&script).split_once("; ").unwrap().1.to_owned();
    assert_eq!(after_hello(learning.client()), after_hello(world.redis.client()));
    // Its tap has kept its place through all that.
    for n in 1..=3 {
        ann.cached(&format!("product:{n}"), |it| it.product(n));
    }
    assert!(learning.process.peak_kib() < 256 << 10);
    assert_eq!(followed(&world, &learning.finish()), ["product:{id}: products"]);
}

#[test]
fn tables_are_found_on_a_search_path_of_the_applications_own() {
    let world = World::new();
    world.pg.sql(
        "create schema a; create schema b; create table a.pages as table products; create table a.menus as table products;
         create table b.menus as table products; update a.pages set name = md5(name); update b.menus set name = md5(id::text);
         alter table a.pages add primary key (id); alter table a.menus add primary key (id); alter table b.menus add primary key (id)",
    );
    let learning = Learning::start(&world, &world.pg.url());
    let mut ann = learning.visitor();
    ann.simple("set search_path = b, a");
    for (n, table) in (1..=6).zip(["pages", "menus"].iter().cycle()) {
        ann.cached(&format!("{table}:{n}"), |it| {
            it.simple(&format!("select {table}.name from {table} where id = {n}"))
        });
    }
    let routes = learning.finish();
    assert_eq!(
        followed(&world, &routes),
        ["menus:{id}: a.menus b.menus*", "pages:{id}: a.pages"],
        "{routes}"
    );
}

#[test]
fn state_that_is_stored_after_a_miss_with_a_rows_text_gets_no_route() {
    let world = World::new();
    world.pg.sql(SHOP);
    world.pg.sql("create table pages (slug text primary key, body text); insert into pages select 'page-' || n, md5('page' || n) from generate_series(1, 9) n");
    let learning = Learning::start(&world, &world.pg.url());
    let mut ann = learning.visitor();
    for n in 1..=8 {
        let token = format!("Xk3jQ9aBc{n}d7Fgh12LmNoPq");
        let (visitor, row) = (format!("v:{}", digest(n)), "select name from products where id = 1");
        let value = ann.cached(&visitor, |it| it.simple(row));
        ann.cache.call(&format!("GET {visitor}"));
        ann.cache.call(&format!("SET {visitor} {value} EX 600"));
        // Two builds at once can look the same, but only now and then.
        let (card, row_of_card) = (
            format!("card:{}", digest(n)),
            format!("select body from pages where slug = 'page-{n}'"),
        );
        let value = ann.cached(&card, |it| it.simple(&row_of_card));
        ann.cache.call(&format!("GET {card}"));
        if n == 1 {
            ann.cache.call(&format!("SET {card} {value} EX 600"));
        }
        ann.cached(&format!("guest:{}", digest(n)), |it| it.simple(row)[..0].to_owned() + &token);
        ann.cached(&format!("grant:{n}"), |it| format!("{},token={token}", it.product(n)));
        for name in ["editLock", "cart", "2fa"] {
            ann.cached(&format!("{name}:{n}"), |it| it.product(n));
        }
        let slug = format!("page-{n}");
        ann.cached(&format!("c:{slug}"), |it| {
            it.extended("select body from pages where slug = $1", &slug)
        });
        ann.cache.call(&format!("SET c:{slug}.busy 1 NX EX 9; SET c:{token} sesame EX 900"));
    }
    let routes = learning.finish();
    assert_eq!(followed(&world, &routes), ["c:{slug}: pages", "card:{part}: pages*"], "{routes}");
    for part in [
        "\"c:*.busy\"",
        &format!("\"c:{}\"", "?".repeat(23)),
        "each use renews their TTL",
        "they name no row and hold no row's text",
        "they hold a token that no row has",
        "\"lock\" suggests",
        "\"cart\" suggests",
        "\"2fa\" suggests",
    ] {
        assert_has(&routes, part);
    }
}

#[test]
fn ids_that_coincide_and_statements_that_postgres_refuses_leave_a_route_wide_enough() {
    let world = World::new();
    world.pg.sql(SHOP);
    world.pg.sql(
        "create table cards (id bigint primary key, title text, product bigint);
         insert into cards select n, md5('card' || n), n from generate_series(1, 9) n;
         create schema news; create view news.latest as select * from notices",
    );
    let learning = Learning::start(&world, &world.pg.url());
    let mut ann = learning.visitor();
    for n in 1..=8 {
        ann.cached(&format!("card:{n}"), |it| {
            it.simple(&format!("select title, product from cards where id = {n}")) + &it.product(n)
        });
        ann.cached(&format!("front:{}", n + 20), |it| {
            it.product(n + 20) + &it.simple("select words from news.latest where '1'::int + -'1'::int = -'0'::int and time with time zone '10:00' is not null")
        });
    }
    let routes = learning.finish();
    assert_eq!(
        followed(&world, &routes),
        ["card:{id}: cards products*", "front:{id}: notices* products"],
        "{routes}"
    );
}
