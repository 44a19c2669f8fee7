//! With no routes, a client cannot tell snowshed from Redis.

use std::io::{Read, Write};
use std::net::Shutdown;

use crate::rig::*;

fn both_poolings(redis: &Redis) -> [Sidecar; 2] {
    ["shared", "dedicated"]
        .map(|pooling| Settings::new(&redis.url()).redis(&format!("pooling = '{pooling}'")).start())
}

fn transcript(server: &impl Server, protocol: u8, request: &[u8], step: usize) -> String {
    let mut client = server.client();
    client.call(&format!("FLUSHALL; HELLO {protocol}"));
    request.chunks(step).for_each(|piece| _ = client.write(piece));
    client.read_to_end()
}

#[test]
fn replies_are_the_bytes_that_redis_sends() {
    let conversations = [
        "SET k v; GET k; GET nothing; INCR k; MGET k nothing; GET; NOPE a; HSET h a 1; HGETALL h; LPOP nothing 2",
        "WATCH k; MULTI; SET k 1; MULTI; GET k; EXEC; MULTI; NOPE; EXEC; EXEC; DISCARD",
        "SET k 0; SELECT 3; GET k; SELECT 99; SELECT x; SET k 3; RESET; GET k",
        "MULTI; SELECT 2; SET k 2; EXEC; GET k; MULTI; SELECT 4; DISCARD; GET k",
        "CLIENT SETNAME me; CLIENT GETNAME; CLIENT SETNAME a\nb; BLPOP nothing 0.01; CLIENT GETNAME; AUTH wrong; HELLO 4",
        "AUTH a b; GET k",
        "CLIENT REPLY SKIP; RESET; ECHO a; CLIENT REPLY OFF; RESET; ECHO b",
        "MULTI; CLIENT SETNAME a; DISCARD; CLIENT GETNAME; MULTI; CLIENT SETNAME b; EXEC; CLIENT GETNAME",
        "CLIENT REPLY off\0x; SET k 1; CLIENT REPLY on\0; GET k",
        "SUBSCRIBE a b; PSUBSCRIBE p*; PING; GET k; UNSUBSCRIBE; PUNSUBSCRIBE; UNSUBSCRIBE; SUBSCRIBE; GET k",
        "SSUBSCRIBE a; SUNSUBSCRIBE a b; SUBSCRIBE a; RESET; GET k",
        "CLIENT REPLY SKIP; SET k 1; CLIENT REPLY OFF; INCR k; CLIENT REPLY SKIP; GET k; CLIENT REPLY ON; GET k; CLIENT REPLY what",
        "EVAL return({1,{2,false},'x'}) 0; XADD s 1 a b; XREAD STREAMS s 0; XREAD BLOCK 1 STREAMS s $; WAIT 0 0",
        "MULTI; SUBSCRIBE a; EXEC; PING; UNSUBSCRIBE; GET k",
    ];
    let redis = Redis::start(&[]);
    for sidecar in both_poolings(&redis) {
        for (conversation, protocol) in conversations.iter().flat_map(|it| [(it, 2), (it, 3)]) {
            let request: Vec<_> =
                conversation.split("; ").chain(["QUIT"]).flat_map(encode).collect();
            let expected = transcript(&redis, protocol, &request, usize::MAX);
            for step in [3, usize::MAX] {
                assert_eq!(
                    transcript(&sidecar, protocol, &request, step),
                    expected,
                    "{conversation}, RESP{protocol}"
                );
            }
        }
    }
}

#[test]
fn inline_requests_and_garbage_get_rediss_own_answers() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut bystander = sidecar.client();
    for input in [
        "PING\r\n\r\n*0\r\nset k \"a b\\n\"\nGET k\r\nQUIT\r\n",
        "PING\r\n*1\r\n$-5\r\n",
        "*1\r\n*1\r\n",
        "*x\r\n",
        "*1\r\n$99999999999\r\n",
        "get \"k\r\n",
    ] {
        assert_eq!(
            transcript(&sidecar, 2, input.as_bytes(), usize::MAX),
            transcript(&redis, 2, input.as_bytes(), usize::MAX)
        );
        assert_eq!(bystander.call("ECHO mine"), "mine");
    }
    assert_eq!(sidecar.client().write(b"POST / HTTP/1.1\r\nSET k posted\r\n").read_to_end(), "");
    assert_eq!(redis.call("GET k"), NIL);
}

#[test]
fn a_handshake_does_not_cost_a_client_its_sharing() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).top("workers = 2").start();
    let mut clients: Vec<_> = (0..50).map(|_| sidecar.client()).collect();
    for (n, client) in clients.iter_mut().enumerate() {
        client.call(&format!("HELLO 3 SETNAME c{n}; SELECT 1; CLIENT SETINFO LIB-NAME x; CLIENT MAINT_NOTIFICATIONS ON"));
        assert_eq!(client.call(&format!("INCRBY k{n} {n}; CLIENT GETNAME")), format!("{n}; c{n}"));
    }
    assert!(redis.info("connected_clients").parse::<u32>().unwrap() <= 13);
    assert_eq!(redis.call("DBSIZE"), "0", "a plain proxy writes no key of its own");
}

