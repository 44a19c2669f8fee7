//! A row as a hash has every promise that a string has, and is never stored in part.

use crate::rig::*;

const HASHES: &str = "[[route]]\nkey = 'product:{id}'\ntable = 'products'\ntype = 'hash'\n";

#[test]
fn a_cold_read_gets_the_very_bytes_that_redis_then_gives() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{NO_FEED}{HASHES}"));
    let reads = "HGETALL K; HGET K name; HGET K no; HMGET K no id; HEXISTS K id; HSTRLEN K name; \
        HKEYS K; HVALS K; HLEN K; HSCAN K 0; HSCAN K 0 MATCH n*; HRANDFIELD K 0; \
        HGET K";
    let bytes = |mut client: Client, protocol: u8, read: &str| {
        client.call(&format!("HELLO {protocol}"));
        client.send(&format!("{read}; QUIT")).read_to_end()
    };
    for (protocol, id) in [(2, 1), (3, 1), (2, 0), (3, 0)] {
        let key = format!("product:{id}");
        for read in reads.replace(" K", &format!(" {key}")).split("; ") {
            sidecar.call(&format!("DEL {key}"));
            let cold = bytes(sidecar.client(), protocol, read);
            assert_eq!(cold, bytes(world.redis.client(), protocol, read), "{read}");
            let is_loaded = world.redis.life(&key) > 0;
            assert!(cold.starts_with('-') || is_loaded == (id == 1), "{read}");
        }
    }
}

#[test]
fn a_null_column_is_no_field_and_no_miss() {
    let world = World::new();
    world.pg.sql("alter table products add note text");
    let sidecar = world.sidecar(&format!("{NO_FEED}{HASHES}"));
    assert_eq!(sidecar.call("HGETALL product:1"), "[id, 1, name, p1]");
    let loads = world.pg.loads();
    let replies =
        sidecar.client().call("HGET product:1 note; HMGET product:1 note; HEXISTS product:1 note");
    assert_eq!((replies, world.pg.loads()), ("(nil); [(nil)]; 0".into(), loads));
}

#[test]
fn a_field_write_leaves_a_whole_row_or_none() {
    let world = World::new();
    let sidecar = world.sidecar(HASHES);
    let mut client = sidecar.client();
    assert_eq!(
        client.call("HSET product:1 name mine; HGETALL product:1"),
        "0; [id, 1, name, mine]"
    );
    assert!(world.redis.life("product:1") > 100_000);
    assert_eq!(client.call("HINCRBY product:2 id 5; HGET product:2 name"), "7; p2");
    assert_eq!(client.call("HSET product:0 name ghost; HGETALL product:0"), "1; []");
    assert_eq!(client.call("MULTI; HSET product:3 name mine; EXEC"), "OK; QUEUED; [0]");
    assert_eq!(client.call("HGETALL product:3"), "[id, 3, name, mine]");

    world.redis.call("ACL SETUSER reader on nopass ~* +@read +@connection +multi +discard");
    let replies = client.call("AUTH reader x; HSET product:1 name theirs; HGET product:1 name");
    assert!(client.call("HSET product:1 name").starts_with("-ERR wrong number"));
    assert!(sidecar.call("HINCRBY product:1 name 1").starts_with("-ERR hash value"));
    assert_eq!(world.redis.call("HGET product:1 name"), "mine");
    assert!(replies.starts_with("OK; -NOPERM") && replies.ends_with("; mine"), "{replies}");
}

#[test]
fn readers_share_one_load_and_a_late_fill_is_refused() {
    let world = World::new();
    let sidecar = world.sidecar(&format!(
        "{SLOW}[[route]]\nkey = 'product:{{id}}'\ntype = 'hash'
        query = 'select id, gated(name) as name from products where id = $1'
        depends_on = [{{ table = 'products', columns = ['id'] }}]"
    ));
    let gate = world.pg.close_gate();
    let mut readers = ["HGET product:1 name", "HLEN product:1"].map(|it| sidecar.client().sent(it));
    world.pg.await_gated_loads(1);
    world.pg.sql("update products set name = name || '+' where id = 1");
    eventually(|| sidecar.metric("invalidations_total"), 1.0);
    drop(gate);
    assert!(readers[0].read().starts_with("p1") && readers[1].read() == "2");
    assert_ne!(world.redis.call("HGET product:1 name"), "p1");
    assert!(sidecar.metric("fills_refused_total") >= 1.0);
    sidecar.soon("HGET product:1 name", "p1+");
}

