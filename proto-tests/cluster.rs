//! A client that knows only one plain Redis gets the whole cluster.

use crate::rig::*;

#[test]
fn commands_are_routed_split_and_spread() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().start();
    let mut client = sidecar.client();
    assert_eq!(
        client.call("MSET a 1 b 2 c 3; MGET c x a b; EXISTS a b x a; TOUCH a b; DBSIZE"),
        "OK; [3, (nil), 1, 2]; 3; 2; 3"
    );
    assert!(cluster.nodes.iter().all(|node| node.call("DBSIZE") == "1"));
    let (mut cursor, mut scanned) = ("0".to_owned(), String::new());
    while scanned.is_empty() || cursor != "0" {
        let page = client.call(&format!("SCAN {cursor} COUNT 1"));
        let (next, keys) = page[1..].split_once(", ").unwrap();
        (cursor, scanned) = (next.into(), scanned + keys);
    }
    assert!(
        ["a", "b", "c"]
            .iter()
            .all(|key| scanned.contains(key) && client.call("KEYS *").contains(key))
    );
    let hash = client.call("SCRIPT LOAD return(redis.call('get',KEYS[1]))");
    assert_eq!(
        client.call(&format!("EVALSHA {hash} 1 a; EVALSHA {hash} 1 b; SCRIPT EXISTS {hash} 00")),
        "1; 2; [1, 0]"
    );
    assert_has(client.call("RENAME a b"), "-CROSSSLOT");
    assert_eq!(client.call("DEL a x b; FLUSHALL; DBSIZE; RANDOMKEY"), "2; OK; 0; (nil)");

    assert_has(client.call("CLUSTER SLOTS"), "cluster support disabled");
    assert_has(client.call("WAIT 0 0"), "cannot work on Redis Cluster");
    assert_has(client.call("HELLO 3"), "mode, standalone");
    assert_has(client.call("INFO; PING"), "cluster_enabled:0");
}

#[test]
fn transactions_blocking_and_subscriptions_work() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().start();
    let [mut client, mut worker, mut subscriber] = [(); 3].map(|()| sidecar.client());
    assert_eq!(
        client.call("WATCH {a}1; MULTI; INCR {a}1; INCR {a}2; EXEC"),
        "OK; OK; QUEUED; QUEUED; [1, 1]"
    );
    assert_eq!(
        client.call("WATCH b; SET b changed; MULTI; SET b mine; EXEC; GET b"),
        "OK; OK; OK; QUEUED; (nil); changed"
    );
    assert_has(client.call("MULTI; SET b mine; EXEC now"), "-EXECABORT");
    // An unknown command to an older Redis.
    assert!(client.call("MSETEX 2 a 1 b 2 EX 100").starts_with('-'));
    assert_eq!(client.call("GET b"), "changed");
    sidecar.call("ACL SETUSER guest on >g +@all");
    assert_eq!(
        sidecar.call("WATCH b; AUTH guest g; MULTI; GET b; EXEC"),
        "OK; OK; OK; QUEUED; (nil)"
    );
    assert_has(
        client.call("MULTI; SET a 1; SET b 1; EXEC; EXISTS a"),
        "same slot; -EXECABORT Transaction discarded because of previous errors.; 0",
    );

    let blocked =
        || cluster.nodes.iter().filter(|node| node.info("blocked_clients") == "1").count();
    worker.send("BLPOP jobs 0");
    eventually(blocked, 1);
    cluster.migrate("jobs", || ());
    assert_eq!((client.call("RPUSH jobs one"), worker.read()), ("1".into(), "[jobs, one]".into()));
    worker.send("BLPOP jobs 0");
    eventually(blocked, 1);
    drop(worker);
    eventually(blocked, 0);

    subscriber.call("SUBSCRIBE news");
    assert_eq!(
        (client.call("PUBLISH news hello"), subscriber.read()),
        ("1".into(), "[message, news, hello]".into())
    );
    for channel in ["a", "b", "c"] {
        let mut subscriber = sidecar.client();
        subscriber.call(&format!("SSUBSCRIBE {channel}"));
        client.call(&format!("SPUBLISH {channel} hello"));
        assert_eq!(subscriber.read(), format!("[smessage, {channel}, hello]"));
    }
}

