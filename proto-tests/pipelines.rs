//! A pipeline takes a few round trips whatever it mixes, and keeps its order.

use crate::rig::*;

const ROUTES: &str = "[[route]]\nkey = 'row:{id}'\ntable = 'products'\ntype = 'hash'
    [[route]]\nkey = 'page:{id}'\ntable = 'products'\nloader = 'client'\nhold = '1ms'\n";

#[test]
fn no_mix_goes_to_redis_one_command_at_a_time() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}{ROUTES}"));
    let reads = || world.redis.info("total_reads_processed").parse::<u32>().unwrap();
    for (shape, replies) in [
        ("SET page:N v; SADD tag N", "OK; 1"),
        ("DEL page:N; SET page:N w", "1; OK"),
        ("GET product:N; EXPIRE product:N 77; TTL product:N", "pN; 1; 77"),
        ("GET product:N; DEL product:N", "pN; 1"),
        ("GET product:N; SET product:N mine EX 1; PUBLISH news N", "pN; OK; 0"),
        ("HINCRBY row:N views 1", "1"),
        ("HGET row:N views; HINCRBY row:N views 1; HMGET row:N name views", "1; 2; [pN, 2]"),
        ("MULTI; HINCRBY row:N views 1; HLEN row:N; EXEC", "OK; QUEUED; QUEUED; [3, 3]"),
    ] {
        let each = |text: &str| {
            (1..=400).map(|n| text.replace('N', &n.to_string())).collect::<Vec<_>>().join("; ")
        };
        let (shape, before) =
            (shape.replace("HINCRBY", "hincrby").replace("HLEN", "hlen"), reads());
        assert_eq!(sidecar.call(&each(&shape)), each(replies), "{shape}");
        assert!(reads() - before < 400, "{shape}: {} reads", reads() - before);
    }
}

#[test]
fn a_fill_among_other_commands_is_still_guarded() {
    for protocol in [2, 3] {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{ROUTES}consistency = 'strict'"));
        let mut client = sidecar.client();
        client.call(&format!("HELLO {protocol}; GET page:1; GET page:2"));
        world.pg.sql("update products set name = 'new' where id = 1");
        eventually(|| sidecar.metric("invalidations_total"), 2.0);
        let replies = client.call(
            "SADD tag 1; SET page:1 old; SADD tag 2; SET page:2 v GET; SADD tag 3; EXPIRE page:2 9",
        );
        assert_eq!(replies, "1; OK; 1; (nil); 1; 1");
        assert_eq!(world.redis.call("MGET page:1 page:2"), "[(nil), v]");
    }
}

#[test]
fn large_fills_share_a_connection() {
    let world = World::new();
    let sidecar = world.sidecar(ROUTES);
    let (mut client, fill) = (sidecar.client(), format!("SET page:1 {}", "x".repeat(600_000)));
    let connections = || world.redis.info("total_connections_received").parse::<u32>().unwrap();
    let before = connections();
    (0..20).for_each(|_| assert_eq!(client.call(&fill), "OK"));
    assert!(connections() - before < 15);
}

#[test]
fn newer_commands_are_fills_deletes_and_reads_where_redis_has_them() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}{ROUTES}consistency = 'strict'"));
    let has = |name: &str| world.redis.call(&format!("COMMAND INFO {name}")) != "[(nil)]";
    let mut client = sidecar.client();
    client.call("GET page:1; GET page:2");
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| sidecar.metric("invalidations_total"), 3.0);
    for (name, command, reply, look, found) in [
        ("MSETEX", "2 page:1 old page:2 v EX 600", "1", "MGET page:1 page:2", "[(nil), v]"),
        ("HGETEX", "row:3 FIELDS 1 name", "[p3]", "HLEN row:3", "2"),
        ("HEXPIRE", "row:4 1 FIELDS 1 name", "[1]", "EXISTS row:4", "0"),
        ("DELEX", "page:2", "1", "EXISTS page:2", "0"),
    ] {
        let got = client.call(&format!("{name} {command}"));
        if has(name) {
            assert_eq!(got, reply, "{name}");
            eventually(|| world.redis.call(look), found);
        } else {
            assert_has(got, "unknown command");
        }
    }
}
