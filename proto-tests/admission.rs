//! A slip stops a rollout, a migration that breaks one route stops no pod, and `setup` alone gives
//! a feed.

use crate::rig::*;

const NOTES: &str = "[[route]]\nkey = 'note:{id}'\ntable = 'products'\nvalue = 'note'\n";

fn await_records(world: &World, count: usize) {
    eventually(|| world.redis.call("HLEN snowshed:1:{feed}:routes"), count.to_string());
}

#[test]
fn check_run_and_a_reload_refuse_the_same_new_routes() {
    let world = World::new();
    world.pg.sql(
        "create table brands (id bigint primary key, label text); create materialized view branded as select * from brands;
         create table users (id int primary key, name text, password_hash text, password_changed_at date);
         create function brand_of(n bigint) returns text stable language sql as 'select label from branded where id = n'",
    );
    world.redis.call("HSET taken:1 field v");
    world.redis.call("HSET taken:2 field v");
    let running = world.sidecar(PRODUCTS);
    let users = "depends_on = [{ table = 'users', columns = ['id'] }]";
    for (route, remedy) in [
        ("query = 'select label from branded where id = $1'", "ignore_tables = [\"branded\"]"),
        ("table = 'products'\nvalue = 'brand_of(id)'", "it reads branded"),
        ("table = 'products'\nwhere = \"current_date > '2020-01-01'\"", "a `ttl` that it can be wrong for"),
        ("table = 'products'\nvalue = \"'today'::date\"", "a `ttl` that it can be wrong for"),
        ("table = 'users'", "holds password_hash, which"),
        ("table = 'users'\nvalue = 'to_jsonb(users)'", "with password_hash"),
        (&format!("query = 'select * from users where id = $1'\ntype = 'hash'\n{users}"), "with password_hash"),
        (&format!("query = 'select json_agg(u) from (select * from users where id = $1) u'\n{users}"), "with password_hash"),
        (&format!("query = 'select json_agg(u) from (select * from users where id = $1 limit 3) u'\n{users}"), "with password_hash"),
    ].map(|(route, remedy)| (format!("key = 'x:{{id}}'\n{route}"), remedy)).into_iter().chain([("key = 'taken:{id}'\ntable = 'products'".into(), "another type")]) {
        let settings = world.settings(&format!("{PRODUCTS}[[route]]\n{route}"));
        for said in [settings.fail(&["check"]), settings.refusal()] {
            assert_has(&said, remedy);
            assert_has(&said, "snowshed.toml, line 1");
        }
        running.rewrite(&world.settings("= not TOML"));
        running.process.signal("HUP");
        eventually(|| running.problems("config").contains("TOML"), true);
        running.rewrite(&settings);
        running.process.signal("HUP");
        eventually(|| running.problems("config").contains(remedy), true);
    }
    assert_eq!(running.metric("reloads_total"), 0.0);
}

#[test]
fn a_route_that_says_what_it_means_is_served() {
    let world = World::new();
    world.pg.sql("create table users (id int primary key, name text, password_hash text); insert into users values (1, 'Ann', 'sesame')");
    let routes = "[[route]]\nkey = 'total'\nquery = 'select count(*) + 0 * extract(day from now()) from products'\nconsistency = 'ttl'
        [[route]]\nkey = 'count:{id}'\nquery = 'select count(*) from users join products using (id) where id = $1'
        depends_on = [{ table = 'users', columns = ['id'] }]\nignore_tables = ['products']
        [[route]]\nkey = 'user:{id}'\ntable = 'users'\nvalue = \"to_jsonb(users) - 'password_hash'\"
        [[route]]\nkey = 'age:{id}'\ntable = 'users'\nvalue = \"age(date '2031-01-01', date '2030-01-01') || ' now'\"";
    world.settings(routes).succeed(&["check"]);
    let sidecar = world.sidecar(routes);
    assert_eq!(
        sidecar.call("MGET total count:1 user:1 age:1"),
        r#"[1000, 1, {"id": 1, "name": "Ann"}, 1 year now]"#
    );
    assert_eq!(sidecar.metric("problems"), 0.0);
}

