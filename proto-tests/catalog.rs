//! What the log does not show, and what must never happen to the database.

use crate::rig::*;

#[test]
fn schema_changes_that_alter_values_purge_the_route() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    let steps = [
        ("select 1", "p1"),
        ("alter table products alter name type varchar using upper(name)", "P1"),
        (
            "create table next (id bigint primary key, name text); insert into next values (1, 'swapped'); alter table products rename to old; alter table next rename to products",
            "swapped",
        ),
        ("update products set name = 'followed'", "followed"),
        (
            "alter publication snowshed drop table products; update products set name = 'unpublished'",
            "unpublished",
        ),
        (
            "alter table products alter id type text; update products set name = 'retyped'",
            "retyped",
        ),
    ];
    for (sql, expected) in steps {
        world.pg.sql(sql);
        sidecar.soon("GET product:1", expected);
        sidecar.settle();
        eventually(
            || {
                sidecar
                    .client()
                    .call("GET product:1; TTL product:1")
                    .split("; ")
                    .nth(1)
                    .unwrap()
                    .parse::<i32>()
                    .unwrap()
                    > 60
            },
            true,
        );
    }
}

#[test]
fn partitions_are_followed_as_they_come_and_go() {
    let world = World::new();
    world.pg.sql(
        "drop table products; create table products (id bigint primary key, name text) partition by range (id);
         create table low partition of products for values from (0) to (10); insert into products values (1, 'low');
         create table high (name text, id bigint primary key); insert into high values ('high', 11)",
    );
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    let steps = [
        ("select 1", "[low, (nil), (nil)]"),
        (
            "alter table products attach partition high for values from (10) to (20)",
            "[low, high, (nil)]",
        ),
        ("update products set id = 12 where id = 1", "[(nil), high, low]"),
        ("update products set id = 1 where id = 12", "[low, high, (nil)]"),
        ("truncate low", "[(nil), high, (nil)]"),
        ("alter table products detach partition high", "[(nil), (nil), (nil)]"),
    ];
    for (sql, expected) in steps {
        world.pg.sql(sql);
        sidecar.soon("MGET product:1 product:11 product:12", expected);
        sidecar.settle();
    }
}

#[test]
fn a_table_that_cannot_be_followed_is_never_published() {
    let world = World::new();
    world.pg.sql("create table loose (id int, name text); insert into loose values (1, 'a'); create materialized view shown as select * from products");
    let routes = format!(
        "{PRODUCTS}[[route]]\nkey = 'loose:{{id}}'\ntable = 'loose'\n[[route]]\nkey = 'view:{{id}}'\ntable = 'shown'"
    );
    let refusal = world.settings(&routes).refusal();
    for remedy in ["loose has no replica identity", "it reads shown"] {
        assert_has(&refusal, remedy);
    }
    let sidecar = world.sidecar(
        &routes
            .replace("key = 'product", "KEY")
            .replace("key = ", "consistency = 'ttl'\nkey = ")
            .replace("KEY", "key = 'product"),
    );
    assert_eq!(
        [0, 1].map(|route| sidecar.status(&format!("/routes/{route}/coverage"))),
        ["live", "unfollowed"]
    );
    assert_eq!(world.pg.column("select tablename from pg_publication_tables"), ["products"]);
    assert_eq!(world.pg.sql("update loose set name = 'b' returning name"), "b");
}

#[test]
fn a_dbas_publication_serves_a_role_that_owns_nothing() {
    let world = World::new();
    world
        .pg
        .as_superuser("create role reader login replication; grant select on products to reader");
    let settings = Settings::new(&world.redis.url()).postgres(
        &world.pg.url().replace("app@", "reader@"),
        &format!("changes = 'logical'\n{PRODUCTS}"),
    );
    assert_has(settings.refusal(), "snowshed setup --print");
    for statement in settings.succeed(&["setup", "--print"]).lines().filter(|it| it.ends_with(';'))
    {
        world.pg.as_superuser(statement);
    }
    let sidecar = settings.start();
    sidecar.soon("GET product:1", "p1");
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
}