#[test]
fn pushes_reach_subscribers_trackers_and_monitors() {
    let redis = Redis::start(&[]);
    for sidecar in both_poolings(&redis) {
        let (mut subscriber, mut tracker, mut monitor) =
            (sidecar.client(), sidecar.client(), sidecar.client());
        subscriber.call("SUBSCRIBE news");
        tracker.call("HELLO 3; CLIENT TRACKING ON; GET k");
        assert_eq!(monitor.call("MONITOR"), "OK");
        assert_eq!(sidecar.client().call("PUBLISH news hello; SET k v"), "1; OK");
        assert_eq!(
            (subscriber.read(), tracker.read()),
            ("[message, news, hello]".into(), ">[invalidate, [k]]".into())
        );
        eventually(|| monitor.read().ends_with(r#""SET" "k" "v""#), true);
        drop(subscriber);
        eventually(|| redis.call("PUBSUB NUMSUB news"), "[news, 0]");
    }
}

#[test]
fn a_blocked_client_outlasts_the_timeout_and_takes_no_job_once_gone() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).redis("timeout = '1s'").start();
    let worker = sidecar.client().sent("BRPOP jobs 0");
    assert_eq!(sidecar.call("BLPOP nothing 2"), NIL);
    assert_eq!(redis.info("blocked_clients"), "1");
    drop(worker);
    eventually(|| redis.info("blocked_clients"), "0");
    assert_eq!(sidecar.client().call("LPUSH jobs one; LLEN jobs"), "1; 1");
}

#[test]
fn what_a_client_sent_before_leaving_is_carried_out() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut client = sidecar.client().sent(&["INCR k"; 5000].join("; "));
    client.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(client.read_to_end().ends_with(r":5000\r\n"));
}

#[test]
fn wait_counts_writes_from_before_the_move() {
    let redis = Redis::start(&[]);
    let (replica, sidecar) = (redis.replica(), Settings::new(&redis.url()).start());
    eventually(|| sidecar.client().call("SET k 0; WAIT 1 100"), "OK; 1");
    replica.process.signal("STOP");
    assert_eq!(sidecar.client().call("SET k 1; WAIT 1 100"), "OK; 0");
}

#[test]
fn a_client_outlives_a_restart_unless_it_held_state() {
    let mut redis = Redis::start(&[]);
    for sidecar in both_poolings(&redis) {
        let [mut plain, mut moved, mut subscribed, mut queueing, mut watching] =
            [(); 5].map(|()| sidecar.client());
        plain.call("SELECT 2; PING");
        moved.call("CLIENT SETNAME old; MULTI; CLIENT SETNAME me; EXEC");
        moved.call("MULTI; CLIENT SETNAME discarded; DISCARD");
        subscribed.call("SUBSCRIBE a");
        queueing.call("MULTI; SET k half");
        watching.call("WATCH k");
        redis.kill();
        assert!(subscribed.is_closed() && queueing.is_closed() && watching.is_closed());
        assert_has(plain.call("GET k"), " snowshed: ");
        assert_has(plain.call("GET k"), "-LOADING snowshed: ");
        assert_has(moved.call("GET k"), " snowshed: ");
        redis.launch();
        eventually(|| plain.call("SET k v"), "OK");
        assert_has(moved.call("CLIENT INFO"), " name=me ");
        assert_eq!(redis.client().call("GET k; SELECT 2; GET k"), "(nil); OK; v");
    }
}

#[test]
fn a_client_that_redis_dismisses_is_closed() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut client = sidecar.client().sent("BLPOP nothing 0");
    eventually(|| redis.info("blocked_clients"), "1");
    let listed = redis.call("CLIENT LIST");
    let id = listed
        .lines()
        .find(|line| line.contains("cmd=blpop"))
        .unwrap()
        .split([' ', '='])
        .nth(1)
        .unwrap();
    redis.call(&format!("CLIENT KILL ID {id}"));
    assert_eq!(client.read_to_end(), "");
}

#[test]
fn sigterm_lets_work_in_progress_finish() {
    let redis = Redis::start(&[]);
    let mut sidecar = Settings::new(&redis.url()).top("drain_timeout = '60s'").start();
    let (mut idle, mut queueing, mut blocked) =
        (sidecar.client(), sidecar.client(), sidecar.client().sent("BLPOP jobs 0"));
    idle.call("PING");
    queueing.call("MULTI; LPUSH jobs last");
    eventually(|| redis.info("blocked_clients"), "1");
    sidecar.process.signal("TERM");
    assert!(idle.is_closed());
    assert_eq!(
        (sidecar.http("/readyz"), sidecar.http("/livez")),
        ("draining\n".into(), "ok\n".into())
    );
    assert_eq!((queueing.call("EXEC"), blocked.read()), ("[1]".into(), "[jobs, last]".into()));
    assert!(sidecar.process.wait().success());
}