#[test]
fn a_shard_that_fails_over_to_an_old_copy_loses_what_had_changed() {
    let (mut cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    cluster.add("PING");
    let follow = format!("CLUSTER REPLICATE {}", cluster.nodes[1].call("CLUSTER MYID"));
    eventually(|| cluster.nodes[3].call(&follow), "OK");
    let settings = cluster.settings().postgres(&pg.url(), &format!("{SLOW}{PRODUCTS}"));
    settings.succeed(&["setup"]);
    let sidecar = settings.start();
    let read = format!(
        "MGET {}",
        (1..=30).map(|id| format!("product:{id}")).collect::<Vec<_>>().join(" ")
    );
    sidecar.call(&read);
    eventually(|| cluster.nodes[3].list("KEYS product:*").len() > 1, true);
    cluster.nodes[3].call("CONFIG SET masterauth wrong");
    cluster.nodes[1].call("CLIENT KILL TYPE replica");
    pg.sql("update products set name = 'new'");
    eventually(|| sidecar.list(&read), ["new"; 30]);
    cluster.nodes[1].kill();
    assert_eq!(cluster.nodes[3].call("CLUSTER FAILOVER TAKEOVER"), "OK");
    eventually(
        || {
            sidecar
                .status("/redis/primaries")
                .to_string()
                .contains(&cluster.nodes[3].port().to_string())
        },
        true,
    );
    eventually(
        || (sidecar.status("/redis/up"), sidecar.list(&read)),
        (true.into(), vec!["new".into(); 30]),
    );
}

#[test]
fn what_one_node_cannot_answer_for_all_is_refused_and_a_script_runs_once() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().start();
    assert_has(sidecar.client().call("MULTI; FLUSHALL; EXEC"), "send it by itself; -EXECABORT");
    assert_has(sidecar.call("PSUBSCRIBE __keyevent@0__:*"), "subscribe on each node");
    sidecar.call("ACL SETUSER bob");
    assert!(cluster.nodes.iter().all(|node| node.call("ACL USERS").contains("bob")));
    let script =
        r"EVAL redis.call('incr',KEYS[1])return(redis.error_reply('TRYAGAIN\32later')) 1 n; GET n";
    assert_has(sidecar.client().call(script), "-TRYAGAIN later");
    assert_eq!(sidecar.call("GET n"), "1");
}

#[test]
fn a_refused_multi_runs_nothing_and_a_refused_unwatch_spoils_no_later_transaction() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().start();
    sidecar
        .call("ACL SETUSER plain on >p ~* +@all -multi; ACL SETUSER wary on >w ~* +@all -unwatch");
    let mut client = sidecar.client();
    client.call("AUTH plain p; MULTI; INCR paid");
    assert_has(client.call("EXEC"), "-EXECABORT snowshed: the transaction was discarded: NOPERM");
    assert_eq!(client.call("GET paid"), NIL);
    client.call("AUTH wary w; WATCH k; MULTI; DISCARD");
    sidecar.call("SET k changed");
    assert_eq!(client.call("MULTI; GET k; EXEC"), "OK; QUEUED; [changed]");
}

