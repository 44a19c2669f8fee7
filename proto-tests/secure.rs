//! TLS to both servers, SCRAM, and loads through PgBouncer.

use crate::rig::*;

#[test]
fn redis_is_verified_and_given_a_client_certificate() {
    let (files, port) = (Process::new(), free_port());
    authority(files.home(), "ours", &[("server", "127.0.0.1"), ("app", "app")]);
    authority(files.home(), "theirs", &[]);
    let at = files.home().display();
    let _redis = Redis::configured(
        &format!(
            "tls-port {port}\ntls-cert-file {at}/server.crt\ntls-key-file {at}/server.key\ntls-ca-cert-file {at}/ours.crt\n"
        ),
        &[],
    );
    let start =
        |lines: &str| Settings::new(&format!("rediss://127.0.0.1:{port}")).redis(lines).start();
    let identity = format!("tls_cert_file = '{at}/app.crt'\ntls_key_file = '{at}/app.key'\n");
    let (sidecar, large) =
        (start(&format!("{identity}tls_ca_file = '{at}/ours.crt'")), "x".repeat(5 << 20));
    assert!(
        sidecar.client().call(&format!("INCR n; SET k {large}; GET k"))
            == format!("1; OK; {large}")
    );
    assert_has(
        start(&format!("{identity}tls_ca_file = '{at}/theirs.crt'")).call("PING"),
        "its certificate was refused",
    );
    assert_has(
        start(&format!("{identity}tls_ca_file = '{at}/ours.crt'\ntls_server_name = 'other'"))
            .call("PING"),
        "not for the name",
    );
    assert_has(start(&format!("tls_ca_file = '{at}/ours.crt'")).call("PING"), " snowshed: ");
}

#[test]
fn postgres_is_verified_for_loads_and_for_the_feed_with_scram_and_a_client_certificate() {
    let mut world = World::new();
    let home = world.pg.process.home().to_owned();
    authority(&home, "ours", &[("server", "127.0.0.1"), ("app", "app")]);
    authority(&home, "theirs", &[]);
    let at = home.display();
    let tls = format!(
        "ssl = on\nssl_cert_file = '{at}/server.crt'\nssl_key_file = '{at}/server.key'\nssl_ca_file = '{at}/ours.crt'\n"
    );
    let rules = "hostssl all app 127.0.0.1/32 scram-sha-256 clientcert=verify-full\nhost all postgres 127.0.0.1/32 trust\n";
    world.pg.process.stop("INT");
    std::fs::write(home.join("data/postgresql.auto.conf"), tls).unwrap();
    std::fs::write(home.join("data/pg_hba.conf"), rules).unwrap();
    world.pg.launch();
    let settings = |password: &str, options: &str| {
        let url = format!(
            "postgres://app:{password}@127.0.0.1:{}/shop?sslcert={at}/app.crt&sslkey={at}/app.key&{options}",
            world.pg.port
        );
        Settings::new(&world.redis.url())
            .postgres(&url, &format!("changes = 'logical'\n{PRODUCTS}"))
    };
    let sidecar = settings("se%2Fsa:me", &format!("sslrootcert={at}/ours.crt")).start();
    sidecar.soon("GET product:1", "p1");
    world.pg.as_superuser("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
    assert_has(
        settings("wrong", &format!("sslrootcert={at}/ours.crt")).refusal(),
        "password authentication failed",
    );
    for mode in ["", "&sslmode=require"] {
        assert_has(
            settings("se%2Fsa:me", &format!("sslrootcert={at}/theirs.crt{mode}")).refusal(),
            "certificate",
        );
    }
}

#[test]
fn loads_go_through_a_transaction_pooler_and_the_feed_goes_around_it() {
    let world = World::new();
    let pooler = Pooler::start(&world.pg, "");
    let routes = format!(
        "{SLOW}{PRODUCTS}[[route]]\nkey = 'mode:{{n}}'\nquery = \"select current_setting('transaction_read_only') || $1::int\""
    );
    let settings = |rest: &str| Settings::new(&world.redis.url()).postgres(&pooler.url(), rest);
    assert_has(settings(&routes).refusal(), "set `direct_url`");
    let sidecar = settings(&format!("direct_url = '{}'\n{routes}", world.pg.url())).start();
    (1..=40).for_each(|n| {
        assert_eq!(sidecar.call(&format!("MGET product:{n} mode:{n}")), format!("[p{n}, on{n}]"))
    });
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
}
