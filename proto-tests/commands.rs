//! The subcommands other than `run`, and the admin port.

use std::process::Command;

use crate::rig::*;

fn snowshed(arguments: &[&str]) -> (String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_snowshed")).args(arguments).output().unwrap();
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn init_prints_a_config_that_serves_and_holds_no_password() {
    let world = World::new();
    world.pg.sql(r#"create schema s; create table s."Lines" ("Order" int, n int, note text, primary key ("Order", n)); insert into s."Lines" values (1, 2, 'x'); create table loose (a int)"#);
    let url = world.pg.url().replace("app@", "app:sesame@");
    let init = |tables: &[&str]| {
        snowshed(&[&["init", "--redis", &world.redis.url(), "--postgres", &url], tables].concat())
    };
    assert_has(init(&[]).1, r#"loose products s."Lines""#);
    assert_has(init(&["loose"]).1, "loose has no primary key");
    let (config, notes) = init(&["products", r#"s."Lines""#]);
    assert!(!config.contains("sesame") && notes.contains("SNOWSHED_POSTGRES_PASSWORD"));
    let sidecar = Settings::new(&world.redis.url())
        .routes(&config[config.find("[postgres]").unwrap()..])
        .start();
    sidecar.soon(
        "MGET products:1 s.Lines:1:2",
        r#"[{"id":1,"name":"p1"}, {"Order":1,"n":2,"note":"x"}]"#,
    );
}

#[test]
fn init_follows_a_table_with_its_children_and_what_they_refer_to() {
    let world = World::new();
    world.pg.sql(
        "create table orders (id int primary key);
        create table items (order_id int references orders, product bigint references products, primary key (order_id, product));
        create index on items (product); insert into orders values (1), (2); insert into items values (1, 5)",
    );
    let (redis, postgres) = (world.redis.url(), world.pg.url());
    let init = |table| {
        snowshed(&["init", "--redis", &redis, "--postgres", &postgres, table, "--children"])
    };
    assert_has(init("items").1, "no foreign key refers to");
    let config = init("orders").0;
    let settings = Settings::new(&redis).routes(&config[config.find("[postgres]").unwrap()..]);
    settings.succeed(&["check"]);
    let sidecar = settings.start();
    let order = r#"{"id":1,"items":[{"order_id":1,"product":5,"products":{"id":5,"name":"p5"}}]}"#;
    sidecar.cache("orders:1", order);
    assert_eq!(sidecar.call("GET orders:2"), r#"{"id":2,"items":[]}"#);
    world.pg.sql("update products set name = 'new' where id = 5");
    sidecar.soon("GET orders:1", &order.replace("p5", "new"));
}

#[test]
fn check_passes_a_sound_setup_and_changes_nothing() {
    let world = World::new();
    world.pg.set("max_slot_wal_keep_size", "-1");
    let report = world.settings(PRODUCTS).succeed(&["check"]);
    for advice in
        ["max_slot_wal_keep_size", "appendonly yes", "maxmemory", "snowshed setup", "faults: 0"]
    {
        assert_has(&report, advice);
    }
    assert_eq!(
        (world.redis.call("DBSIZE"), world.pg.sql("select count(*) from pg_publication")),
        ("0".into(), "0".into())
    );
}

#[test]
fn check_reports_every_fault_at_once_with_its_remedy() {
    let redis = Redis::configured(
        "user shed on >pw ~snowshed:* +@all -xadd -eval\n",
        &["--maxmemory", "50mb"],
    );
    let pg = Postgres::start(&["wal_level=replica"]);
    pg.as_superuser(
        "alter role app noreplication; create table secret (id int primary key); create table hidden (id int primary key);
         grant select on hidden to app; alter table hidden enable row level security; set role app; create table loose (id int)",
    );
    pg.set("synchronous_standby_names", "*");
    let tables = ["secret", "hidden", "loose"]
        .map(|table| format!("[[route]]\nkey = '{table}:{{id}}'\ntable = '{table}'\n"))
        .concat();
    let routes = format!(
        "{tables}[[route]]\nkey = 'q:{{a}}:x'\nquery = 'select 1 from secret where id = $1'\n[[route]]\nkey = 'q:1:{{b}}'\nquery = 'select $1::int'"
    );
    let report = Settings::new(&format!("redis://shed:pw@127.0.0.1:{}", redis.port()))
        .postgres(&pg.url(), &routes)
        .fail(&["check"]);
    let remedies = [
        "ALTER SYSTEM SET wal_level = logical",
        "ALTER ROLE app REPLICATION",
        "GRANT SELECT ON public.secret TO app",
        "BYPASSRLS",
        "REPLICA IDENTITY FULL",
        "CREATE INDEX ON public.loose",
        "synchronous_standby_names",
        "ACL SETUSER shed +eval +xadd ~hidden:*",
        "maxmemory-policy",
        "overlap",
        "permission denied for table secret",
    ];
    remedies.iter().for_each(|remedy| assert_has(&report, remedy));
    assert_has(
        Settings::new(&redis.url()).postgres(&pg.standby().url(), PRODUCTS).fail(&["check"]),
        "is a standby",
    );
}

#[test]
fn teardown_removes_all_that_setup_made() {
    let world = World::new();
    let settings = ["logical", "outbox"]
        .map(|changes| world.settings(&format!("changes = '{changes}'\n{PRODUCTS}")));
    let traces = || {
        let counts = [
            "pg_replication_slots",
            "pg_publication",
            "pg_trigger where not tgisinternal",
            "pg_class where relname ~ 'snowshed'",
        ];
        counts.map(|from| world.pg.sql(&format!("select count(*) from {from}"))).concat()
    };
    assert_has(settings[0].succeed(&["setup", "--print"]), "pg_create_logical_replication_slot");
    assert_eq!(traces(), "0000");
    settings.iter().cycle().take(4).for_each(|it| drop(it.succeed(&["setup"])));
    let mut sidecar = settings[0].start();
    assert_has(settings[0].fail(&["teardown"]), "a sidecar is using the replication slot");
    sidecar.process.stop("TERM");
    settings.iter().for_each(|it| drop(it.succeed(&["teardown"])));
    assert_eq!(traces(), "0000");
}

#[test]
fn warm_fills_keys_that_the_feed_then_keeps_current() {
    let world = World::new();
    let settings = world.settings(&format!("{SLOW}{PRODUCTS}"));
    world.setup(PRODUCTS);
    settings.start().process.stop("TERM");
    world.redis.call("SET product:2 mine");
    assert_has(settings.fail(&["warm", "nope"]), "choose from product:{id}");
    assert_has(settings.succeed(&["warm", "product:{id}"]), "filled 999 keys");
    world.pg.sql("update products set name = 'new' where id = 1");
    settings.start().soon("MGET product:1 product:2", "[new, mine]");
    assert_eq!(world.redis.list("KEYS product:*").len(), 1000);
}

#[test]
fn audit_finds_and_repairs_stale_keys() {
    let world = World::new();
    let (settings, _sidecar) =
        (world.settings(&format!("{SLOW}{PRODUCTS}")), world.sidecar(PRODUCTS));
    world.redis.call("MSET product:1 p1 product:2 wrong product:5000 gone product:2:views 7");
    let report = settings.fail(&["audit"]);
    ["stale: product:2\n", "stale: product:5000\n", "3 keys checked, 2 stale"]
        .iter()
        .for_each(|line| assert_has(&report, line));
    settings.succeed(&["audit", "--repair"]);
    assert_eq!(world.redis.call("EXISTS product:1 product:2:views product:2 product:5000"), "2");
}

#[test]
fn audit_does_not_count_a_change_in_flight() {
    let world = World::new();
    world.setup(PRODUCTS);
    let leader = world.sidecar(PRODUCTS);
    leader.soon("GET product:1", "p1");
    leader.process.signal("STOP");
    world.pg.sql("update products set name = 'new' where id = 1");
    let before = world.pg.loads();
    std::thread::scope(|scope| {
        let audit =
            scope.spawn(|| world.settings(&format!("{SLOW}{PRODUCTS}")).succeed(&["audit"]));
        eventually(|| world.pg.loads() > before, true);
        leader.process.signal("CONT");
        assert_has(audit.join().unwrap(), "1 keys checked, 0 stale");
    });
}

#[test]
fn explain_says_why_and_keeps_escapes_off_the_terminal() {
    let world = World::new();
    let explain = |key: &str| world.settings(PRODUCTS).succeed(&["explain", key]);
    world.redis.call("SET product:2 \u{1b}[2Jold");
    let cases = [
        ("product:007", "stored as product:7"),
        ("product:7", "postgres  p7"),
        ("product:2", "DIFFERS"),
        ("product:x", "not an integer"),
        ("product:5000", "GET gives nil"),
        ("other", "only forwards"),
    ];
    for (key, expected) in cases {
        let said = explain(key);
        assert!(said.contains(expected) && !said.contains('\u{1b}'), "{said}");
    }
    assert_eq!(world.redis.call("DBSIZE"), "1");
}

#[test]
fn top_shows_rates_and_hot_keys_which_metrics_never_hold() {
    let world = World::new();
    let sidecar = world.sidecar(&PRODUCTS.replace("product:", "pro\"duct\\:"));
    let top = || {
        sidecar.client().call(&["GET pro\"duct\\:777"; 500].join("; "));
        snowshed(&["top", "--admin", &format!("127.0.0.1:{}", sidecar.admin)]).0
    };
    eventually(
        || {
            ["feed live", "of 2000 queries/s", "duct\\:{id}", ":777"]
                .map(|part| top().contains(part))
        },
        [true; 4],
    );
    let metrics = sidecar.http("/metrics");
    assert!(
        metrics.contains(r#"snowshed_queries_total{route="pro\"duct\\:{id}"} 1"#)
            && !metrics.contains(":777"),
        "{metrics}"
    );
}

#[test]
fn flags_beat_variables_which_beat_the_file_and_logs_can_be_json() {
    let world = World::new();
    let settings = Settings::new(&format!("redis://127.0.0.1:{}", free_port()))
        .top("admin = 'unix:/nowhere/admin'");
    let variables = format!(
        "export SNOWSHED_REDIS={} SNOWSHED_POSTGRES={} SNOWSHED_ROUTE='p:{{id}}=products' SNOWSHED_ADMIN=unix:/nowhere/too SNOWSHED_LOG_FORMAT=json",
        world.redis.url(),
        world.pg.url()
    );
    let sidecar = settings.after(&variables).start();
    sidecar.soon("GET p:1", r#"{"id":1,"name":"p1"}"#);
    assert!(sidecar.process.log().lines().all(|line| {
        serde_json::from_str::<serde_json::Value>(line)
            .is_ok_and(|line| line["message"].is_string())
    }));
    let (_, complaint) = snowshed(&["check", "--redis", "redis://:se/same@host", "--route", "a=b"]);
    assert!(!complaint.contains("same"));
}

#[test]
fn check_names_a_route_that_matches_nothing_or_cannot_load_and_no_false_overlap() {
    let world = World::new();
    let built = |key| {
        format!(
            "[[route]]\nkey = '{key}'\nloader = 'client'\ndepends_on = [{{ table = 'products' }}]\n"
        )
    };
    let settings = world.settings(&(built("org:{org}:pens:{id}") + &built("org:{org}:inks:{id}")));
    assert!(!settings.succeed(&["check"]).contains("no sampled key"));
    world.redis.call("SET org:1:pens:2 v EX 600");
    let report = settings.succeed(&["check"]);
    assert_has(&report, "no sampled key in Redis matches \"org:{org}:inks:{id}\";");
    assert!(!report.contains("overlap"), "{report}");

    let several = world.settings("[[route]]\nkey = 'names'\nquery = 'select name from products'");
    assert_has(several.fail(&["check"]), "it gives several rows");
    assert_has(several.refusal(), "it gives several rows");

    world.pg.sql("create table ticks (id int) partition by list (id)");
    (0..9).for_each(|n| {
        drop(
            world.pg.sql(&format!("create table ticks_{n} partition of ticks for values in ({n})")),
        )
    });
    let report = world.settings("[[route]]\nkey = 'tick:{id}'\ntable = 'ticks'").fail(&["check"]);
    assert_eq!(report.matches("cannot be followed").count(), 1, "{report}");
    assert_has(&report, "The same goes for other partitions");
}

#[test]
fn warm_fills_a_lone_key_and_says_what_it_skips() {
    let world = World::new();
    let routes = "[[route]]\nkey = 'total'\nquery = 'select count(*) from products'\n\
                  [[route]]\nkey = 'over:{id}'\nquery = 'select count(*) from products where id > $1'\n";
    let said = world.settings(&format!("{routes}{BUILT}")).succeed(&["warm"]);
    for part in
        ["total: filled 1 keys", "over:{id}: skipped, as it has no `keys`", "product:{id}: skipped"]
    {
        assert_has(&said, part);
    }
    assert_eq!(world.redis.call("GET total"), "1000");
}

#[test]
fn init_leaves_out_what_can_make_no_route_and_the_rest_passes_check() {
    let world = World::new();
    world.pg.sql(
        "create table switches (is_on bool primary key); create table notes (product bigint references products, words text);
         create table sales (id int primary key, product bigint references products) partition by list (id);
         create table sales_1 partition of sales for values in (1)",
    );
    world.pg.as_superuser(
        "create table hidden (id int primary key, product bigint references products)",
    );
    let mut init = std::process::Command::new(env!("CARGO_BIN_EXE_snowshed"));
    let output = init
        .args(["init", "--children", "products", "switches", "--postgres", &world.pg.url()])
        .output()
        .unwrap();
    let [text, notes] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(
        output.status.success() && text.contains("from sales child") && !text.contains("sales_1"),
        "{text}{notes}"
    );
    ["left out: switches", "leaves out notes", "leaves out hidden"]
        .iter()
        .for_each(|part| assert_has(&notes, part));
    world.settings(&text[text.find("[[route]]").unwrap()..]).succeed(&["check"]);
}