#[test]
fn a_pod_starts_though_a_migration_has_broken_one_route_which_then_fails_safe() {
    let world = World::new();
    world.pg.sql("alter table products add note text; create table extra (note text); create view shown as select 'a' as note");
    let viewed = "[[route]]\nkey = 'shown:{id}'\ntable = 'products'\nvalue = '(table shown)'\n";
    let routes = format!("{PRODUCTS}{NOTES}{viewed}");
    world.setup(&routes);
    let mut first = world.sidecar(&routes);
    first.cache("shown:1", "a");
    await_records(&world, 3);
    first.process.stop("TERM");
    world.pg.sql("alter table products rename note to remark; insert into extra values ('b'); create or replace view shown as table extra");

    let sidecar = world.settings(&routes).serve();
    sidecar.cache("product:1", "p1");
    assert_has(sidecar.call("GET note:1"), "-TRYAGAIN");
    assert_has(sidecar.problems("unfollowed"), "extra has no replica identity");
    sidecar.soon("GET shown:1", "b");
    world.pg.sql("update extra set note = 'c'");
    sidecar.soon("GET shown:1", "c");
    assert!(world.redis.life("shown:1") <= 1000);
    assert_has(world.settings(&routes.replace("'note'", "'nmae'")).refusal(), "nmae");

    world.pg.sql("alter table products rename remark to note; create or replace view shown as select 'd' as note");
    sidecar.cache("shown:1", "d");
    sidecar.settle();
}

#[test]
fn a_stock_postgres_needs_only_setup_and_can_move_to_logical_replication_later() {
    let world = World::new();
    world.pg.as_superuser("alter role app noreplication");
    assert_has(world.settings(PRODUCTS).refusal(), "run `snowshed setup`");
    assert_has(world.settings(PRODUCTS).succeed(&["setup"]), "outbox");
    let sidecar = world.sidecar(PRODUCTS);
    sidecar.cache("product:1", "p1");
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.cache("product:1", "new");

    let strict = format!("{PRODUCTS}consistency = 'strict'");
    assert_has(world.settings(&strict).refusal(), "needs logical replication");
    world.pg.as_superuser("alter role app replication");
    world.setup(&strict);
    assert_eq!(world.pg.sql("select to_regclass('snowshed_outbox') is null"), "t");
    eventually(|| world.pg.sql("select active from pg_replication_slots"), "t");
    world.pg.sql("update products set name = 'newer' where id = 1");
    sidecar.cache("product:1", "newer");
}

#[test]
fn setup_makes_no_slot_that_can_fill_the_disk_unless_told_to() {
    let world = World::new();
    world.pg.set("max_slot_wal_keep_size", "-1");
    assert_has(world.settings(PRODUCTS).fail(&["setup"]), "max_slot_wal_keep_size");
    let made = || {
        world.pg.sql(
            "select (select count(*) from pg_replication_slots) + count(*) from pg_publication",
        )
    };
    assert_eq!(made(), "0");
    world.settings(PRODUCTS).succeed(&["setup", "--unlimited-wal"]);
    assert_eq!(made(), "2");
}

#[test]
fn a_namespace_belongs_to_one_database_until_it_is_moved() {
    let (world, other) = (World::new(), Postgres::start(&[]));
    let mut first = world.sidecar(PRODUCTS);
    let stranger = Settings::new(&world.redis.url()).postgres(&other.url(), PRODUCTS);
    assert_has(stranger.refusal(), "a `namespace` of its own");
    assert_has(stranger.fail(&["check"]), "setup --move");
    assert!(first.leads());
    first.cache("product:1", "p1");
    first.process.stop("KILL");

    other.sql("update products set name = 'moved' where id = 1");
    stranger.succeed(&["setup", "--move"]);
    assert_eq!(stranger.start().call("GET product:1"), "moved");
}

#[test]
fn a_namespace_belongs_to_one_redis() {
    let (world, other) = (World::new(), Redis::start(&[]));
    let _first = world.sidecar(PRODUCTS);
    let stranger = Settings::new(&other.url()).postgres(&world.pg.url(), PRODUCTS);
    assert_has(stranger.refusal(), "sidecars of another Redis; give this deployment a `namespace`");
    assert_eq!(stranger.top("namespace = 'second'").start().call("GET product:1"), "p1");
}