#[test]
fn an_open_transaction_delays_the_feed_and_not_serving_or_other_writers() {
    let world = World::new();
    let mut open = world.pg.session("begin; insert into products values (5000, 'late'); update products set name = 'new' where id = 1");
    let sidecar = world.settings(&format!("{SLOW}{PRODUCTS}")).serve();
    eventually(|| sidecar.process.log().contains("cannot be published until"), true);
    assert_eq!(sidecar.call("MGET product:1 product:5000"), "[p1, (nil)]");
    assert!(world.redis.call("PTTL product:1").parse::<i32>().unwrap() <= 1000);
    world.pg.sql("update products set name = 'free' where id = 2");
    assert_eq!(sidecar.status("/feed/state"), "starting");
    open.batch_execute("commit").unwrap();
    sidecar.settle();
    sidecar.soon("MGET product:1 product:5000", "[new, late]");
}

#[test]
fn an_idle_slot_holds_back_no_wal_and_does_not_delay_shutdown() {
    let mut world = World::new();
    world.setup(PRODUCTS);
    let _sidecar = world.sidecar(PRODUCTS);
    world.pg.sql("create table unrelated as select generate_series(1, 50000)");
    let end = world.pg.sql("select pg_current_wal_flush_lsn()");
    eventually(
        || {
            world
                .pg
                .sql(&format!("select confirmed_flush_lsn >= '{end}' from pg_replication_slots"))
        },
        "t",
    );
    assert!(world.pg.process.stop("INT").success());
}

#[test]
fn the_feed_never_stands_in_for_a_synchronous_standby() {
    let world = World::new();
    world.pg.set("synchronous_standby_names", "*");
    assert_has(
        world.settings(PRODUCTS).refusal(),
        "synchronous_standby_names would match the feed",
    );
    assert_eq!(world.pg.sql("select count(*) from pg_stat_replication"), "0");
}

#[test]
fn a_leader_steps_aside_when_commits_begin_to_wait_for_it() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.pg.set("synchronous_standby_names", "*");
    eventually(
        || (sidecar.leads(), world.pg.sql("select count(*) from pg_stat_replication")),
        (false, "0".into()),
    );
}

#[test]
fn a_table_that_loses_its_identity_is_unpublished_and_purged_then_and_when_it_is_back() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}ttl = 'never'"));
    assert_eq!(sidecar.call("GET product:1"), "p1");
    world.pg.sql("alter table products drop constraint products_pkey");
    eventually(
        || (world.redis.call("EXISTS product:1"), sidecar.status("/routes/0/coverage")),
        ("0".into(), "uncovered".into()),
    );
    assert_eq!(sidecar.call("GET product:2"), "p2");
    world.pg.sql(
        "update products set name = 'new' where id = 2; alter table products add primary key (id)",
    );
    sidecar.soon("GET product:2", "new");
}

/// Postgres 18 refuses updates to such tables while they are published. Earlier ones do not mind.
#[test]
fn a_generated_column_in_the_replica_identity_never_leaves_a_table_unwritable() {
    let world = World::new();
    let is_guarded = world.pg.sql("show server_version_num").as_str() >= "18";
    let generated = "g int generated always as (id * 2) stored";
    world.pg.sql(&format!(
        "create table whole (id int primary key, n int, {generated}); alter table whole replica identity full;
         create table keyed (id int, n int, {generated}, primary key (id, g));
         create table valued (id int, n int, {generated}, primary key (id) include (g));
         alter table products replica identity full"
    ));
    let tables = ["whole", "keyed", "valued"];
    let routes = tables.map(|it| format!("[[route]]\nkey = '{it}:{{id}}'\ntable = '{it}'\n"));
    if is_guarded {
        for route in &routes[..2] {
            assert_has(world.settings(route).refusal(), "would make its updates fail");
        }
    }
    let served = &routes[if is_guarded { 2 } else { 0 }..];
    let sidecar = world.sidecar(&format!("{PRODUCTS}{}", served.concat()));
    for table in tables {
        world.pg.sql(&format!("insert into {table} values (1); update {table} set n = 1"));
    }
    world.pg.sql(&format!("alter table products add {generated}"));
    let published =
        "select string_agg(tablename, ' ' order by tablename) from pg_publication_tables";
    let expected = if is_guarded { "valued" } else { "keyed products valued whole" };
    eventually(|| world.pg.sql(published), expected);
    world.pg.sql("update products set name = 'new' where id = 1");
    assert_eq!(sidecar.call("GET product:1"), "new");
    if is_guarded {
        world
            .pg
            .sql("create table tagged (id int primary key, tag int generated always as (id * 2))");
        drop(sidecar);
        // A virtual column is in no change, so its keys must go by another way.
        let route =
            "changes = 'outbox'\n[[route]]\nkey = 'tag:{tag}'\ntable = 'tagged'\nvalue = 'id'";
        world.pg.sql("insert into tagged values (1)");
        world.setup(route);
        let sidecar = world.sidecar(route);
        sidecar.cache("tag:2", "1");
        assert_eq!(sidecar.call("GET tag:4"), NIL);
        world.pg.sql("update tagged set id = 2");
        assert_eq!(sidecar.call("GET tag:4"), "2");
        sidecar.soon("GET tag:2", NIL);
    }
}