#[test]
fn unix_sockets_work_on_both_sides() {
    let folder = tempfile::tempdir().unwrap();
    let [ours, theirs] =
        ["ours", "theirs"].map(|name| folder.path().join(name).display().to_string());
    let _redis = Redis::start(&["--unixsocket", &theirs]);
    let settings =
        Settings::new(&format!("redis+unix://{theirs}")).top(&format!("listen = 'unix:{ours}'"));
    settings.start().process.stop("KILL");
    let _sidecar = settings.start();
    let (mut stream, mut reply) =
        (std::os::unix::net::UnixStream::connect(&ours).unwrap(), String::new());
    stream.write_all(b"INCR k\r\nQUIT\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, ":1\r\n+OK\r\n");
}

#[test]
fn a_transaction_is_not_left_open_when_another_connection_finds_redis_down() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).redis("timeout = '1s'").start();
    let mut client = sidecar.client();
    client.call("MULTI; INCR paid");
    redis.process.signal("STOP");
    eventually(|| sidecar.call("PING").contains("is down"), true);
    client.send("DISCARD");
    eventually(|| sidecar.metric("commands_total") >= 4.0, true);
    redis.process.signal("CONT");
    eventually(|| sidecar.status("/redis/up"), true);
    client.read();
    assert_ne!(client.call("GET paid"), "QUEUED");
}

#[test]
fn requests_are_counted_even_if_their_connection_ends_with_them() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    assert!(sidecar.client().sent("INCR k; INCR k; QUIT").read_to_end().contains(":2"));
    assert_eq!(sidecar.metric("commands_total"), 3.0);
}

#[test]
fn a_half_close_behind_a_command_that_does_not_block_loses_nothing() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut client =
        sidecar.client().sent(&format!("RPUSH q 1; BLPOP q 0; {}", ["INCR k"; 100].join("; ")));
    client.stream.get_ref().shutdown(Shutdown::Write).unwrap();
    assert!(client.read_to_end().ends_with(r":100\r\n"));
}

#[test]
fn a_scripts_own_readonly_error_is_no_failover() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut subscriber = sidecar.client();
    subscriber.call("SUBSCRIBE news");
    assert_has(
        sidecar.call(r"EVAL return(redis.error_reply('READONLY\32today')) 0"),
        "-READONLY today",
    );
    assert_eq!(sidecar.client().call("BLPOP nothing 0.3; PUBLISH news hello"), "(nil); 1");
}

const ENDLESS_SCRIPT: &str = "EVAL while(true)do(function()end)()end 0";

#[test]
fn beside_a_runaway_script_other_clients_hear_that_redis_is_busy() {
    let redis = Redis::start(&["--busy-reply-threshold", "10"]);
    let sidecar = Settings::new(&redis.url()).top("workers = 1").redis("timeout = '60s'").start();
    let [mut author, mut other] = [sidecar.client(), sidecar.client()];
    assert_eq!(author.call("SELECT 1; SET k v"), "OK; OK");
    assert_eq!(other.call("SELECT 1; EVAL return(1) 0"), "OK; 1");
    author.send(&format!("{ENDLESS_SCRIPT}; GET k"));
    eventually(|| redis.call("PING").starts_with("-BUSY"), true);
    assert_has(other.call("GET k"), "-BUSY");
    assert_eq!(other.call("SCRIPT KILL"), "OK");
    assert_has(author.read(), "killed by user");
    assert_eq!(author.read(), "v");
}

fn impatient(redis: &Redis, pooling: &str) -> Sidecar {
    Settings::new(&redis.url()).redis(&format!("timeout = '1s'\npooling = '{pooling}'")).start()
}

#[test]
fn a_script_that_has_made_redis_count_as_down_can_still_be_killed() {
    let redis = Redis::start(&["--busy-reply-threshold", "10"]);
    for pooling in ["shared", "dedicated"] {
        let sidecar = impatient(&redis, pooling);
        assert_has(sidecar.call(ENDLESS_SCRIPT), "is down");
        assert_eq!(sidecar.call("SCRIPT KILL"), "OK");
        sidecar.soon("PING", "PONG");
    }
}

#[test]
fn a_script_can_be_killed_before_redis_says_that_it_is_busy() {
    // Above the timeout, because Redis counts as back once it answers BUSY.
    let redis = Redis::start(&["--busy-reply-threshold", "3000"]);
    for pooling in ["shared", "dedicated"] {
        let sidecar = impatient(&redis, pooling);
        assert_has(sidecar.call(ENDLESS_SCRIPT), "is down");
        // Its reply may time out too, but Redis acts on it.
        sidecar.call("SCRIPT KILL");
        sidecar.soon("PING", "PONG");
    }
}
