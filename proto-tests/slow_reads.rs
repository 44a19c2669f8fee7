//! A slow read says what it waited for, and `explain` asks the running sidecar.

use crate::rig::*;

fn seconds(sidecar: &Sidecar, field: &str) -> f64 {
    sidecar.status(&format!("/slow_reads/0/{field}")).as_f64().unwrap()
}

#[test]
fn a_slow_read_names_its_query_the_lease_or_redis() {
    let world = World::new();
    let slow = PRODUCTS.replace("'name'", "'name || pg_sleep(0.4)'");
    let settings = world.settings(&format!("{NO_FEED}{slow}")).top("slow_read = '200ms'");
    let sidecar = settings.start();
    assert_eq!(sidecar.call("GET product:1"), "p1");
    assert!(
        seconds(&sidecar, "query_seconds") >= 0.4
            && sidecar.metric("read_duration_seconds_sum") >= 0.4
    );
    let admin = format!("127.0.0.1:{}", sidecar.admin);
    assert_has(
        settings.succeed(&["explain", "product:1", "--admin", &admin]),
        "ms were for the query",
    );
    assert_has(settings.succeed(&["top", "--once", "--admin", &admin]), "product:1  took");

    let other = settings.start();
    let mut loader = other.client().sent("GET product:2");
    eventually(|| world.pg.waiting_for("pgsleep"), "1");
    other.process.signal("STOP");
    let mut waiter = sidecar.client();
    let send = |client: &mut Client, command| {
        let before = sidecar.metric("commands_total");
        client.send(command);
        eventually(|| sidecar.metric("commands_total") > before, true);
    };
    send(&mut waiter, "GET product:2");
    // The wait is what is measured.
    world.pg.sql("select pg_sleep(0.4)");
    other.process.signal("CONT");
    assert_eq!([loader.read(), waiter.read()], ["p2"; 2]);
    assert!(seconds(&sidecar, "lease_seconds") >= 0.2 && seconds(&sidecar, "query_seconds") == 0.0);

    world.redis.process.signal("STOP");
    send(&mut waiter, "GET product:1");
    world.pg.sql("select pg_sleep(0.4)");
    world.redis.process.signal("CONT");
    assert_eq!(waiter.read(), "p1");
    assert_eq!(sidecar.status("/slow_reads/0/key"), "product:1");
    assert!(seconds(&sidecar, "redis_seconds") >= 0.2);
    assert_eq!(sidecar.metric("read_duration_seconds_count"), 2.0);
}

#[test]
fn explain_says_what_the_running_sidecar_remembers() {
    let world = World::new();
    let settings = world.settings(&format!("{NO_FEED}{PRODUCTS}"));
    let sidecar = settings.start();
    assert_eq!(sidecar.call("GET product:0"), NIL);
    world.pg.sql("insert into products values (0, 'born')");
    let admin = format!("127.0.0.1:{}", sidecar.admin);
    let explained = settings.succeed(&["explain", "product:00", "--admin", &admin]);
    assert_has(&explained, "it found no row");
    assert_has(&explained, "GET gives nil, because this sidecar has yet to hear of the row");
    assert_has(
        world.settings(GATED).succeed(&["explain", "product:1", "--admin", &admin]),
        "has another route",
    );
}
