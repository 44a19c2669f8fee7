//! Clients together, and loads together, hold a bounded amount.

use crate::rig::*;

#[test]
fn the_clients_that_hold_most_are_closed_on_any_worker() {
    let redis = Redis::start(&[]);
    redis.call(&format!("SET big {}", "x".repeat(1_000_000)));
    let sidecar =
        Settings::new(&redis.url()).top("workers = 2\nmax_buffer_memory = '32MiB'").start();
    let idle = sidecar.process.peak_kib();
    let (mut modest, flood) = (sidecar.client(), vec!["GET big"; 30].join("; "));
    let mut stuck: Vec<_> = (0..20).map(|_| sidecar.client().sent(&flood)).collect();
    // The other ten send a request that never ends.
    for _ in 0..10 {
        let mut client = sidecar.client();
        client.write(b"*2\r\n$4\r\nECHO\r\n$99000000\r\n").write(&vec![b'x'; 12 << 20]);
        stuck.push(client);
    }
    eventually(|| sidecar.metric("clients_dropped_total") >= 20.0, true);
    assert_eq!(modest.call("GET big").len(), 1_000_000);
    // One request does not count.
    assert!(sidecar.metric("buffer_bytes") <= f64::from((32 + 12) << 20));
    // The manual's formula. With no limit it grows twice as much.
    let grown = sidecar.process.peak_kib() - idle;
    assert!(grown < (128 + 48 + 16) << 10, "{grown}");
    drop(stuck);
    eventually(|| sidecar.metric("buffer_bytes"), 0.0);
}

#[test]
fn large_cold_values_are_loaded_a_few_at_a_time() {
    let world = World::new();
    let sidecar = world
        .sidecar(&format!("{NO_FEED}{}", PRODUCTS.replace("'name'", "\"repeat('x', 1000000)\"")));
    let readers: Vec<_> =
        (1..=300).map(|id| sidecar.client().sent(&format!("GET product:{id}"))).collect();
    std::thread::scope(|scope| {
        for mut reader in readers {
            scope.spawn(move || assert_eq!(reader.read().len(), 1_000_000));
        }
    });
    assert!(sidecar.process.peak_kib() < 200 << 10, "{}", sidecar.process.peak_kib());
}

#[test]
fn idle_clients_keep_no_buffer_from_a_large_request() {
    let redis = Redis::start(&[]);
    let (sidecar, set) =
        (Settings::new(&redis.url()).start(), format!("SET k {}", "x".repeat(200_000)));
    let mut idle: Vec<_> = (0..500).map(|_| sidecar.client()).collect();
    idle.iter_mut().for_each(|client| assert_eq!(client.call(&set), "OK"));
    assert!(sidecar.process.peak_kib() < 70 << 10, "{}", sidecar.process.peak_kib());
}

#[test]
fn one_request_for_many_large_cold_values_counts_as_they_arrive() {
    let world = World::new();
    let route = PRODUCTS.replace("'name'", "\"repeat('x', 1000000)\"");
    let sidecar =
        world.settings(&format!("{NO_FEED}{route}")).top("max_buffer_memory = '32MiB'").start();
    let mget = |ids: std::ops::Range<u32>| {
        ids.fold("MGET".to_owned(), |all, id| format!("{all} product:{id}"))
    };
    assert!(sidecar.client().sent(&mget(1..401)).is_closed());
    assert!(sidecar.process.peak_kib() < 300 << 10, "{}", sidecar.process.peak_kib());
    let mut modest = sidecar.client();
    assert!(modest.call(&mget(501..511)).len() > 10_000_000);
    eventually(|| sidecar.metric("buffer_bytes"), 0.0);
}
