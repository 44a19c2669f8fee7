//! Random sessions from many clients at once get the replies that Redis gives them directly.

use crate::rig::*;

const CLIENTS: u64 = 24;
const WRONG_PASSWORD: &str = r"-WRONGPASS invalid username-password pair or user is disabled.\r\n";

/// Each client has keys of its own, so its replies do not depend on the others' timing.
fn session(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let common = [
        "SET K V",
        "GET K",
        "INCR K",
        "DEL K",
        "MGET K K",
        "RPUSH K V V",
        "LRANGE K 0 -1",
        "APPEND K V",
        "HSET K f V",
        "HGETALL K",
        "ECHO V",
        "PING",
        "SELECT 1",
        "SELECT 0",
        "SELECT 77",
        "CLIENT SETNAME nV",
        "CLIENT GETNAME",
        "AUTH nobody V",
        "AUTH reader secret",
        "AUTH default V",
        "ACL WHOAMI",
        "RESET",
        "CLIENT REPLY SKIP",
        "GET",
        "EVAL return(redis.call('type',KEYS[1])) 1 K",
    ];
    let moving = [
        "MULTI",
        "EXEC",
        "DISCARD",
        "WATCH K",
        "UNWATCH",
        "SUBSCRIBE K",
        "UNSUBSCRIBE K",
        "NOPE V",
        "BLPOP K 0.001",
    ];
    let choices =
        if seed.is_multiple_of(2) { common.to_vec() } else { [&common[..], &moving].concat() };
    let mut bytes = Vec::new();
    for _ in 0..300 {
        let line = random.choice(&choices).unwrap().split(' ').map(|word| match word {
            "K" => format!("k{seed}.{}", random.u8(..3)),
            "V" | "nV" => random.u16(..).to_string(),
            word => word.into(),
        });
        let line = line.collect::<Vec<_>>().join(" ");
        // What a silenced transaction or subscription says differs between Redis's versions.
        bytes.extend(if line.contains("REPLY") {
            ["RESET", &line, "PING"].map(encode).concat()
        } else {
            encode(&line)
        });
    }
    let endings = [&b"*1\r\n$4\r\nQUIT\r\n"[..], b"*1\r\n$-7\r\n", b"*2\r\n:1\r\n"];
    // Redis 8.8 never answers a protocol error that it read behind a blocking command.
    let ending = if seed.is_multiple_of(2) { random.choice(endings).unwrap() } else { endings[0] };
    [&bytes, ending].concat()
}

fn transcripts(server: &(impl Server + Sync), round: u64) -> Vec<String> {
    let talk = |seed: u64| {
        let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(seed));
        client.call(if seed.is_multiple_of(3) { "HELLO 3" } else { "PING" });
        // Valkey 9.1 can leave unread what arrives while a command blocks.
        let size = if seed.is_multiple_of(2) { random.usize(5..2000) } else { usize::MAX };
        session(seed).chunks(size).for_each(|piece| _ = client.write(piece));
        // Redis 7.2 and later leave this out when other replies are waiting to be sent.
        client.read_to_end().replace(WRONG_PASSWORD, "")
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (round * CLIENTS..(round + 1) * CLIENTS)
            .map(|seed| scope.spawn(move || talk(seed)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn no_client_sees_a_trace_of_another() {
    let redis =
        Redis::configured("user reader on >secret ~* &* +@read +@connection +@transaction\n", &[]);
    let sidecar = Settings::new(&redis.url()).start();
    for round in 0..std::env::var("ISOLATION_ROUNDS").map_or(3, |rounds| rounds.parse().unwrap()) {
        let expected = transcripts(&redis, round);
        redis.call("FLUSHALL");
        for (client, (got, expected)) in
            transcripts(&sidecar, round).iter().zip(&expected).enumerate()
        {
            let at = got.bytes().zip(expected.bytes()).take_while(|(a, b)| a == b).count();
            let near =
                |text: &str| text[at.saturating_sub(200)..text.len().min(at + 200)].to_owned();
            assert_eq!(near(got), near(expected), "seed {}", round * CLIENTS + client as u64);
        }
    }
}
