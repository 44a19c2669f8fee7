//! An unmodified cache-aside application builds each value once, with no Postgres at all.

use crate::rig::*;

fn start(redis: &Redis, settings: &str) -> Sidecar {
    Settings::new(&redis.url())
        .routes(&format!("[[route]]\nkey = 'page:{{slug}}'\nloader = 'client'\n{settings}"))
        .start()
}

#[test]
fn the_first_reader_builds_and_the_rest_wait_for_its_write() {
    let redis = Redis::start(&[]);
    let fleet = [(); 2].map(|()| start(&redis, "hold = '1h'"));
    let mut builder = fleet[0].client();
    assert_eq!(builder.call("GET page:home"), NIL);
    let mut crowd: Vec<_> = fleet
        .iter()
        .cycle()
        .take(20)
        .map(|sidecar| sidecar.client().sent("GET page:home"))
        .collect();
    eventually(|| fleet.iter().map(|sidecar| sidecar.metric("commands_total")).sum::<f64>(), 21.0);
    builder.call("SET page:home html");
    assert!(crowd.iter_mut().all(|client| client.read() == "html"));
    eventually(|| redis.call("KEYS snowshed:1:lease:*"), "[]");
}

#[test]
fn a_multiplexing_client_is_never_held_while_it_owes_a_write() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    let (mut first, mut second) = (sidecar.client(), sidecar.client());
    assert_eq!((first.call("GET page:a"), second.call("GET page:b")), (NIL.into(), NIL.into()));
    assert_eq!(first.call("GET page:a; GET page:b; SET page:a built"), "(nil); (nil); OK");
    assert_eq!(sidecar.client().call("GET page:b; GET page:c"), "(nil); (nil)");
    assert_eq!(
        sidecar.client().call("GET page:b; SET page:b mine; GET page:a"),
        "(nil); OK; built"
    );
}

#[test]
fn a_pooled_connection_that_owes_a_write_is_held_until_something_comes_behind() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    let (mut pooled, mut other) = (sidecar.client(), sidecar.client());
    let await_hold = || {
        let looks = || redis.info("cmdstat_pttl");
        let before = looks();
        eventually(|| looks() != before, true);
    };
    assert_eq!(pooled.call("GET page:a"), NIL);
    pooled.send("GET page:a");
    await_hold();
    other.call("SET page:a built");
    assert_eq!(pooled.read(), "built");

    assert_eq!(pooled.call("GET page:b"), NIL);
    pooled.send("GET page:b");
    await_hold();
    assert_eq!([pooled.call("PING"), pooled.read()], [NIL, "PONG"]);
    // It has shown that it multiplexes.
    assert_eq!(pooled.call("GET page:b"), NIL);
}

#[test]
fn a_key_that_was_missed_among_several_can_be_asked_for_again_and_built() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    let mut client = sidecar.client();
    assert_eq!(client.call("MGET page:a page:b"), "[(nil), (nil)]");
    assert_eq!([client.call("GET page:a"), client.call("GET page:b")], [NIL; 2]);
}

#[test]
fn a_build_that_is_slower_than_usual_lets_one_more_reader_through_and_not_the_crowd() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '16s'");
    sidecar.client().call("GET page:quick; SET page:quick v");
    assert_eq!(sidecar.call("GET page:slow"), NIL);
    let mut crowd = [(); 10].map(|()| sidecar.client().sent("GET page:slow"));
    eventually(|| sidecar.served("client") > 2, true);
    sidecar.call("SET page:slow built");
    assert_eq!(crowd.iter_mut().map(Client::read).filter(|reply| reply == NIL).count(), 1);
}

/// Whether a read waited for another's build, which Redis shows as repeated looks.
fn is_held(redis: &Redis, client: &mut Client, key: &str) -> bool {
    redis.call("CONFIG RESETSTAT");
    assert_eq!(client.call(&format!("GET {key}")), NIL);
    !matches!(redis.info("cmdstat_pttl").split(',').next(), Some("" | "calls=1"))
}

#[test]
fn holds_that_end_empty_are_not_repeated() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '2s'");
    let held = [(); 4].map(|()| is_held(&redis, &mut sidecar.client(), "page:never"));
    assert_eq!(held, [false, true, false, false]);
    // As in PHP: each request has a new connection, and asks twice before it builds.
    let held = ["page:a", "page:b", "page:c"].map(|key| {
        let mut client = sidecar.client();
        client.call(&format!("GET {key}"));
        (is_held(&redis, &mut client, key), client.call(&format!("SET {key} v"))).0
    });
    assert_eq!(held, [true, true, false]);
    // One connection behind a lock, whose keys another is building.
    let (mut locked, mut builder) = (sidecar.client(), sidecar.client());
    let held = [1, 2, 3].map(|n| {
        locked.call(&format!("GET page:own{n}"));
        builder.call(&format!("GET page:other{n}"));
        is_held(&redis, &mut locked, &format!("page:other{n}"))
    });
    assert_eq!(held, [true, true, false]);
}

#[test]
fn ttls_that_clients_set_are_spread() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "jitter_writes = true");
    let ttl = |n| {
        sidecar.client().call(&format!("SET page:{n} v EX 100000; TTL page:{n}"))[4..]
            .parse::<u32>()
            .unwrap()
    };
    let ttls: Vec<_> = (0..50).map(ttl).collect();
    assert!(
        ttls.iter().all(|ttl| (99_990..=120_000).contains(ttl))
            && ttls.iter().any(|ttl| *ttl > 110_000),
        "{ttls:?}"
    );
    assert_eq!(sidecar.client().call("SET other v EX 100000; TTL other"), "OK; 100000");
}
