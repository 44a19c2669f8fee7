//! snowshed deletes, shortens or holds only keys that are a route's.

use crate::rig::*;

const PLANS: &str = "[[route]]\nkey = 'user:{name}'\ntable = 'users'\nvalue = 'plan'\n";
const OWN: &str = "INCRBY user:ann:visits 41; SET user:ann:session s EX 3600; RPUSH user:ann:inbox job; ZADD user:ranking 1 ann";
const ALL_OWN: &str = "EXISTS user:ann:visits user:ann:session user:ann:inbox user:ranking";

fn with_users() -> World {
    let world = World::new();
    world.pg.sql("create table users (name text primary key, plan text); insert into users values ('ann', 'free'), ('bo', 'free')");
    world
}

fn purge(world: &World, sidecar: &Sidecar, table: &str, column: &str) {
    let before = sidecar.metric("purges_total");
    world.pg.sql(&format!("alter table {table} alter {column} type text using {column} || ''"));
    eventually(|| sidecar.metric("purges_total") > before, true);
    sidecar.settle();
}

#[test]
fn the_applications_keys_outlive_a_purge_a_restart_and_a_repair() {
    let world = with_users();
    let mut sidecar = world.sidecar(PLANS);
    sidecar.cache("user:ann", "free");
    sidecar.client().call(OWN);
    purge(&world, &sidecar, "users", "plan");
    assert_eq!([world.redis.call("EXISTS user:ann"), world.redis.call(ALL_OWN)], ["0", "4"]);
    eventually(|| sidecar.problems("keys").contains("`pattern`"), true);
    assert_has(sidecar.problems("keys"), "`except`");

    world.redis.call("SET user:bo stale");
    world.settings(PLANS).succeed(&["audit", "--repair"]);
    assert_eq!([world.redis.call("EXISTS user:bo"), world.redis.call(ALL_OWN)], ["0", "4"]);
    sidecar.process.stop("TERM");
    world.sidecar(PLANS);
    assert_eq!(world.redis.call(ALL_OWN), "4");
}

#[test]
fn a_lock_under_a_client_loaded_routes_prefix_keeps_its_ttl_and_holds_nobody() {
    let world = with_users();
    let route = "[[route]]\nkey = 'user:{name}'\nloader = 'client'\ntable = 'users'\nhold = '1h'\nconsistency = 'strict'";
    let sidecar = world.settings(route).serve();
    assert_eq!(sidecar.client().call("SET user:ann:lock a NX EX 600; GET user:ann:lock"), "OK; a");
    assert!(world.redis.life("user:ann:lock") > 500_000);
    assert_eq!([(); 2].map(|()| sidecar.call("GET user:bo:lock")), [NIL; 2]);
}

#[test]
fn a_purge_goes_by_params_except_and_type() {
    let world = World::new();
    for (setting, own) in [
        ("params.digest = { pattern = '[0-9a-f]{8}' }", "SET memo_session-kim v"),
        ("params.digest = { values = ['0badcafe'] }", "SET memo_session-kim v"),
        ("params.digest = { max_length = 8 }", "SET memo_session-kim v"),
        ("except = ['memo_session*']", "SET memo_session-kim v"),
        ("", "RPUSH memo_session-kim v"),
    ] {
        world.redis.call("FLUSHALL");
        let route = format!(
            "[[route]]\nkey = 'memo_{{digest}}'\nloader = 'client'\ndepends_on = [{{ table = 'products' }}]\n{setting}"
        );
        let mut sidecar = world.sidecar(&route);
        world.redis.client().call(&format!("{own}; SET memo_0badcafe cached"));
        world.pg.sql("update products set name = name || '+' where id = 1");
        eventually(|| sidecar.later_purges() > 0.0, true);
        assert_eq!(world.redis.list("KEYS memo_*"), ["memo_session-kim"], "{setting}");
        sidecar.process.stop("TERM");
    }
}

#[test]
fn a_rows_own_value_may_hold_the_separator() {
    let world = with_users();
    world.pg.sql("insert into users values ('org:kim', 'free')");
    let sidecar = world.sidecar(PLANS);
    sidecar.cache("user:org:kim", "free");
    world.pg.sql("update users set plan = 'paid'");
    sidecar.cache("user:org:kim", "paid");
    world.redis.call("SET user:org:lock v");
    purge(&world, &sidecar, "users", "plan");
    assert_eq!(world.redis.list("KEYS user:*"), ["user:org:lock"]);
}

#[test]
fn a_key_is_found_whichever_part_is_empty_long_or_holds_the_separator() {
    let world = World::new();
    let long = "x".repeat(600);
    world.pg.sql(&format!(
        "create table files (folder text, name text, size int, primary key (folder, name));
         insert into files values ('', 'a', 1), ('b:c', 'd', 2), ('e', '{long}', 3)"
    ));
    let sidecar =
        world.sidecar("[[route]]\nkey = 'file:{folder}:{name}'\ntable = 'files'\nvalue = 'size'");
    let read = format!("MGET file::a file:b:c:d file:e:{long}");
    assert_eq!(sidecar.call(&read), "[1, 2, 3]");
    world.pg.sql("update files set size = size + 3");
    sidecar.soon(&read, "[4, 5, 6]");
}

#[test]
fn a_changed_row_leaves_another_type_under_a_route_with_sql() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.redis.call("RPUSH product:1 review");
    sidecar.cache("product:2", "p2");
    world.pg.sql("update products set name = 'new' where id in (1, 2)");
    sidecar.soon("GET product:2", "new");
    assert_eq!(world.redis.call("LLEN product:1"), "1");
}

#[test]
fn a_key_may_hold_a_separator_no_more_often_than_its_columns_values_do() {
    let world = World::new();
    world.pg.sql("create table posts (slug text primary key); insert into posts values ('red-mug'), ('blue-cup')");
    world
        .redis
        .call("MSET post-red-mug old post-gone-away old post-red-mug-views 7 post-red-mug:lock 1");
    world.sidecar("[[route]]\nkey = 'post-{slug}'\nloader = 'client'\ntable = 'posts'");
    assert_eq!(
        world.redis.call("MGET post-red-mug post-gone-away post-red-mug-views post-red-mug:lock"),
        "[(nil), (nil), 7, 1]"
    );
}

#[test]
fn the_purge_of_a_replaced_route_goes_by_the_new_ones_settings() {
    for (successor, left) in [
        (
            format!("{PLANS}consistency = 'ttl'\nexcept = ['user:top']")
                .replace("'plan'", "'name'"),
            "[(nil), 5]",
        ),
        (
            "[[route]]\nkey = 'user:{name}'\nloader = 'client'\nobserve = true\ntable = 'users'"
                .into(),
            "[free, 5]",
        ),
    ] {
        let world = with_users();
        let sidecar = world.sidecar(PLANS);
        let records = || world.redis.call("HGETALL snowshed:1:{feed}:routes");
        eventually(|| records().contains("\"except\":[]"), true);
        let field = world.redis.list("HKEYS snowshed:1:{feed}:routes").remove(0);
        sidecar.reload(&world.settings(&successor));
        world.redis.call("MSET user:ann free user:top 5");
        eventually(|| records().contains(&field), false);
        assert_eq!(world.redis.call("MGET user:ann user:top"), left);
    }
}

#[test]
fn the_applications_own_miss_is_no_error_while_postgres_is_down() {
    let mut world = with_users();
    let sidecar = world.sidecar(PLANS);
    world.pg.process.stop("INT");
    assert_eq!(sidecar.call("GET user:ann:visits"), NIL);
    assert_has(sidecar.call("GET user:kim"), "-TRYAGAIN");
}
