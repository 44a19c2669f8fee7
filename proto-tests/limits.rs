//! Past each limit there is a clear refusal, and other clients do not notice.

use crate::rig::*;

#[test]
fn clients_past_the_limit_are_refused_in_rediss_words() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).top("max_clients = 1").start();
    let mut first = sidecar.client();
    assert_eq!(first.call("PING"), "PONG");
    assert_eq!(sidecar.client().read(), "-ERR max number of clients reached");
    drop(first);
    sidecar.soon("PING", "PONG");
}

#[test]
fn an_oversized_request_is_refused_before_it_arrives() {
    let redis = Redis::start(&["--proto-max-bulk-len", "1mb"]);
    let sidecar = Settings::new(&redis.url()).top("max_request_size = '4MB'").start();
    let mut bystander = sidecar.client();
    bystander.call("PING");
    assert_has(
        sidecar.client().write(b"*2\r\n$4\r\nECHO\r\n$5000000\r\n").read_to_end(),
        "Protocol error",
    );
    // One that only Redis refuses costs its sender the connection, and nobody else.
    let mut sender = sidecar.client().sent(&format!("SET k {}", "x".repeat(2 << 20)));
    sender.read_to_end();
    assert_eq!(bystander.call("EXISTS k"), "0");
}

#[test]
fn a_client_that_does_not_read_is_paused_and_then_gets_everything() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let value = "x".repeat(1 << 20);
    sidecar.call(&format!("SET big {value}"));
    let mut idler = sidecar.client().sent(&["INCR sent; GET big"; 200].join("; "));
    eventually(|| redis.call("GET sent") != NIL, true);
    (0..200).for_each(|_| assert_eq!(sidecar.call("PING"), "PONG"));
    assert!(redis.call("GET sent").parse::<u32>().unwrap() < 100);
    (1..=200).for_each(|n| assert!(idler.read() == n.to_string() && idler.read() == value));
}

#[test]
fn a_pipeline_that_is_written_whole_before_any_reading_does_not_deadlock() {
    let redis = Redis::start(&[]);
    let (sidecar, word) = (Settings::new(&redis.url()).start(), "x".repeat(1000));
    let replies = sidecar.client().call(&vec![format!("ECHO {word}"); 30_000].join("; "));
    assert_eq!(replies.split("; ").filter(|reply| *reply == word).count(), 30_000);
}

#[test]
fn a_client_that_only_writes_is_dropped_at_the_output_limit() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).top("max_output_buffer = '4MB'").start();
    let large = "x".repeat(8 << 20);
    assert!(
        sidecar.client().call(&format!("SET big {large}; GET big")).ends_with(&large),
        "one reply may be any size"
    );
    let _writer =
        sidecar.client().sent(&vec![format!("ECHO {}", "x".repeat(1000)); 50_000].join("; "));
    eventually(|| sidecar.metric("clients_dropped_total"), 1.0);
    assert_eq!(sidecar.call("PING"), "PONG");
}

#[test]
fn running_out_of_descriptors_does_not_end_the_process() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).after("ulimit -n 48").start();
    let mut early = sidecar.client();
    assert_eq!(early.call("INCR k"), "1");
    let crowd: Vec<_> = (0..80).map(|_| sidecar.client()).collect();
    eventually(|| sidecar.process.log().contains("ulimit -n"), true);
    assert_eq!(early.call("INCR k"), "2");
    drop(crowd);
    sidecar.soon("INCR k", "3");
}
