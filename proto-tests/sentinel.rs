//! Failovers, by Sentinel and by DNS.

use crate::rig::*;

#[test]
fn a_client_rides_out_failovers_with_passwords_on_both() {
    let locked = "requirepass data\nmasterauth data\n";
    let (mut first, pg) = (Redis::configured(locked, &[]), Postgres::start(&[]));
    let second =
        Redis::configured(locked, &["--replicaof", "127.0.0.1", &first.port().to_string()]);
    let ask = |redis: &Redis, line: &str| redis.client().call(&format!("AUTH data; {line}"));
    eventually(|| ask(&second, "ROLE").contains("connected"), true);
    let watch = format!(
        "requirepass watch\nsentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main data\nsentinel down-after-milliseconds main 2000\nsentinel failover-timeout main 3000\n",
        first.port()
    );
    let sentinel = Redis::configured(&watch, &["--sentinel"]);
    let url = format!(
        "redis+sentinel://:data@127.0.0.1:{},127.0.0.1:{}/main",
        free_port(),
        sentinel.port()
    );
    let sidecar = Settings::new(&url)
        .after("export SNOWSHED_SENTINEL_PASSWORD=watch")
        .postgres(&pg.url(), PRODUCTS)
        .start();
    let mut client = sidecar.client();
    eventually(|| client.call("AUTH data; GET product:1"), "OK; p1");

    // The old primary is still up, and would take writes.
    eventually(|| sentinel.client().call("AUTH watch; SENTINEL FAILOVER main"), "OK; OK");
    eventually(|| sidecar.status("/redis/primaries/0"), format!("127.0.0.1:{}", second.port()));
    first.kill();
    pg.sql("update products set name = 'new' where id = 1");
    eventually(|| client.call("SET k v; GET product:1"), "OK; new");
    assert_eq!(ask(&second, "GET k"), "OK; v");
}

#[test]
fn a_sentinel_that_does_not_know_the_name_is_reported() {
    let sentinel = Redis::configured("", &["--sentinel"]);
    let sidecar =
        Settings::new(&format!("redis+sentinel://127.0.0.1:{}/mian", sentinel.port())).start();
    assert_has(sidecar.call("PING"), "does not know \"mian\"");
}

#[test]
fn a_demoted_server_is_left_for_whatever_its_name_now_leads_to() {
    let (old, new) = (Redis::start(&[]), Redis::start(&[]));
    let name = Relay::to(old.port());
    let sidecar = Settings::new(&format!("redis://127.0.0.1:{}", name.port)).start();
    let mut client = sidecar.client();
    assert_eq!(client.call("SET k old"), "OK");
    old.call(&format!("REPLICAOF 127.0.0.1 {}", new.port()));
    assert_has(client.call("SET k refused"), "-READONLY");
    name.redirect(new.port());
    eventually(|| client.call("SET k new"), "OK");
    assert_eq!(new.call("GET k"), "new");
}
