//! A changed row deletes the keys that join to it, or else its whole route.

use crate::rig::*;

const ITEMS: &str = "create table items (order_id int, product bigint, primary key (order_id, product));
    create index by_product on items (product); insert into items values (1, 1), (1, 2), (2, 3), (3, 4)";
const QUERY: &str = r#"query = "select string_agg(name, ',' order by id) from items join products on id = product where order_id = $1""#;
const LOOKUP: &str = "select order_id from items where product = $1";

fn orders(source: &str, lookup: &str) -> String {
    format!(
        "[[route]]\nkey = 'order:{{id}}'\n{source}\ndepends_on = [
            {{ table = 'items', columns = ['order_id'] }},
            {{ table = 'products', columns = ['id'], lookup = {lookup:?} }}]\n"
    )
}

fn shop() -> World {
    let world = World::new();
    world.pg.sql(ITEMS);
    world
}

#[test]
fn only_the_joined_keys_go_even_as_rows_leave_the_join() {
    for changes in ["logical", "outbox"] {
        let world = shop();
        let config = format!("changes = '{changes}'\n{}", orders(QUERY, LOOKUP));
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        sidecar.cache("order:3", "p4");
        let mut value = "p1,p2";
        for (sql, next) in [
            ("update products set name = 'a' where id = 2", "p1,a"),
            (
                "update products set name = 'b' where id = 2; delete from items where product = 2",
                "p1",
            ),
            ("update items set order_id = 1 where product = 3", "p1,p3"),
            ("update products set id = 5000 where id = 3", "p1"),
            ("insert into products values (3, 'back')", "p1,back"),
            ("delete from products where id = 1", "back"),
        ] {
            sidecar.cache("order:1", value);
            world.pg.sql(sql);
            sidecar.soon("GET order:1", next);
            value = next;
        }
        assert_eq!(world.redis.call("GET order:3"), "p4");
    }
}

#[test]
fn a_null_column_reaches_the_lookup() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.sql("create table mail (id int primary key, sender int, reader int); alter table mail replica identity full");
        let config = format!(
            "changes = '{changes}'\n[[route]]\nkey = 'mail:{{id}}'
            query = 'select count(*) from mail where $1 in (sender, reader)'
            depends_on = [{{ table = 'mail', columns = ['sender', 'reader'], lookup = 'select unnest(array[$1::int, $2::int])' }}]"
        );
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        sidecar.cache("mail:7", "0");
        sidecar.cache("mail:8", "0");
        world.pg.sql("insert into mail values (1, 7, null)");
        sidecar.soon("GET mail:7", "1");
        assert_eq!(world.redis.call("GET mail:8"), "0");
    }
}

#[test]
fn a_lookup_that_fails_is_slow_or_finds_too_much_purges_and_says_so() {
    for (lookup, cause) in [
        ("select order_id / (product - 2)::int from items where product = $1", "division by zero"),
        ("select order_id from items where product = $1 and gated('') = ''", "took too long"),
        ("select generate_series(1, 60000) from items where product = $1", "more than 50000 keys"),
    ] {
        let world = shop();
        let sidecar = world.sidecar(&orders(QUERY, lookup));
        sidecar.cache("order:1", "p1,p2");
        sidecar.cache("order:2", "p3");
        let _gate = world.pg.close_gate();
        world.pg.sql("update products set name = 'new' where id = 2");
        eventually(|| world.redis.call("EXISTS order:1 order:2"), "0");
        assert_has(sidecar.problems("lookup"), cause);
        sidecar.cache("order:1", "p1,new");
        world.pg.sql("delete from items where product = 1");
        sidecar.soon("GET order:1", "new");
    }
}

#[test]
fn a_lookup_outlives_its_connection_and_a_migration() {
    let world = shop();
    let sidecar = world.sidecar(&orders(QUERY, LOOKUP));
    let change = |name: &str| {
        world.pg.sql(&format!("update products set name = '{name}' where id = 3"));
        sidecar.cache("order:2", name);
    };
    change("a");
    change("b");
    let ended = "select count(pg_terminate_backend(pid, 60000)) from pg_stat_activity where query ~ '^select distinct .* changed'";
    assert_eq!(world.pg.as_superuser(ended), "1");
    change("c");
    assert_eq!(sidecar.problems("lookup"), "");
    world.pg.sql("alter table items alter order_id type bigint");
    change("d");
    change("e");
}

#[test]
fn a_client_loaded_route_follows_a_lookup_and_refuses_a_late_fill() {
    let world = shop();
    let sidecar = world.sidecar(&orders("loader = 'client'\nconsistency = 'strict'", LOOKUP));
    assert_eq!(sidecar.call("GET order:1"), NIL);
    world.redis.call("MSET order:2 witness order:3 kept");
    world.pg.sql("update products set name = 'new' where id in (2, 3)");
    eventually(|| world.redis.call("EXISTS order:2"), "0");
    assert_eq!(sidecar.call("SET order:1 late"), "OK");
    assert_eq!(world.redis.call("MGET order:1 order:3"), "[(nil), kept]");
}

#[test]
fn check_finds_a_missing_index_table_or_parameter() {
    let world = shop();
    let check = |config: &str| world.settings(config).command(&["check"]);
    assert_eq!(check(&orders(QUERY, LOOKUP)).0, 0);
    let partial = orders("loader = 'client'", LOOKUP)
        .replace("{ table = 'items', columns = ['order_id'] },", "");
    assert_has(check(&partial).1, "items");
    assert_eq!(check(&partial).0, 1);
    assert_has(check(&orders(QUERY, "select 1")).1, "`lookup` has 0 parameters");
    world.pg.sql("drop index by_product");
    assert_has(world.settings(&orders(QUERY, LOOKUP)).succeed(&["check"]), "CREATE INDEX ON");
}

/// The first lookup runs only after its row has left the join, and so finds nothing. The commit
/// that does find the key is then held up by a lookup of its own.
#[test]
fn a_strict_read_waits_for_the_commits_that_a_lookup_saw() {
    let world = shop();
    let lookup = format!("{LOOKUP} and (product <> 3 or gated('') = '')");
    let source = format!("{QUERY}\nconsistency = 'strict'");
    let sidecar = world.sidecar(&format!("{SLOW}{}", orders(&source, &lookup)));
    sidecar.cache("order:1", "p1,p2");
    let _gate = world.pg.close_gate();
    let mut leaving = world.pg.session("begin; lock items");
    world.pg.sql("update products set name = 'new' where id = 2");
    eventually(|| world.pg.waiting_for("relation") != "0", true);
    let probes = sidecar.metric("strict_probes_total");
    let mut reader = sidecar.client().sent("GET order:1");
    eventually(|| sidecar.metric("strict_probes_total") > probes, true);
    let leave = "delete from items where product = 2; update products set name = 'x' where id = 3";
    leaving.batch_execute(&format!("{leave}; commit")).unwrap();
    assert_eq!(reader.read(), "p1");
}
