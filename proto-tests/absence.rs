//! "No such row" is never said of a row whose commit has returned.

use crate::rig::*;

#[test]
fn neither_the_filter_nor_the_negative_cache_denies_a_row_that_the_feed_has_yet_to_name() {
    for (route, served) in
        [(PRODUCTS.to_owned(), "filter"), (format!("{PRODUCTS}filter = false"), "negative")]
    {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{SLOW}{route}"));
        eventually(|| sidecar.call("GET product:5000") == NIL && sidecar.served(served) > 0, true);
        let got = world.pg.holding_the_feed(|| {
            world.pg.sql("insert into products values (5000, 'born')");
            sidecar.call("GET product:5000")
        });
        assert_eq!(got, "born", "{served}");
    }
}

#[test]
fn an_application_gets_nil_and_not_its_absent_for_such_a_row() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}absent = 'none'\nhold = '1ms'"));
    sidecar.soon("GET product:5000", "none");
    let got = world.pg.holding_the_feed(|| {
        world.pg.sql("insert into products values (5000, 'born')");
        sidecar.call("GET product:5000")
    });
    assert_eq!(got, NIL);
}

#[test]
fn a_reader_does_not_share_a_load_that_began_before_the_insert() {
    let world = World::new();
    let route = "[[route]]\nkey = 'product:{id}'\nquery = 'select gated(max(name)) from products where id = $1'
        depends_on = [{ table = 'products', columns = ['id'] }]";
    let sidecar = world.sidecar(&format!("{SLOW}{route}"));
    let (gate, mut early) = (world.pg.close_gate(), sidecar.client().sent("GET product:5000"));
    world.pg.await_gated_loads(1);
    let got = world.pg.holding_the_feed(|| {
        world.pg.sql("insert into products values (5000, 'born')");
        let mut late = sidecar.client().sent("GET product:5000");
        eventually(|| sidecar.metric("commands_total"), 2.0);
        drop(gate);
        late.read()
    });
    assert_eq!([early.read(), got], [NIL, "born"]);
}

#[test]
fn an_insert_is_read_at_once_on_either_feed_and_a_flood_touches_no_table() {
    for (changes, commit) in [("logical", "on"), ("logical", "off"), ("outbox", "on")] {
        let world = World::new();
        world.pg.as_superuser(&format!("alter database shop set synchronous_commit = {commit}"));
        let rest = format!("changes = '{changes}'\n{SLOW}{PRODUCTS}false_positive_rate = 1e-9");
        world.setup(&rest);
        let [_leader, follower] = [(); 2].map(|()| world.sidecar(&rest));
        let (mut client, mut writer) = (follower.client(), world.pg.connect());
        for id in 5000..5050 {
            writer.batch_execute(&format!("insert into products values ({id}, 'born')")).unwrap();
            assert_eq!(client.call(&format!("GET product:{id}")), "born", "{changes}, {commit}");
        }
        let flood =
            (9000..9500).map(|id| format!("GET product:{id}")).collect::<Vec<_>>().join("; ");
        // On a busy machine the barrier can time out, and the keys are then loaded.
        let loads_of_a_flood = || {
            let before = follower.metric("queries_total");
            assert!(client.call(&flood).split("; ").all(|reply| reply == NIL));
            follower.metric("queries_total") - before
        };
        eventually(loads_of_a_flood, 0.0);
    }
}

#[test]
fn filter_first_answers_without_the_barrier() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}filter_first = true"));
    assert_eq!(
        (sidecar.call("GET product:5000"), sidecar.metric("strict_probes_total")),
        (NIL.into(), 0.0)
    );
}

#[test]
fn a_filter_hides_no_row_that_comes_to_pass_its_where() {
    let world = World::new();
    world.pg.sql("create table approved (id int); create function is_approved(n bigint) returns bool stable language sql return n in (select id from approved)");
    let routes = [("a", "id in (select id from approved)"), ("b", "is_approved(id)")].map(|(name, condition)| {
        format!("[[route]]\nkey = '{name}:{{id}}'\ntable = 'products'\nvalue = 'name'\nwhere = '{condition}'\nttl = '200ms'\nignore_tables = ['approved']\n")
    });
    let listed = "[[route]]\nkey = 'c:{id}'\nquery = 'select name from products join approved using (id) where id = $1'\nkeys = 'select id from approved'
        depends_on = [{ table = 'products', columns = ['id'] }]\nttl = '200ms'\nignore_tables = ['approved']";
    let sidecar = world.sidecar(&(routes.concat() + listed));
    assert_eq!(sidecar.call("MGET a:1 b:1 c:1"), "[(nil), (nil), (nil)]");
    world.pg.sql("insert into approved values (1)");
    sidecar.soon("MGET a:1 b:1 c:1", "[p1, p1, p1]");
    assert_has(sidecar.problems("unfollowed"), "it has no filter");
}

#[test]
fn a_citext_key_is_known_by_its_listed_column_beside_subqueries() {
    let world = World::new();
    world.pg.as_superuser("create extension citext");
    world.pg.sql("create table users (email citext primary key); insert into users values ('Kim@example.test')");
    let route = "[[route]]\nkey = 'user:{email}'\nkeys = 'select email from users'\ndepends_on = [{ table = 'users' }]
        query = \"select email from users where email = $1::text::citext and email::text <> (select 'a') and email::text <> (select 'b')\"";
    assert_eq!(world.sidecar(route).call("GET user:kim@example.test"), "Kim@example.test");
}

#[test]
fn a_key_that_the_databases_encoding_cannot_spell_is_absent() {
    let world = World::new();
    world.pg.recreate_in("WIN1252");
    world.pg.sql("create table t (name text primary key); insert into t values ('a'), ('b')");
    let sidecar = world
        .sidecar(&format!("{NO_FEED}[[route]]\nkey = 't:{{name}}'\ntable = 't'\nvalue = 'name'"));
    assert_eq!(sidecar.call("MGET t:a t:雪 t:b"), "[a, (nil), b]");
}

#[test]
fn a_commit_that_is_not_yet_flushed_is_allowed_for() {
    for (route, session) in [("", "set synchronous_commit = off"), ("consistency = 'strict'", "")] {
        let world = World::new();
        // The role's own setting hides the server's from snowshed.
        world.pg.set("synchronous_commit", if session.is_empty() { "off" } else { "on" });
        world.pg.set("wal_writer_delay", "10s");
        world.pg.as_superuser("alter role app set synchronous_commit = local");
        let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}{route}"));
        let mut writer = world.pg.superuser_session(session);
        for id in 5000..5010 {
            writer.batch_execute(&format!("insert into products values ({id}, 'born')")).unwrap();
            assert_eq!(sidecar.call(&format!("GET product:{id}")), "born", "{route}");
        }
    }
}