#[test]
fn a_shard_that_is_down_leaves_the_others_followed_and_catches_up() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let settings = cluster
        .settings()
        .redis("timeout = '1s'")
        .postgres(&pg.url(), &format!("{SLOW}{PRODUCTS}"));
    settings.succeed(&["setup"]);
    let owner = |key: &str| {
        cluster
            .nodes
            .iter()
            .position(|node| !node.call(&format!("EXISTS {key}")).starts_with('-'))
            .unwrap()
    };
    let frozen = (owner("{feed}") + 1) % 3;
    let id = |is_frozen: bool| {
        (1..).find(|id| (owner(&format!("product:{id}")) == frozen) == is_frozen).unwrap()
    };
    let [there, elsewhere] = [true, false].map(|is_frozen| format!("product:{}", id(is_frozen)));
    let mut fleet = [settings.start(), settings.start()];
    let rename = |name: &str| pg.sql(&format!("update products set name = '{name}' where id < 50"));
    for changes_leader in [false, true] {
        rename("old");
        [&there, &elsewhere].iter().for_each(|key| fleet[1].cache(key, "old"));
        cluster.nodes[frozen].process.signal("STOP");
        if changes_leader {
            eventually(|| fleet[1].status("/feed/state"), "stale");
            fleet[0].process.stop("TERM");
        }
        rename("new");
        fleet[1].soon(&format!("GET {elsewhere}"), "new");
        eventually(|| fleet[1].problems("feed").contains("the other shards"), true);
        cluster.nodes[frozen].process.signal("CONT");
        fleet[1].settle();
        assert_eq!(stale_keys(&fleet[1], &pg), [""; 0]);
    }
}

#[test]
fn a_node_with_no_host_name_is_reached_by_its_address() {
    let cluster = Cluster::new();
    cluster.nodes.iter().for_each(|node| {
        assert_eq!(node.call("CONFIG SET cluster-preferred-endpoint-type hostname"), "OK")
    });
    let sidecar = cluster.settings().start();
    assert_eq!(sidecar.call("SET k v"), "OK");
    cluster.migrate("k", || assert_eq!(sidecar.call("GET k"), "v"));
}

#[test]
fn hashes_and_indexed_purges_span_the_nodes() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    pg.sql("create table rate (id int primary key, n int); insert into rate values (1, 0)");
    let route = "[[route]]\nkey = 'price:{id}'\ntype = 'hash'
        query = 'select name, n from products, rate where products.id = $1'
        depends_on = [{ table = 'products', columns = ['id'] }, { table = 'rate' }]";
    let sidecar = cluster.settings().postgres(&pg.url(), route).start();
    // Before any purge, which could come between the two.
    assert_eq!(sidecar.client().call("HSET price:99 n 7; HVALS price:99"), "0; [p99, 7]");
    for rate in 0..3 {
        for id in 1..=12 {
            let read = || sidecar.call(&format!("HGET price:{id} n"));
            let lasts = || sidecar.life(&format!("price:{id}")) > 100_000;
            eventually(|| (read(), lasts()), (rate.to_string(), true));
        }
        assert!(cluster.nodes.iter().all(|node| node.call("KEYS price:*") != "[]"));
        pg.sql("update rate set n = n + 1");
    }
}

#[test]
fn queued_transactions_count_against_the_buffers_bound() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().top("max_buffer_memory = '4MiB'").start();
    let mut client = sidecar.client();
    assert_eq!(client.call("MULTI"), "OK");
    let set = format!("SET k {}", "x".repeat(1_000_000));
    assert!((0..10).map(|_| client.call(&set)).filter(|reply| reply == "QUEUED").count() <= 5);
    assert_eq!(sidecar.metric("clients_dropped_total"), 1.0);
}

#[test]
fn a_cluster_with_no_reset_is_served_and_keeps_logins_apart() {
    let bus = free_port().to_string();
    let config = "rename-command RESET \"\"\nuser reader on >r ~* +@read\n";
    let node = Redis::configured(config, &["--cluster-enabled", "yes", "--cluster-port", &bus]);
    node.call("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually(|| node.call("CLUSTER INFO").contains("cluster_state:ok"), true);
    let settings = Settings::new(&format!("redis+cluster://127.0.0.1:{}", node.port()));
    settings.succeed(&["check"]);
    let sidecar = settings.start();
    assert_has(sidecar.client().call("AUTH reader r; GET k; SET k v"), "OK; (nil); -NOPERM");
    assert_eq!(sidecar.client().call("SET k v; GET k"), "OK; v");
}
