//! Values served from the process stay coherent with everything that can change them.

use crate::rig::*;

/// Reads until a reply has come from the process.
fn until_local(sidecar: &Sidecar, client: &mut Client, expected: &str) {
    let read = || {
        let before = sidecar.served("local");
        (client.call("GET product:1"), sidecar.served("local") > before)
    };
    eventually(read, (expected.into(), true));
}

#[test]
fn a_local_value_follows_every_source_of_change() {
    let mut world = World::new();
    let [sidecar, other] = [(); 2]
        .map(|()| world.sidecar(&format!("{SLOW}{PRODUCTS}local = true\nrefresh_ahead = false")));
    let mut client = sidecar.client();
    until_local(&sidecar, &mut client, "p1");
    for own in 0..50 {
        assert_eq!(
            client.call(&format!("SET product:1 {own}; GET product:1")),
            format!("OK; {own}")
        );
        assert_eq!(client.call("GET product:1; GET product:1"), format!("{own}; {own}"));
    }
    other.call("SET product:1 elsewhere");
    until_local(&sidecar, &mut client, "elsewhere");
    world.redis.call("SET product:1 direct");
    until_local(&sidecar, &mut client, "direct");
    world.redis.client().call("MULTI; CLIENT KILL TYPE normal; SET product:1 unreported; EXEC");
    until_local(&sidecar, &mut client, "unreported");
    world.pg.sql("update products set name = 'new' where id = 1");
    until_local(&sidecar, &mut client, "new");

    // After its connection was killed, the leader may repeat that delete.
    let is_copied = || {
        if world.redis.call("GET product:1") != "flushed" {
            world.redis.call("SET product:1 flushed");
        }
        let before = sidecar.served("local");
        client.call("GET product:1") == "flushed" && sidecar.served("local") > before
    };
    eventually(is_copied, true);
    world.redis.call("FLUSHALL");
    until_local(&sidecar, &mut client, "new");
    world.redis.kill();
    world.pg.sql("update products set name = 'meanwhile' where id = 1");
    eventually(|| client.call("GET product:1"), "meanwhile");
}

#[test]
fn requests_behind_a_local_hit_are_answered_as_if_each_came_alone() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}local = true"));
    let mut client = sidecar.client();
    for (behind, expected) in [
        ("GET product:2; GET product:5000; GET other", format!("p2; {NIL}; {NIL}")),
        ("SELECT 1; GET product:1; SELECT 0", format!("OK; {NIL}; OK")),
        ("MULTI; GET product:1; EXEC", "OK; QUEUED; [p1]".into()),
        ("SET product:1 mine; GET product:1; DEL product:1", "OK; mine; 1".into()),
        (&["GET product:1"; 100].join("; "), ["p1"; 100].join("; ")),
    ] {
        until_local(&sidecar, &mut client, "p1");
        assert_eq!(client.call(&format!("GET product:1; {behind}")), format!("p1; {expected}"));
    }
}

#[test]
fn requests_behind_a_reset_meet_the_limits_of_a_client_with_no_login() {
    let world = World::new();
    world.redis.call("ACL SETUSER app on >a ~* +@all");
    let built = "[[route]]\nkey = 'built:{id}'\nloader = 'client'\ntable = 'products'";
    let sidecar = world.sidecar(&format!("{PRODUCTS}local = true\n{built}"));
    // The sidecar's own connections stay logged in.
    let mut admin = world.redis.client();
    for first in ["GET product:1", "SET built:1 v", "DEL product:2"] {
        assert_eq!(admin.call("ACL SETUSER default nopass"), "OK");
        let mut client = sidecar.client();
        assert_eq!(client.call("AUTH app a"), "OK");
        until_local(&sidecar, &mut client, "p1");
        client.call(first);
        assert_eq!(admin.call("ACL SETUSER default >sesame"), "OK");
        let script = format!("{first}; RESET; MGET {}; QUIT", ["k"; 12].join(" "));
        assert_has(client.sent(&script).read_to_end(), "unauthenticated multibulk length");
    }
}

#[test]
fn a_local_value_never_outlives_its_key() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{PRODUCTS}local = true\nrefresh_ahead = false"));
    // Redis will then not notice the expiry, or report it, until the key is asked for.
    world.redis.call("DEBUG SET-ACTIVE-EXPIRE 0");
    let mut client = sidecar.client();
    let is_copied = || {
        if client.call("GET product:1") != "brief" {
            world.redis.call("SET product:1 brief PX 1000");
        }
        let before = sidecar.served("local");
        client.call("GET product:1") == "brief" && sidecar.served("local") > before
    };
    eventually(is_copied, true);
    eventually(|| client.call("GET product:1"), "p1");
}

#[test]
fn memory_stays_within_its_setting() {
    let world = World::new();
    let sidecar = world.settings(&format!("{NO_FEED}{PRODUCTS}")).top("memory = '1MB'").start();
    let keys: Vec<_> = (5000..15_000).map(|id| format!("product:{id}")).collect();
    assert_eq!(sidecar.list(&format!("MGET {}", keys.join(" "))), [NIL; 10_000]);
    assert!((500_000.0..=1_000_000.0).contains(&sidecar.metric("memory_bytes")));
}

