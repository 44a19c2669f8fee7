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
fn a_builder_that_never_writes_holds_the_others_only_for_a_while() {
    let redis = Redis::start(&[]);
    let (sidecar, began) = (start(&redis, "hold = '200ms'"), std::time::Instant::now());
    assert_eq!([(); 3].map(|()| sidecar.call("GET page:home")), [NIL; 3]);
    // The second waits out the first one's lease, and the third the second's.
    assert!(began.elapsed().as_millis() >= 350, "nobody was held");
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
