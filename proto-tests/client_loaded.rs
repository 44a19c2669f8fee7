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
fn a_connection_is_held_for_its_own_miss_only_once_it_has_been_seen_to_carry_several_builders() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    let (mut pooled, mut other) = (sidecar.client(), sidecar.client());
    assert_eq!([(); 3].map(|()| pooled.call("GET page:a")), [NIL; 3]);
    other.call("SET page:a 1");
    // A fill is noted just after its reply.
    eventually(|| redis.call("KEYS snowshed:1:lease:*"), "[]");
    other.call("SET page:a 2; SET page:a 3; PING");
    assert_eq!([(); 2].map(|()| pooled.call("GET page:b")), [NIL; 2]);
    pooled.send("GET page:b");
    await_hold(&redis);
    other.call("SET page:b built");
    assert_eq!(pooled.read(), "built");
}

#[test]
fn a_library_with_a_lock_of_its_own_may_look_again_on_any_connection() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    let mut client = sidecar.client();
    for key in ["page:a", "page:b"] {
        assert_eq!([(); 2].map(|()| client.call(&format!("GET {key}"))), [NIL; 2]);
        client.call(&format!("SET {key} v"));
        eventually(|| redis.call("KEYS snowshed:1:lease:*"), "[]");
    }
    assert_eq!([(); 2].map(|()| sidecar.client().call("GET page:c")), [NIL; 2]);
}

#[test]
fn a_hold_ends_when_other_work_comes_behind_it() {
    let redis = Redis::start(&[]);
    let sidecar = start(&redis, "hold = '1h'");
    sidecar.call("GET page:a");
    for work in ["GET session:1", "GET page:b", "GETDEL other"] {
        let mut client = sidecar.client().sent("GET page:a");
        await_hold(&redis);
        assert_eq!([client.call(work), client.read()], [NIL; 2]);
    }
    let impatient = start(&redis, "hold = '0s'");
    assert_eq!(impatient.call("GET page:a"), NIL);
}

/// Waits until a reader has looked at another's lease more than once.
pub fn await_hold(redis: &Redis) {
    let looks = || redis.info("cmdstat_pttl");
    for _ in 0..3 {
        let before = looks();
        eventually(|| looks() != before, true);
    }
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
    // Two keys running show that the route's are not filled, until one is.
    let held = ["page:a", "page:b"].map(|key| {
        sidecar.call(&format!("GET {key}"));
        is_held(&redis, &mut sidecar.client(), key)
    });
    assert_eq!(held, [true, false]);
    let sidecar = start(&redis, "hold = '2s'");
    // One connection behind a lock, whose keys another is building.
    let (mut locked, mut builder) = (sidecar.client(), sidecar.client());
    let held = [1, 2, 3].map(|n| {
        locked.call(&format!("GET page:own{n}"));
        builder.call("SET page:filled v");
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
