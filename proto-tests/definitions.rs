//! What changes a value and no row is noticed, or named.

use crate::rig::*;

fn route(key: &str, value: &str) -> String {
    format!("[[route]]\nkey = '{key}:{{id}}'\ntable = 'products'\nvalue = \"{value}\"\n")
}

#[test]
fn a_changed_definition_purges_the_routes_that_use_it_and_no_other() {
    let world = World::new();
    world.pg.sql(
        "create type stage as enum ('draft'); create type pair as (a int); create type code as enum ('x');
         create schema lib;
         create function lib.\"Inner\"(t text) returns text language sql as 'select lower(t)';
         create function label(t text) returns text language plpgsql as 'begin return lib.\"Inner\"(t); end';
         create function glue(text, text) returns text language sql return $1 || $2;
         create operator <+> (leftarg = text, rightarg = text, function = glue);
         create function show(code) returns json language sql return '1'::json;
         create view rate as select 1 as percent;
         create aggregate total(int) (sfunc = int4pl, stype = int, initcond = '0');
         create sequence counter; create materialized view drawn as select nextval('counter') as n;",
    );
    let cases = [
        ("name", "p1", "", ""),
        (
            "enum_first(null::stage)",
            "draft",
            "alter type stage rename value 'draft' to 'due'",
            "due",
        ),
        (
            "to_json(json_populate_record(null::pair, '{}'))",
            r#"{"a":null}"#,
            "alter type pair rename attribute a to b",
            r#"{"b":null}"#,
        ),
        (
            "label(name)",
            "p1",
            "create or replace function lib.\"Inner\"(t text) returns text language sql as 'select upper(t)'",
            "P1",
        ),
        (
            "name <+> 'x'",
            "p1x",
            "create or replace function glue(text, text) returns text language sql return $2 || $1",
            "xp1",
        ),
        ("to_json('x'::code)", "\"x\"", "create cast (code as json) with function show", "1"),
        (
            "(select percent from rate)",
            "1",
            "create or replace view rate as select 2 as percent",
            "2",
        ),
        (
            "(select total(1))",
            "1",
            "create or replace aggregate total(int) (sfunc = int4pl, stype = int, initcond = '5')",
            "6",
        ),
        (
            "coalesce(current_setting('app.unit', true), 'none')",
            "none",
            "alter database shop set app.unit = 'kg'",
            "kg",
        ),
        ("(select n from drawn)", "1", "refresh materialized view drawn", "2"),
    ];
    let routes: String = cases
        .iter()
        .zip(0..)
        .map(|(case, n)| route(&format!("r{n}"), case.0) + "ignore_tables = ['drawn']\n")
        .collect();
    let sidecar = world.sidecar(&format!("{SLOW}{routes}"));
    world.pg.sql("create function unrelated() returns int return 1; create temp table rate ()");
    for ((_, before, change, after), n) in cases.iter().zip(0..).skip(1) {
        sidecar.cache(&format!("r{n}:1"), before);
        world.pg.as_superuser(change);
        sidecar.soon(&format!("GET r{n}:1"), after);
        sidecar.settle();
        assert_eq!(sidecar.later_purges(), f64::from(n), "one purge for each change");
        assert_has(sidecar.process.log(), &format!("has changed route=\"r{n}:{{id}}\""));
    }
    assert_eq!(sidecar.problems("catalog"), "");
}

#[test]
fn a_changed_setting_reaches_the_values_and_the_connections() {
    let world = World::new();
    let sidecar = world.sidecar(&route("span", "interval '1 day'"));
    sidecar.cache("span:1", "1 day");
    world.pg.sql("alter database shop set intervalstyle = 'iso_8601'");
    sidecar.soon("GET span:1", "P1D");
    sidecar.cache("span:1", "P1D");
}

#[test]
fn a_crash_that_empties_a_table_or_undoes_a_commit_purges() {
    let mut world = World::new();
    world.pg.sql("alter table products set unlogged");
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    sidecar.cache("product:1", "p1");
    world.pg.process.stop("INT");
    world.pg.launch();
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.cache("product:1", "new");
    assert_eq!(sidecar.later_purges(), 0.0, "a clean restart loses nothing");
    world.pg.process.stop("QUIT");
    world.pg.launch();
    sidecar.soon("GET product:1", NIL);
    assert_has(sidecar.process.log(), "Postgres has crashed");
}

