//! Nothing is lost, stale or stuck while a Cluster's slots move.

use crate::rig::*;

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
fn a_slot_that_no_node_serves_costs_only_its_routes_a_purge() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    pg.sql("create table tags (id int primary key); insert into tags values (1)");
    let routes = format!("{PRODUCTS}[[route]]\nkey = 'tag:{{id}}'\ntable = 'tags'\nvalue = 'id'");
    let sidecar = cluster.settings().postgres(&pg.url(), &routes).start();
    sidecar.call("MGET product:1 tag:1");
    let at = cluster.nodes.iter().position(|node| node.call("EXISTS product:5") == "0").unwrap();
    let (owner, other) = (&cluster.nodes[at], &cluster.nodes[(at + 1) % 3]);
    let (slot, target) = (owner.call("CLUSTER KEYSLOT product:5"), other.call("CLUSTER MYID"));
    assert_eq!(owner.call(&format!("CLUSTER SETSLOT {slot} MIGRATING {target}")), "OK");
    pg.sql("update products set name = 'new' where id in (1, 5)");
    eventually(|| sidecar.later_purges(), 1.0);
    assert_eq!(sidecar.call("MGET product:1 tag:1"), "[new, 1]");
    assert_eq!(sidecar.process.log().matches("now leads").count(), 1);
}