#[test]
fn field_writes_share_a_load_and_fail_with_it() {
    let world = World::new();
    let route = "[[route]]\nkey = 'stock:{id}'\ntype = 'hash'
        query = 'select gated((100 / $1::int)::text) as count'";
    let sidecar = world.sidecar(&format!("{NO_FEED}{route}"));
    let gate = world.pg.close_gate();
    let mut first = sidecar.client().sent("HINCRBY stock:1 count -1");
    world.pg.await_gated_loads(1);
    let scripts = world.redis.info("cmdstat_evalsha");
    let mut second = sidecar.client().sent("HINCRBY stock:1 count -1");
    eventually(|| world.redis.info("cmdstat_evalsha") != scripts, true);
    drop(gate);
    let mut counts = [first.read(), second.read()];
    counts.sort();
    assert_eq!(counts, ["98", "99"]);
    assert!(sidecar.call("HINCRBY stock:0 count -1").starts_with("-TRYAGAIN"));
}

#[test]
fn a_reply_repeats_no_name_of_an_object_and_no_large_field_without_end() {
    let world = World::new();
    let route = r#"[[route]]
        key = 'o:{id}'
        type = 'hash'
        query = "select json_build_object('a', 1, 'b', repeat('x', $1), 'a', 2)""#;
    let sidecar = world.sidecar(&format!("{NO_FEED}{route}"));
    assert_eq!(sidecar.call("HGETALL o:1"), "[a, 2, b, x]");
    assert_has(sidecar.call(&format!("HMGET o:200000{}", " b".repeat(3000))), "ask for each once");
}

#[test]
fn hashes_are_strict_local_filtered_and_served_without_redis() {
    let mut world = World::new();
    let sidecar = world.sidecar(&format!("{HASHES}consistency = 'strict'\nlocal = true"));
    let mut client = sidecar.client();
    for round in 0..10 {
        let local = sidecar.served("local");
        eventually(
            || client.call("HLEN product:1") == "2" && sidecar.served("local") > local,
            true,
        );
        world.pg.sql(&format!("update products set name = 'v{round}' where id = 1"));
        assert_eq!(client.call("HGET product:1 name"), format!("v{round}"));
    }
    eventually(|| client.call("HGETALL product:0") == "[]" && sidecar.served("filter") > 0, true);
    world.redis.kill();
    eventually(|| client.call("HGETALL product:9"), "[id, 9, name, p9]");
}

#[test]
fn warm_audit_and_explain_know_hashes() {
    let world = World::new();
    let settings = world.settings(&format!("{NO_FEED}{HASHES}"));
    settings.succeed(&["warm"]);
    assert_eq!(world.redis.call("HGETALL product:1000"), "[id, 1000, name, p1000]");
    settings.succeed(&["audit"]);
    world.pg.sql("update products set name = null where id = 7");
    assert_has(settings.fail(&["audit"]), "product:7");
    assert_has(settings.succeed(&["explain", "product:7"]), "p7");
    settings.succeed(&["audit", "--repair"]);
    assert_eq!(world.redis.call("EXISTS product:7 product:8"), "1");
}

#[test]
fn exists_and_getex_load_unless_a_route_leaves_them_out() {
    let world = World::new();
    let asked = PRODUCTS.replace("product:", "asked:");
    let sidecar = world.sidecar(&format!("{PRODUCTS}also_load = []\n{asked}"));
    let mut client = sidecar.client();
    assert_eq!(client.call("EXISTS product:1; GETEX product:1"), "0; (nil)");
    assert_eq!(client.call("EXISTS asked:1 asked:0 product:1 asked:1"), "2");
    assert_eq!(client.call("GETEX asked:3 EX 50; GETEX asked:0 EX 50"), "p3; (nil)");
    assert!((1..=50_000).contains(&world.redis.life("asked:3")));
}