#[test]
fn a_client_that_never_reads_local_values_is_dropped_at_its_limit() {
    let world = World::new();
    let settings = world.settings(&format!("{NO_FEED}{PRODUCTS}local = true"));
    let sidecar = settings.top("max_output_buffer = '4MB'").start();
    let (mut client, value) = (sidecar.client(), "x".repeat(15_000));
    client.call(&format!("SET product:1 {value}"));
    until_local(&sidecar, &mut client, &value);
    client.send(&["GET product:1"; 40_000].join("; "));
    eventually(|| sidecar.metric("clients_dropped_total"), 1.0);
    assert!(sidecar.served("local") < 2000, "the limit is 267 replies, and the socket takes some");
}

#[test]
fn an_mget_of_copies_skips_redis_only_for_a_client_that_may_run_it() {
    let world = World::new();
    world.redis.call("ACL SETUSER plain on nopass ~* +get");
    let sidecar = world.sidecar(&format!("{PRODUCTS}local = true\nconsistency = 'strict'"));
    let (mut client, read) = (sidecar.client(), "MGET product:1 product:2");
    let is_local = |client: &mut Client, read: &str, keys: u64| {
        let before = sidecar.served("local");
        client.call(read);
        sidecar.served("local") == before + keys
    };
    for version in 0..5 {
        eventually(|| is_local(&mut client, read, 2), true);
        world.pg.sql(&format!("update products set name = '{version}' where id = 2"));
        assert_eq!(client.call(read), format!("[p1, {version}]"));
    }
    eventually(|| is_local(&mut client, read, 2), true);
    assert_eq!(client.call("SET product:1 mine; MGET product:1 product:2"), "OK; [mine, 4]");
    assert_eq!(client.call("AUTH plain x"), "OK");
    eventually(|| is_local(&mut client, "GET product:2", 1), true);
    assert!(client.call("MGET product:2").starts_with("-NOPERM"));
    world.redis.call("ACL SETUSER plain +mget");
    eventually(|| is_local(&mut client, "MGET product:2", 1), true);
    world.redis.call("ACL SETUSER plain -mget");
    eventually(|| client.call("MGET product:2").starts_with("-NOPERM"), true);
}

#[test]
fn a_nil_that_nobody_fills_is_given_locally_until_anyone_does() {
    let world = World::new();
    let [sidecar, other] = [(); 2].map(|()| world.sidecar(&format!("{BUILT}local = true")));
    let (mut client, mut resp3) = (sidecar.client(), sidecar.client());
    resp3.call("HELLO 3");
    until_local(&sidecar, &mut client, NIL);
    assert_eq!(
        resp3.sent("GET product:1; MGET product:1 product:1; QUIT").read_to_end(),
        r"_\r\n*2\r\n_\r\n_\r\n+OK\r\n"
    );
    for writer in [&other as &dyn Server, &world.redis] {
        writer.call("SET product:1 on");
        eventually(|| client.call("GET product:1"), "on");
        writer.call("DEL product:1");
        until_local(&sidecar, &mut client, NIL);
    }
    assert_eq!(client.call("SET product:1 mine; GET product:1"), "OK; mine");
    assert_eq!(client.call("GET product:1"), "mine");
}

#[test]
fn a_fill_after_a_local_nil_and_a_change_does_not_last() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{BUILT}local = true"));
    let mut client = sidecar.client();
    until_local(&sidecar, &mut client, NIL);
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| sidecar.metric("invalidations_total"), 1.0);
    client.call("SET product:1 old EX 900");
    assert!(world.redis.call("TTL product:1").parse::<i64>().unwrap() <= 30);
}

#[test]
fn nils_are_not_copied_while_a_build_may_be_running() {
    let world = World::new();
    let sidecar =
        world.sidecar(&format!("{BUILT}local = true\nhold = '20s'\nbuild_timeout = '60s'"));
    let mut builder = sidecar.client();
    (0..50).for_each(|_| assert_eq!(builder.call("GET product:1"), NIL));
    assert_eq!(sidecar.served("local"), 0);
}

#[test]
fn a_client_reads_what_its_script_wrote_to_a_key_that_it_did_not_declare() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{PRODUCTS}local = true"));
    let mut client = sidecar.client();
    until_local(&sidecar, &mut client, "p1");
    for round in 0..30 {
        let script = format!("EVAL return(redis.call('set','product:1','{round}')) 0");
        let read = match round % 3 {
            0 => client.call(&format!("{script}; GET product:1")),
            1 => client.call(&format!("MULTI; {script}; EXEC; GET product:1")),
            _ => client.call(&script) + "; " + &client.call("GET product:1"),
        };
        assert_eq!(read.rsplit("; ").next().unwrap(), round.to_string());
        until_local(&sidecar, &mut client, &round.to_string());
    }
}

#[test]
fn each_nil_is_counted_on_a_strict_route_with_absent_and_under_a_budget() {
    for (budget, setting) in [
        ("", "consistency = 'strict'"),
        ("", "absent = 'none'"),
        ("max_queries_per_second = 1000\n", ""),
    ] {
        let world = World::new();
        let sidecar =
            world.sidecar(&format!("{budget}{BUILT}local = true\nhold = '1ms'\n{setting}"));
        let mut client = sidecar.client();
        (0..50).for_each(|_| assert_eq!(client.call("GET product:1"), NIL));
        assert_eq!(sidecar.served("client"), 50);
    }
}