#[test]
fn the_first_feed_purges_what_was_filled_without_one() {
    let world = World::new();
    let unfollowed = world.sidecar(&format!("{NO_FEED}{PRODUCTS}"));
    assert_eq!(unfollowed.call("GET product:1"), "p1");
    world.pg.sql("update products set name = 'new' where id = 1");
    assert_eq!(world.sidecar(&format!("{SLOW}{PRODUCTS}")).call("GET product:1"), "new");
}

#[test]
fn a_transaction_that_was_open_when_a_dba_published_the_table_is_outlasted() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}"));
    sidecar.process.signal("STOP");
    world.pg.sql("alter publication snowshed drop table products");
    let mut open = world.pg.session("begin; insert into products values (5000, 'late')");
    world.pg.sql("alter publication snowshed add table products");
    sidecar.process.signal("CONT");
    eventually(|| sidecar.later_purges() >= 1.0, true);
    assert_eq!(sidecar.status("/routes/0/coverage"), "uncovered");
    open.batch_execute("commit").unwrap();
    sidecar.settle();
    sidecar.soon("GET product:5000", "late");
}

#[test]
fn the_outbox_trigger_breaks_no_write_and_misses_none() {
    let (world, rest) = (World::new(), format!("changes = 'outbox'\n{SLOW}{PRODUCTS}"));
    world.pg.sql("alter table products add extra json");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    assert_eq!(sidecar.call("GET product:1"), "p1");
    world.pg.as_superuser(r#"set session_replication_role = replica; update products set name = 'new', extra = '"\u0000"' where id = 1"#);
    sidecar.soon("GET product:1", "new");
    assert_eq!(
        world.pg.sql(
            "alter table products drop id; insert into products values ('keyless') returning name"
        ),
        "keyless"
    );
}

#[test]
fn nothing_is_loaded_from_a_standby() {
    let world = World::new();
    let standby = world.pg.standby();
    let at = |url: &str| {
        Settings::new(&world.redis.url()).postgres(url, &format!("{NO_FEED}{PRODUCTS}"))
    };
    assert_has(at(&standby.url()).refusal(), "the server is a standby");
    let address = Relay::to(world.pg.port);
    let sidecar = at(&format!("postgres://app@127.0.0.1:{}/shop", address.port)).start();
    address.redirect(standby.port);
    assert_has(sidecar.call("GET product:1"), "-TRYAGAIN snowshed: the server is a standby");
}

#[test]
fn a_dbas_outbox_serves_a_role_that_owns_nothing() {
    let world = World::new();
    world.pg.as_superuser("create role reader login; grant select on products to reader");
    let settings = Settings::new(&world.redis.url()).postgres(
        &world.pg.url().replace("app@", "reader@"),
        &format!("changes = 'outbox'\n{PRODUCTS}"),
    );
    assert_has(settings.fail(&["setup"]), "have a DBA run");
    world.pg.as_superuser(&settings.succeed(&["setup", "--print"]));
    let sidecar = settings.start();
    sidecar.soon("GET product:1", "p1");
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
}