#[test]
fn the_last_sidecar_of_a_trial_takes_its_publication_away_unless_setup_has_run() {
    let world = World::new();
    let publications = || world.pg.sql("select count(*) from pg_publication");
    let [mut first, mut second] = [(); 2].map(|()| world.sidecar(PRODUCTS));
    first.process.stop("TERM");
    eventually(|| second.leads() && publications() == "1", true);
    second.settle();
    second.process.stop("INT");
    assert_eq!(publications(), "0");

    let mut third = world.sidecar(PRODUCTS);
    world.setup(PRODUCTS);
    third.process.stop("TERM");
    world.pg.sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    world.sidecar(PRODUCTS).process.stop("TERM");
    assert_eq!(publications(), "1");
}

#[test]
fn a_route_that_leaves_the_config_loses_its_keys_and_its_tables_publication() {
    let world = World::new();
    world.pg.sql(
        "create table tags (id int primary key, name text); insert into tags values (1, 't1')",
    );
    let tags = "[[route]]\nkey = 'tag:{id}'\ntable = 'tags'\nvalue = 'name'\nttl = 'never'\n";
    let loose = |value: &str| {
        format!("[[route]]\nkey = 'loose'\nquery = 'select {value}'\nconsistency = 'ttl'\n")
    };
    world.setup(&format!("{PRODUCTS}{tags}"));
    let sidecar = world.sidecar(&format!("{PRODUCTS}{tags}{}", loose("1")));
    assert_eq!(
        sidecar.client().call("MGET tag:1 loose product:1; SET tag:1:views 7"),
        "[t1, 1, p1]; OK"
    );
    await_records(&world, 3);
    sidecar.reload(&world.settings(&format!("{PRODUCTS}{}", loose("2"))));
    eventually(
        || world.redis.call("MGET tag:1 loose tag:1:views product:1"),
        "[(nil), (nil), 7, p1]",
    );
    eventually(|| world.pg.column("select tablename from pg_publication_tables"), ["products"]);
    await_records(&world, 2);
}

#[test]
fn a_strict_client_loaded_route_trusts_nothing_while_a_peer_is_eventual() {
    let world = World::new();
    world.setup(BUILT);
    let strict = world.sidecar(&format!("{BUILT}consistency = 'strict'\nhold = '1ms'"));
    let mut eventual = world.settings(BUILT).serve();
    eventually(|| strict.problems("rollout").contains("every read of it gets nil"), true);
    world.redis.call("SET product:1 late");
    assert_eq!(strict.call("GET product:1"), NIL);
    eventual.process.stop("TERM");
    eventually(|| strict.status("/routes/0/coverage"), "live");
    assert_eq!(world.redis.call("EXISTS product:1"), "0");
}

#[test]
fn a_config_file_with_no_settings_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut run = std::process::Command::new(env!("CARGO_BIN_EXE_snowshed"));
    let output = run
        .args(["top", "--admin", "unix:/nowhere", "--config"])
        .arg(file.path())
        .output()
        .unwrap();
    assert_has(String::from_utf8_lossy(&output.stderr), "has no settings");
}

#[test]
fn a_start_without_postgres_is_judged_once_it_answers() {
    let (world, mut other) = (World::new(), Postgres::start(&[]));
    let _owner = world.sidecar(PRODUCTS);
    let stranger = Settings::new(&world.redis.url()).postgres(&other.url(), PRODUCTS);
    assert_has(stranger.fail(&["audit", "--repair"]), "a `namespace` of its own");
    let typed = Settings::new(&world.redis.url())
        .top("namespace = 'second'")
        .postgres(&other.url(), &PRODUCTS.replace("product:", "cart:"));
    world.redis.client().call("HSET cart:1 mug 1; HSET cart:2 mug 1");
    other.process.stop("INT");
    let sidecars =
        [(stranger.serve(), "a `namespace` of its own"), (typed.serve(), "another type")];
    other.launch();
    for (sidecar, fault) in sidecars {
        eventually(|| sidecar.process.log().contains(fault), true);
    }
}
