//! The feed gets past any commit, and while it has stopped, what is read does not stay stale.

use crate::rig::*;

#[test]
fn keys_that_are_read_are_checked_while_postgres_takes_writes() {
    let world = World::new();
    let rest = format!("max_lag = '1s'\n{PRODUCTS}{}", BUILT.replace("product:", "page:"));
    world.setup(&rest);
    let [leader, follower] = [(); 2].map(|()| world.sidecar(&rest));
    follower.cache("product:1", "p1");
    follower.cache("product:2", "p2");
    world.redis.client().call("SET page:1 old; SET page:1:views 7");
    // A commit that waits for a standby is streamed, and never becomes visible to the leader.
    world.pg.as_superuser("alter database shop set synchronous_commit = local");
    world.pg.set("synchronous_standby_names", "nobody");
    let mut writer = world.pg.session("set synchronous_commit = on");
    std::thread::spawn(move || {
        writer.batch_execute("update products set name = 'held' where id = 9").ok()
    });
    eventually(|| world.pg.waiting_for("syncrep"), "1");
    let lives = world.redis.life("product:2");

    world.pg.sql("update products set name = 'new' where id = 1");
    follower.soon("MGET product:1 product:2 page:1:views", "[new, p2, 7]");
    follower.soon("GET page:1", NIL);
    assert_eq!(leader.metric("invalidations_total"), 0.0);
    assert!((1..=lives).contains(&world.redis.life("product:2")), "a sound value was dropped");
}

#[test]
fn nothing_is_dropped_for_a_postgres_that_is_down() {
    let mut world = World::new();
    let rest = format!("max_lag = '1s'\n{PRODUCTS}");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    sidecar.cache("product:1", "p1");
    world.pg.process.stop("INT");
    eventually(
        || sidecar.call("GET product:1") == "p1" && sidecar.metric("query_errors_total") > 0.0,
        true,
    );
    assert_eq!(sidecar.call("GET product:1"), "p1");
}

#[test]
fn a_route_whose_outbox_is_dropped_is_purged_with_no_leader() {
    let world = World::new();
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    sidecar.cache("product:1", "p1");
    world.pg.sql("drop function snowshed_outbox cascade; drop table snowshed_outbox");
    eventually(|| world.redis.call("EXISTS product:1"), "0");
    assert_eq!(sidecar.call("GET product:1"), "p1");
    assert!(world.redis.life("product:1") <= 1000);
}

#[test]
fn a_batch_may_take_longer_than_postgres_waits_for_a_silent_leader() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        let rest = format!("changes = '{changes}'\n{PRODUCTS}");
        world.setup(&rest);
        let sidecar = world.sidecar(&rest);
        sidecar.cache("product:1", "p1");
        // It lets the leader's deletes, and nothing before them, wait for the pause.
        let mut writer =
            world.pg.session("begin; update products set name = name || '+' where id = 1");
        eventually(
            || {
                world.redis.call("CLIENT UNPAUSE");
                sidecar.process.signal("STOP");
                writer
                    .batch_execute(
                        "commit; begin; update products set name = name || '+' where id = 1",
                    )
                    .unwrap();
                world.redis.call("CLIENT PAUSE 7000 WRITE");
                sidecar.process.signal("CONT");
                eventually(|| world.redis.call("CLIENT LIST").contains("flags=b"), true);
                let is_deleting = || {
                    world
                        .redis
                        .call("CLIENT LIST")
                        .lines()
                        .any(|it| it.contains("flags=b") && it.contains("cmd=unlink"))
                };
                (0..20).any(|_| is_deleting())
            },
            true,
        );
        sidecar.soon("GET product:1", &world.pg.sql("select name from products where id = 1"));
        sidecar.settle();
        assert_eq!(sidecar.process.log().matches("now leads").count(), 1, "{changes}");
    }
}

#[test]
fn a_batch_that_ends_every_term_is_stepped_over() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.sql("create table other (id int primary key); insert into other values (1)");
        let rest = format!(
            "changes = '{changes}'\n{PRODUCTS}[[route]]\nkey = 'other:{{id}}'\ntable = 'other'"
        );
        world.setup(&rest);
        let sidecar = world.sidecar(&rest);
        sidecar.cache("product:1", "p1");
        world.redis.call("ACL SETUSER default resetkeys ~snowshed:* ~product:* ~other:1");
        world.pg.sql("insert into other values (2); update products set name = 'new' where id = 1");
        eventually(|| sidecar.process.log().contains("the routes will be purged"), true);
        sidecar.cache("product:1", "new");
    }
}

#[test]
fn the_roles_own_timeouts_end_nothing() {
    let world = World::new();
    world.pg.as_superuser("alter role app set idle_session_timeout = '100ms'");
    if world.pg.as_superuser("select count(*) from pg_settings where name = 'transaction_timeout'")
        == "1"
    {
        world.pg.as_superuser("alter role app set transaction_timeout = '500ms'");
    }
    // A new slot waits for it, inside a transaction of its own.
    let open = world.pg.superuser_session("begin; select pg_current_xact_id()");
    let sidecar = world.settings(PRODUCTS).serve();
    eventually(|| sidecar.problems("feed").contains("waits for the open transactions"), true);
    drop(open);
    sidecar.settle();
    assert!(!world.pg.process.log().contains("timeout"), "{}", world.pg.process.log());
}
