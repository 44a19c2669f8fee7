//! What snowshed stores in Redis is bounded in bytes, and it adds no error of its own.

use crate::rig::*;

const STREAM: &str = "snowshed:1:{feed}:stream";

fn own_bytes(redis: &Redis) -> u64 {
    let sum = "local\tsum=0;for\t_,key\tin\tipairs(redis.call('KEYS','snowshed:*'))do\tsum=sum+redis.call('MEMORY','USAGE',key,'SAMPLES',0)end;return\tsum";
    redis.call(&format!("EVAL {sum} 0")).parse().unwrap()
}

#[test]
fn a_bulk_update_of_uncached_rows_takes_under_two_megabytes() {
    for kind in ["", "loader = 'client'", "loader = 'client'\nobserve = true"] {
        let world = World::new();
        world.pg.sql("create table orders (id uuid primary key, paid bool); insert into orders select gen_random_uuid() from generate_series(1, 40000)");
        let sidecar = world.sidecar(&format!("[[route]]\nkey = 'storefront:production:v12:order-summary:{{id}}'\ntable = 'orders'\n{kind}"));
        world.pg.sql("update orders set paid = true");
        let mut most = 0;
        let is_done = || {
            let is_done = sidecar.metric("invalidations_total") >= 40_000.0;
            most = most.max(own_bytes(&world.redis));
            is_done
        };
        eventually(is_done, true);
        assert!((100_000..2_000_000).contains(&most), "{most} bytes with {kind:?}");
    }
}

#[test]
fn an_idle_feed_does_not_repeat_a_long_ledger_and_a_newcomer_still_learns_it() {
    let world = World::new();
    let routes: String = (0..30).map(|n| PRODUCTS.replace("product:", &format!("r{n}:"))).collect();
    world.setup(&routes);
    let mut leader = world.sidecar(&routes);
    let latest = || world.redis.call(&format!("XREVRANGE {STREAM} + - COUNT 5"));
    eventually(|| latest().matches("abridged").count() == 5 && !latest().contains("r1:"), true);
    let newcomer = world.sidecar(&routes);
    newcomer.cache("r1:1", "p1");
    leader.process.stop("TERM");
    eventually(|| newcomer.leads(), true);
    world.pg.sql("update products set name = 'new' where id = 1");
    newcomer.cache("r1:1", "new");
    assert_eq!(newcomer.metric("purges_total"), 0.0);
}

#[test]
fn a_filter_is_not_copied_through_a_redis_that_has_no_room() {
    let world = World::new();
    world.pg.sql("insert into products select n from generate_series(1001, 200000) n");
    let route = format!("{PRODUCTS}false_positive_rate = 1e-9");
    let _first = world.sidecar(&route);
    let limit = world.redis.info("used_memory").parse::<u64>().unwrap() + 1_500_000;
    world.redis.call(&format!("CONFIG SET maxmemory {limit} maxmemory-policy volatile-lru"));
    let second = world.sidecar(&route);
    assert_eq!(
        [second.metric("filter_copies_total"), second.metric("filter_scans_total")],
        [0.0, 1.0]
    );
    assert_eq!(world.redis.info("evicted_keys"), "0");
}

#[test]
fn an_applications_misses_are_refused_only_under_a_budget_that_it_asked_for() {
    let world = World::new();
    let misses = (1..=3000).map(|id| format!("GET product:{id}")).collect::<Vec<_>>().join("; ");
    let refused = |budget: &str| {
        world.redis.call("FLUSHALL");
        let mut sidecar =
            world.sidecar(&format!("timeout = '20ms'\n{budget}\n{BUILT}filter = false"));
        let replies = sidecar.client().call(&misses);
        sidecar.process.stop("TERM");
        replies.contains("TRYAGAIN")
    };
    assert_eq!([refused(""), refused("max_queries_per_second = 2000")], [false, true]);
}

#[test]
fn one_request_or_reply_may_be_larger_than_all_buffers_together() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).top("max_buffer_memory = '2MiB'").start();
    let (mut client, large) = (sidecar.client(), "x".repeat(30 << 20));
    assert_eq!(client.call(&format!("SET k {large}")), "OK");
    assert!(client.call("GET k") == large);
}

#[test]
fn an_outbox_that_nobody_reads_gives_up_its_oldest_rows_and_their_routes_are_purged() {
    let world = World::new();
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    let mut sidecar = world.sidecar(&rest);
    sidecar.cache("product:1", "p1");
    sidecar.process.stop("TERM");
    world.pg.sql("update products set name = 'new' where id = 1; alter table snowshed_outbox alter id restart 1000447");
    world.pg.sql("update products set name = 'new' where id in (2, 3)");
    assert_eq!(world.pg.sql("select min(id) from snowshed_outbox"), "1000447");
    world.sidecar(&rest).soon("GET product:1", "new");
}

#[test]
fn misses_that_no_fill_answers_take_bounded_memory_and_leave_fills_guarded() {
    for (filter, most) in [(true, 400_000), (false, 2_100_000)] {
        let world = World::new();
        let sidecar = world.sidecar(&format!("{BUILT}hold = '1ms'\nfilter = {filter}"));
        let misses = (10_000..22_000).map(|id| format!("GET product:{id}")).collect::<Vec<_>>();
        misses.chunks(500).for_each(|some| drop(sidecar.client().call(&some.join("; "))));
        let bytes = own_bytes(&world.redis);
        assert!(bytes < most, "{bytes}");
        assert_eq!(sidecar.call("GET product:1"), NIL);
        world.pg.sql("update products set name = 'new' where id = 1");
        eventually(|| sidecar.metric("invalidations_total"), 1.0);
        sidecar.call("SET product:1 old");
        sidecar.soon("EXISTS product:1", "0");
    }
}