#[test]
fn an_outbox_trigger_that_was_weakened_is_mended_or_reported() {
    let world = World::new();
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    let weaken =
        "alter table products disable trigger all; alter table products enable trigger all";
    world.pg.as_superuser(weaken);
    eventually(
        || world.pg.sql("select tgenabled from pg_trigger where tgname = 'snowshed_outbox'"),
        "A",
    );
    eventually(|| sidecar.later_purges() > 0.0, true);
    sidecar.cache("product:1", "p1");
    world.pg.as_superuser(
        "set session_replication_role = replica; update products set name = 'new' where id = 1",
    );
    sidecar.soon("GET product:1", "new");
    world.pg.as_superuser(&format!(
        "alter table products owner to postgres; grant select on products to app; {weaken}"
    ));
    eventually(|| sidecar.problems("unfollowed").contains("session_replication_role"), true);
}

#[test]
fn what_cannot_be_followed_is_named() {
    let world = World::new();
    world.pg.sql(
        "create table offers (id int primary key, product bigint); create table taxes (rate int);
         create view named_offers as select o.id, name from offers o join products p on p.id = product;
         create function taxed(int) returns int language plpgsql as 'begin return (select rate from taxes); end';
         create materialized view totals as select 1 as n",
    );
    let offers = |more: &str, tables: &str| {
        format!(
            "[[route]]\nkey = 'offer:{{id}}'\nquery = 'select concat(name, taxed(id), now(), (table totals)) from named_offers where id = $1'\n\
             depends_on = [{{ table = 'offers', columns = ['id'] }}, {tables}]\n{more}"
        )
    };
    let settings = world.settings(&offers("", ""));
    for said in [settings.fail(&["check"]), settings.refusal()] {
        for fault in [
            "taxes has no replica identity",
            "it uses now",
            "totals, whose changes are not followed; no feed",
            "line 8: ",
        ] {
            assert_has(&said, fault);
        }
    }
    let (more, tables) =
        ("ttl = '1m'\nignore_tables = ['taxes', 'totals']\n", "{ table = 'products' }");
    world.settings(&offers(more, tables)).succeed(&["check"]);
    assert_eq!(world.sidecar(&offers(more, tables)).metric("problems"), 0.0);
    let strict = offers(&format!("{more}consistency = 'strict'"), tables);
    assert_has(world.settings(&strict).fail(&["check"]), "a strict route cannot");
}

#[test]
fn a_route_that_loses_its_feed_says_so_until_it_has_it_back() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.pg.sql("create table chunk () inherits (products)");
    eventually(|| sidecar.status("/routes/0/coverage"), "uncovered");
    eventually(|| sidecar.status("/feed/state"), "stale");
    eventually(|| sidecar.problems("unfollowed").contains("chunk has no replica identity"), true);
    world.pg.sql("drop table chunk");
    sidecar.settle();
    eventually(|| sidecar.metric("problems"), 0.0);
}

#[test]
fn a_canary_with_other_routes_is_a_rollout_and_no_fault_of_the_feed() {
    let world = World::new();
    let _leader = world.sidecar(PRODUCTS);
    let canary = world.settings(&route("name", "name")).serve();
    eventually(|| canary.problems("rollout").contains("name:{id}"), true);
    assert_eq!(canary.status("/feed/state"), "live");
    assert!(canary.status("/feed/trouble").is_null());
    assert_eq!(canary.metric("problems"), 1.0);
}

#[test]
fn a_key_column_that_is_widened_goes_on_loading() {
    let world = World::new();
    world.pg.sql("create table t as select i as id, 'v' as v from generate_series(1, 99) i; alter table t add primary key (id)");
    let sidecar = world.sidecar(
        "max_connections = 1\n[[route]]\nkey = 't:{id}'\nquery = 'select v from t where id = $1'\ndepends_on = [{ table = 't', columns = ['id'] }]",
    );
    sidecar.cache("t:1", "v");
    world.pg.sql("alter table t alter id type bigint; insert into t values (5000000000, 'wide')");
    sidecar.soon("GET t:5000000000", "wide");
    assert_eq!(sidecar.call("GET t:2"), "v");
}

#[test]
fn a_partition_that_is_half_detached_is_gone() {
    let world = World::new();
    world.pg.sql("create table events (id int primary key) partition by range (id); create table early partition of events for values from (0) to (9); insert into events values (1)");
    let sidecar = world.sidecar("[[route]]\nkey = 'event:{id}'\ntable = 'events'\nvalue = 'id'");
    sidecar.cache("event:1", "1");
    let _reader = world.pg.session("begin; select id from events");
    let detach = world
        .pg
        .session("set statement_timeout = 300")
        .batch_execute("alter table events detach partition early concurrently");
    assert!(detach.is_err());
    sidecar.soon("GET event:1", NIL);
}
