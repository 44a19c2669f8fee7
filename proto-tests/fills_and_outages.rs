//! An application that builds its own values keeps a cache while Redis is away.

use crate::rig::*;

fn await_outage(sidecar: &Sidecar) {
    eventually(|| (sidecar.call("GET other"), sidecar.status("/redis/up")).1, false);
}

#[test]
fn without_redis_only_a_fill_that_answers_a_nil_is_acknowledged() {
    let mut world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}hold = '1h'"));
    let mut client = sidecar.client();
    world
        .redis
        .client()
        .call("MSET product:1 a product:2 b product:3 c product:7 g product:8 h; SAVE");
    assert_eq!(client.call("GET product:1; SET other x"), "a; OK");
    world.redis.kill();
    await_outage(&sidecar);

    assert_eq!(client.call("GET product:4"), NIL);
    let mut waiter = sidecar.client().sent("GET product:4");
    assert_eq!(client.call("SET product:4 d NX EX 60; GET product:4"), "OK; d");
    assert_eq!(waiter.read(), "d");
    assert_eq!(client.call("MGET product:5 product:6"), "[(nil), (nil)]");
    assert_eq!(
        client.call("MULTI; MSET product:5 e product:6 f; EXPIRE product:5 60; EXEC; MGET product:5 product:6"),
        "OK; QUEUED; QUEUED; [OK, 1]; [e, f]"
    );

    for refused in [
        "GET product:1:views",
        "SET session:1 v",
        "SET product:1 v GET",
        "DEL product:1",
        "SET product:2 new",
        "EXPIRE product:8 1",
    ] {
        assert_has(client.call(refused), "-LOADING");
    }
    assert_has(sidecar.client().call("MULTI; INCR n"), "OK; -LOADING");

    assert_eq!(client.call("GET product:7; SET product:7 new"), "(nil); OK");

    world.redis.launch();
    eventually(|| client.call("GET other").starts_with('-'), false);
    assert_ne!(client.call("GET product:7"), "g");
    eventually(|| world.redis.call("GET product:7"), NIL);
}

#[test]
fn only_a_login_that_may_write_the_whole_route_fills_memory() {
    let users = "user app on >a ~product:* +@all\nuser one on >o %R~product:* ~product:1 +@all\n";
    let (mut redis, pg) = (Redis::configured(users, &[]), Postgres::start(&[]));
    let sidecar = Settings::new(&redis.url()).postgres(&pg.url(), BUILT).start();
    let [mut app, mut one] = ["AUTH app a", "AUTH one o"].map(|login| {
        let mut client = sidecar.client();
        assert_eq!(client.call(&format!("{login}; SET product:1 v")), "OK; OK");
        client
    });
    // Each is probed twice, and the second login's refusals come last.
    eventually(|| redis.call("ACL LOG").contains("product:*"), true);
    redis.call("PING");
    redis.kill();
    await_outage(&sidecar);
    assert_has(one.call("SET product:2 forged"), "-LOADING");
    assert_eq!(app.call("GET product:2; SET product:2 v"), "(nil); OK");
}

#[test]
fn a_miss_that_redis_never_saw_still_makes_its_fill_late() {
    let mut world = World::new();
    let settings = format!("{BUILT}consistency = 'strict'\nbuild_timeout = '10m'\nhold = '1ms'");
    let sidecar = world.sidecar(&settings);
    let mut client = sidecar.client();
    client.call("GET product:9");
    world.redis.kill();
    await_outage(&sidecar);
    assert_eq!(client.call("GET product:1"), NIL);
    assert_eq!(client.call("GET product:2; SET product:2 v; GET product:2"), "(nil); OK; (nil)");
    world.pg.sql("update products set name = 'new' where id = 1");
    world.redis.launch();
    let mut ids = 100..;
    let mut is_caching = || {
        let key = format!("product:{}", ids.next().unwrap());
        client.call(&format!("GET {key}; SET {key} v; GET {key}")).ends_with('v')
    };
    eventually(&mut is_caching, true);
    assert_eq!(client.call("GET product:1; SET product:1 old; EXISTS product:1"), "(nil); OK; 0");
}

#[test]
fn a_full_redis_refuses_a_fill_in_its_own_words_and_still_loses_changed_keys() {
    let world = World::new();
    let sidecar = world.sidecar(BUILT);
    world.redis.client().call("SET product:1 old; CONFIG SET maxmemory 1");
    assert_has(
        sidecar.client().call("GET product:2; SET product:2 v"),
        "(nil); -OOM command not allowed",
    );
    assert_has(sidecar.client().call("EXPIRE product:1 500; SET product:2 v"), "1; -OOM");
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| world.redis.call("MGET product:1 product:2"), "[(nil), (nil)]");
}

#[test]
fn it_serves_from_the_start_with_postgres_down() {
    let redis = Redis::start(&[]);
    let nowhere = format!("postgres://app@127.0.0.1:{}/shop", free_port());
    let sidecar =
        Settings::new(&redis.url()).postgres(&nowhere, &format!("{BUILT}absent = 'N;'")).serve();
    assert_eq!(
        sidecar.client().call("GET product:0; SET product:0 v; GET product:0"),
        "(nil); OK; v"
    );
    assert_eq!(sidecar.client().call("INCR product:7:views; TTL product:7:views"), "1; -1");
}

#[test]
fn a_fill_whose_reply_is_lost_is_not_sent_again() {
    let world = World::new();
    let relay = Relay::to(world.redis.port());
    let settings = Settings::new(&format!("redis://127.0.0.1:{}", relay.port));
    let sidecar = settings.postgres(&world.pg.url(), BUILT).start();
    let mut client = sidecar.client();
    client.call("GET product:1; SET product:1 old");
    relay.silence();
    assert_has(client.call("SET product:1 new GET"), "-ERR");
}
