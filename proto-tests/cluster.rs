//! A client that knows only one plain Redis gets the whole cluster.

use crate::rig::*;

struct Cluster {
    nodes: Vec<Redis>,
}

impl Cluster {
    fn new() -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for (epoch, slots) in (1..).zip(["0 5460", "5461 10922", "10923 16383"]) {
            cluster
                .add(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}; CLUSTER ADDSLOTSRANGE {slots}"));
        }
        cluster.wait_until_whole();
        cluster
    }

    fn wait_until_whole(&self) {
        let is_whole = |node: &Redis| {
            let info = node.call("CLUSTER INFO");
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        eventually(|| self.nodes.iter().all(is_whole), true);
    }

    fn add(&mut self, preparation: &str) {
        let bus = free_port();
        let node = Redis::start(&[
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            &bus.to_string(),
            "--cluster-require-full-coverage",
            "no",
        ]);
        node.client().call(preparation);
        self.nodes.iter().for_each(|known| {
            assert_eq!(known.call(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port())), "OK")
        });
        self.nodes.push(node);
        let knows_all = |node: &Redis| {
            node.call("CLUSTER NODES").lines().filter(|line| !line.contains("handshake")).count()
                == self.nodes.len()
        };
        eventually(
            || {
                self.nodes.iter().all(knows_all)
                    && self.nodes[0].call("CLUSTER NODES").matches("connected ").count()
                        >= self.nodes.len().min(3)
            },
            true,
        );
    }

    fn settings(&self) -> Settings {
        Settings::new(&format!(
            "redis+cluster://127.0.0.1:{},127.0.0.1:{}",
            free_port(),
            self.nodes[0].port()
        ))
    }

    /// Moves `key`'s slot to the next node, calling `between` at each stage.
    fn migrate(&self, key: &str, mut between: impl FnMut()) {
        let slot = self.nodes[0].call(&format!("CLUSTER KEYSLOT {key}"));
        let owner = self
            .nodes
            .iter()
            .position(|node| !node.call(&format!("EXISTS {key}")).starts_with('-'))
            .unwrap();
        let (from, to) = (&self.nodes[owner], &self.nodes[(owner + 1) % 3]);
        let [from_id, to_id] = [from, to].map(|node| node.call("CLUSTER MYID"));
        assert_eq!(to.call(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")), "OK");
        assert_eq!(from.call(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")), "OK");
        between();
        while let [first, ..] = &from.list(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))[..] {
            from.call(&format!("MIGRATE 127.0.0.1 {} {first} 0 5000", to.port()));
            between();
        }
        [to, from, &self.nodes[(owner + 2) % 3]]
            .iter()
            .for_each(|node| drop(node.call(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"))));
        between();
    }
}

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
fn a_keys_commands_keep_their_order_while_its_slot_moves() {
    let cluster = Cluster::new();
    let sidecar = cluster.settings().start();
    let (mut client, mut count) = (sidecar.client(), 0);
    let mut count_on = || {
        let expected: Vec<_> = (count + 1..=count + 600).map(|n| n.to_string()).collect();
        assert_eq!(client.call(&["INCR k"; 600].join("; ")), expected.join("; "));
        assert_eq!(client.call("MULTI; INCR k; EXEC"), format!("OK; QUEUED; [{}]", count + 601));
        count += 601;
    };
    count_on();
    (0..3).for_each(|_| cluster.migrate("k", &mut count_on));
}

#[test]
fn strict_and_local_reads_stay_right_through_resharding() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let sidecar = cluster
        .settings()
        .postgres(&pg.url(), &format!("{SLOW}{PRODUCTS}consistency = 'strict'\nlocal = true"))
        .start();
    let (mut client, mut db, mut version) = (sidecar.client(), pg.connect(), 0);
    let mut change_and_read = || {
        version += 1;
        db.batch_execute(&format!("update products set name = 'v{version}' where id <= 3"))
            .unwrap();
        (0..4).for_each(|_| {
            assert_eq!(
                client.call("MGET product:1 product:2 product:3; GET product:1"),
                "[V, V, V]; V".replace('V', &format!("v{version}"))
            )
        });
    };
    change_and_read();
    for key in ["product:1", "snowshed:1:{feed}:stream", "product:2"] {
        let mut stages = 0;
        // Reading makes keys in the slot, so after a few stages the move is left to finish.
        cluster.migrate(key, || {
            stages += 1;
            if stages <= 3 {
                change_and_read();
            }
        });
        change_and_read();
    }
    sidecar.settle();
    eventually(
        || (sidecar.call("GET product:9"), sidecar.call("EXISTS product:9")),
        ("p9".into(), "1".into()),
    );
    pg.sql("truncate products");
    sidecar.soon("KEYS product:*", "[]");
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
fn a_new_node_serves_while_it_imports_its_first_slot() {
    let mut cluster = Cluster::new();
    cluster.add("PING");
    cluster.wait_until_whole();
    let (sidecar, slot) = (cluster.settings().start(), cluster.nodes[0].call("CLUSTER KEYSLOT b"));
    let [from, to] = [0, 3].map(|node| cluster.nodes[node].call("CLUSTER MYID"));
    cluster.nodes[3].call(&format!("CLUSTER SETSLOT {slot} IMPORTING {from}"));
    cluster.nodes[0].call(&format!("CLUSTER SETSLOT {slot} MIGRATING {to}"));
    assert_eq!(sidecar.client().call("BLPOP {b}q 1.5; INCR b; DBSIZE"), "(nil); 1; 1");
    assert_eq!(cluster.nodes[3].call("DBSIZE"), "1");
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
fn an_applications_fills_are_guarded_on_every_shard_and_through_a_migration() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let route = format!("{BUILT}consistency = 'strict'\nbuild_timeout = '10m'\nhold = '1ms'");
    let sidecar = cluster.settings().postgres(&pg.url(), &route).start();
    sidecar.call("ACL SETUSER app on >a ~product:* +@all");
    let mut client = sidecar.client();
    client.call("AUTH app a; MGET product:1 product:2 product:3 product:4");
    pg.sql("update products set name = 'new' where id in (1, 2)");
    // Being strict, this waits for the change.
    client.call("GET product:9");
    let late = "MSET product:1 old product:3 p3 product:4 p4; MULTI; SET product:2 old; EXEC";
    assert_eq!(client.call(late), "OK; OK; QUEUED; [OK]");
    let held = "EXISTS product:1 product:2; MGET product:3 product:4";
    assert_eq!(client.call(held), "0; [p3, p4]");
    let mut version = 0;
    cluster.migrate("product:5", || {
        version += 1;
        pg.sql(&format!("update products set name = {version} where id = 5"));
        let fill = format!("GET product:5; SET product:5 {version}");
        assert_eq!(client.call(&fill), "(nil); OK");
    });
    assert_eq!(sidecar.problems("fills"), "");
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
fn the_feed_and_fills_get_past_each_stage_of_a_slots_move() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let sidecar = cluster.settings().postgres(&pg.url(), &format!("{BUILT}hold = '1ms'")).start();
    for moved in ["product:5", "snowshed:1:{feed}:stream"] {
        sidecar.call("SET product:5 old");
        cluster.migrate(moved, || {
            let before = sidecar.metric("invalidations_total");
            pg.sql("update products set name = name || '+' where id = 5");
            eventually(|| sidecar.metric("invalidations_total") > before, true);
            assert_eq!(sidecar.client().call("GET product:5; SET product:5 new"), "(nil); OK");
        });
    }
    assert_eq!(sidecar.process.log().matches("now leads").count(), 1);
}

#[test]
fn a_purge_finds_keys_that_move_to_a_node_which_it_has_scanned() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    let sidecar = cluster.settings().postgres(&pg.url(), PRODUCTS).start();
    let scans = |node: &Redis| {
        node.info("cmdstat_scan")
            .split([',', '='])
            .nth(1)
            .map_or(0, |it| it.parse::<u32>().unwrap())
    };
    let last = &cluster.nodes[2];
    let key = (1..)
        .map(|id| format!("product:{id}"))
        .find(|key| last.call(&format!("SET {key} old")) == "OK")
        .unwrap();
    // The middle node takes many pages, so the first has been scanned while the last has yet to be.
    cluster.nodes[1].call("DEBUG POPULATE 300000");
    let before = scans(&cluster.nodes[0]);
    pg.sql("truncate products");
    // Two scans for leases come before the first for values.
    eventually(|| scans(&cluster.nodes[0]) >= before + 3, true);
    sidecar.process.signal("STOP");
    assert_eq!(last.call(&format!("GET {key}")), "old");
    cluster.migrate(&key, || ());
    sidecar.process.signal("CONT");
    eventually(|| sidecar.later_purges() > 0.0, true);
    assert_eq!(cluster.nodes[0].call(&format!("GET {key}")), NIL);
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
