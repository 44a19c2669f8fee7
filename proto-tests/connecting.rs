//! What `psql` connects with works here, and our sessions have the settings that they should.

use std::os::unix::fs::PermissionsExt;

use crate::rig::*;

fn loading(value: &str) -> String {
    format!(
        "changes = 'off'\n{SLOW}[[route]]\nkey = 'product:{{id}}'\ntable = 'products'\nvalue = \"{value}\"\n"
    )
}

fn restart_with(pg: &mut Postgres, settings: &str, rule: &str) {
    pg.process.stop("INT");
    std::fs::write(pg.process.path("data/postgresql.auto.conf"), settings).unwrap();
    let rules = format!("{rule}\nhost all postgres 127.0.0.1/32 trust\n");
    std::fs::write(pg.process.path("data/pg_hba.conf"), rules).unwrap();
    pg.launch();
}

/// Each case is the environment, the URL, and whether it connects.
#[track_caller]
fn assert_like_psql(world: &World, cases: &[(&str, String, bool)]) {
    for (variables, url, works) in cases {
        let prelude = format!("export HOME={} {variables}", world.pg.process.home().display());
        assert_eq!(world.pg.psql_connects(&prelude, url), *works, "psql, with {variables} {url}");
        let settings = Settings::new(&world.redis.url())
            .after(&prelude)
            .postgres(url, &format!("{SLOW}{PRODUCTS}"));
        let (code, report) = settings.command(&["check"]);
        assert_eq!(code == 0, *works, "{variables} {url}\n{report}");
        assert!(!report.contains("sa:me"), "{report}");
    }
}

#[test]
fn certificates_are_judged_as_psql_judges_them() {
    let mut world = World::new();
    let (home, port) = (world.pg.process.home().to_owned(), world.pg.port);
    authority(&home, "ours", &[("localhost", ""), ("named", "db.test")]);
    authority(&home, "theirs", &[]);
    self_signed(&home, "alone", "localhost");
    let at = home.display();
    let url = |options: &str| format!("postgres://app:se%2Fsa:me@localhost:{port}/shop?{options}");
    let rooted =
        |mode: &str, root: &str| url(&format!("sslmode={mode}&sslrootcert={at}/{root}.crt"));
    let system = format!("SSL_CERT_FILE={at}/ours.crt");
    let mut serve = |name: &str, cases: &[(&str, String, bool)]| {
        let tls = format!(
            "ssl = on\nssl_cert_file = '{at}/{name}.crt'\nssl_key_file = '{at}/{name}.key'\n"
        );
        restart_with(&mut world.pg, &tls, "hostssl all app 127.0.0.1/32 scram-sha-256");
        assert_like_psql(&world, cases);
    };
    serve(
        "alone",
        &[
            ("", rooted("verify-full", "alone"), true),
            ("", rooted("verify-ca", "ours"), false),
            ("", url("sslmode=allow"), true),
            ("", url("sslmode=disable"), false),
            (
                "",
                url("sslmode=require&channel_binding=require&ssl_max_protocol_version=TLSv1.2"),
                true,
            ),
        ],
    );
    // Version 1, with its host only in the common name.
    serve(
        "localhost",
        &[
            ("", url("sslmode=require"), true),
            ("", rooted("verify-full", "ours"), true),
            (&system, rooted("verify-ca", "theirs"), false),
        ],
    );
    serve(
        "named",
        &[
            ("", rooted("verify-full", "ours"), false),
            ("", rooted("verify-ca", "ours"), true),
            (
                "",
                rooted("verify-full", "ours").replace("localhost", "db.test")
                    + "&hostaddr=127.0.0.1",
                true,
            ),
        ],
    );
}

#[test]
fn urls_and_passwords_are_read_as_psql_reads_them() {
    let mut world = World::new();
    world.pg.as_superuser(
        "set password_encryption = md5; create role \"zoë\" login superuser password 'p@ß+?#'",
    );
    restart_with(&mut world.pg, "", "host all app,\"zoë\" 127.0.0.1/32 md5");
    let (home, port) = (world.pg.process.home(), world.pg.port);
    let write = |name: &str, text: String| {
        std::fs::write(home.join(name), text).unwrap();
        std::fs::set_permissions(home.join(name), std::fs::Permissions::from_mode(0o600)).unwrap();
    };
    write("passwords", format!("127.0.0.1:{port}:*:app:se/sa\\:me\n"));
    write(
        ".pg_service.conf",
        format!("[shop]\nhost=127.0.0.1\nport={port}\nuser=app\ndbname=shop\npassword=se/sa:me\n"),
    );
    let (place, password) = (format!("127.0.0.1:{port}/shop"), "PGPASSWORD=se/sa:me");
    assert_like_psql(
        &world,
        &[
            (
                password,
                format!(
                    "postgresql://app@{place}?connect_timeout=10&channel_binding=prefer&target_session_attrs=read-write&keepalives_idle=30&gssencmode=disable"
                ),
                true,
            ),
            (password, format!("host=127.0.0.1 port={port} user=app dbname=shop"), true),
            ("", format!("postgres://zo%C3%AB:p%40%C3%9F+%3F#@{place}"), true),
            ("", format!("postgres://app@{place}?passfile={}/passwords", home.display()), true),
            ("", "service=shop".into(), true),
            ("", format!("postgres://app@{place}"), false),
            (password, format!("postgres://app@{place}?channel_binding=require"), false),
            (password, format!("postgres://app@{place}?sslmode=require"), false),
            (password, format!("postgres://app@{place}?pgbouncer=true"), false),
        ],
    );
    let insisting = |method: &str| {
        Settings::new(&world.redis.url())
            .after(&format!("export {password}"))
            .postgres(&format!("postgres://app@{place}?require_auth={method}"), PRODUCTS)
    };
    insisting("scram-sha-256").succeed(&["check"]);
    assert_has(insisting("!pasword").fail(&["check"]), "must list some of");

    assert_has(insisting("!scram-sha-256").fail(&["check"]), "require_auth");
}

#[test]
fn a_redis_url_is_read_as_redis_cli_reads_it() {
    let (redis, pg) = (Redis::start(&["--requirepass", "a/b"]), Postgres::start(&[]));
    let sidecar = Settings::new(&format!("redis://a%2Fb@127.0.0.1:{}/2", redis.port()))
        .postgres(&pg.url(), PRODUCTS)
        .start();
    assert_eq!(
        sidecar.client().call("AUTH a/b; GET product:1; SELECT 2; GET product:1; EXISTS product:1"),
        "OK; (nil); OK; p1; 1"
    );
}

#[test]
fn the_time_zone_is_the_databases_unless_one_is_chosen() {
    let world = World::new();
    world.pg.sql("alter database shop set timezone = 'Asia/Tokyo'; alter database shop set datestyle = 'German'");
    let (route, pooler) =
        (loading("'2031-01-02 01:00+09'::timestamptz::date"), Pooler::start(&world.pg, ""));
    let report = world.settings(&route).succeed(&["check"]);
    assert_has(report, "options=-cdatestyle%3DGerman,DMY");
    for (url, setting, date) in [
        (world.pg.url(), "", "2031-01-02"),
        (pooler.url(), "", "2031-01-02"),
        (world.pg.url(), "time_zone = 'UTC'", "2031-01-01"),
        (world.pg.url(), "time_zone = 'database'", "2031-01-02"),
        (
            world.pg.url() + "?options=-c%20timezone%3DAsia/Tokyo%20-cdatestyle%3DGerman,DMY",
            "",
            "02.01.2031",
        ),
        (pooler.url(), "time_zone = 'Asia/Seoul'", "2031-01-02"),
    ] {
        world.redis.call("FLUSHALL");
        let sidecar = Settings::new(&world.redis.url())
            .postgres(&url, &format!("{setting}\n{route}"))
            .start();
        assert_eq!(sidecar.call("GET product:1"), date, "{url} {setting}");
    }
    assert_has(world.settings(&format!("time_zone = 'Mars'\n{route}")).refusal(), "Mars");
}

#[test]
fn a_pooler_that_drops_our_options_hides_no_row_and_keeps_no_setting() {
    let world = World::new();
    let pooler = Pooler::start(&world.pg, "ignore_startup_parameters = options");
    let settings = Settings::new(&world.redis.url())
        .postgres(&pooler.url(), &loading("name || current_setting('transaction_read_only')"));
    assert_has(settings.succeed(&["check"]), "leads to a connection pooler");
    let outbox = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&outbox);
    assert_has(
        Settings::new(&world.redis.url()).postgres(&pooler.url(), &outbox).fail(&["check"]),
        "cannot hold the outbox's lock",
    );
    let sidecar = settings.start();
    (1..=8)
        .for_each(|id| assert_eq!(sidecar.call(&format!("GET product:{id}")), format!("p{id}on")));
    let mut application = postgres::Client::connect(&pooler.url(), postgres::NoTls).unwrap();
    for _ in 0..4 {
        let settings = "do $$ begin assert current_setting('row_security') = 'on' and current_setting('statement_timeout') = '0' and current_setting('lock_timeout') = '0'; end $$";
        application.batch_execute(settings).unwrap();
    }
    world.pg.sql("alter table products enable row level security, force row level security");
    assert_has(sidecar.call("GET product:9"), "-TRYAGAIN");
    assert_has(settings.fail(&["check"]), "a role of its own");
}

#[test]
fn an_idle_connection_is_closed_before_the_network_forgets_it() {
    let world = World::new();
    let sidecar = world.sidecar(&loading("name"));
    assert_eq!(sidecar.call("GET product:1"), "p1");
    let connections = || {
        world.pg.sql("select count(*) from pg_stat_activity where application_name = 'snowshed'")
    };
    assert_ne!(connections(), "0");
    eventually(connections, "0");
    assert_eq!(sidecar.call("GET product:2"), "p2");
}

#[test]
fn scram_takes_many_iterations_and_binds_to_an_rsa_pss_certificate() {
    let mut world = World::new();
    let (home, port) = (world.pg.process.home().to_owned(), world.pg.port);
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -sha384 -sigopt rsa_padding_mode:pss -keyout pss.key -out pss.crt";
    assert!(
        std::process::Command::new("openssl")
            .args(request.split(' '))
            .current_dir(&home)
            .output()
            .unwrap()
            .status
            .success()
    );
    world.pg.as_superuser(&format!("alter role app password '{}'", scram_secret("open", 100_001)));
    let tls = format!(
        "ssl = on\nssl_cert_file = '{0}/pss.crt'\nssl_key_file = '{0}/pss.key'\n",
        home.display()
    );
    restart_with(&mut world.pg, &tls, "hostssl all app 127.0.0.1/32 scram-sha-256");
    for (password, works) in [("open", true), ("shut", false)] {
        let url = format!(
            "postgres://app:{password}@127.0.0.1:{port}/shop?sslmode=require&channel_binding=require"
        );
        let (code, report) =
            Settings::new(&world.redis.url()).postgres(&url, &loading("name")).command(&["check"]);
        assert_eq!(code == 0, works, "{report}");
    }
}

fn scram_secret(password: &str, iterations: usize) -> String {
    use openssl::base64::encode_block;
    use openssl::hash::MessageDigest;
    use openssl::pkey::PKey;
    use openssl::sha::sha256;
    use openssl::sign::Signer;
    let (mut salted, hash) = ([0; 32], MessageDigest::sha256());
    openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), b"salt", iterations, hash, &mut salted)
        .unwrap();
    let key = PKey::hmac(&salted).unwrap();
    let [client, server] = ["Client Key", "Server Key"]
        .map(|it| Signer::new(hash, &key).unwrap().sign_oneshot_to_vec(it.as_bytes()).unwrap());
    format!(
        "SCRAM-SHA-256${iterations}:{}${}:{}",
        encode_block(b"salt"),
        encode_block(&sha256(&client)),
        encode_block(&server)
    )
}

#[test]
fn a_pooler_is_told_by_what_it_does_and_not_by_its_words() {
    let world = World::new();
    let statements = Pooler::start(&world.pg, "pool_mode = statement");
    let check = |url: &str, rest: &str| Settings::new(&world.redis.url()).postgres(url, rest);
    assert_has(check(&statements.url(), &loading("name")).refusal(), "set its pool_mode");

    let (listener, server) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), world.pg.port);
    let url = format!("postgres://app@{}/shop?sslmode=disable", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        listener.incoming().flatten().take(100).for_each(|it| refuse_options(it, server))
    });
    assert_has(check(&url, PRODUCTS).refusal(), "set `direct_url`");
    assert_eq!(check(&url, &loading("name")).start().call("GET product:1"), "p1");
}

/// Relays a connection to Postgres, unless its startup message has `options`.
fn refuse_options(mut near: std::net::TcpStream, server: u16) {
    use std::io::Write;
    let mut startup = [0; 1024];
    let length = near.peek(&mut startup).unwrap();
    if startup[..length].windows(8).any(|it| it == b"options\0") {
        std::io::Read::read(&mut near, &mut startup).ok();
        near.write_all(b"E\0\0\0\x19SFATAL\0C08P01\0Mnein\0\0").ok();
        return;
    }
    let far = std::net::TcpStream::connect(("127.0.0.1", server)).unwrap();
    for (from, to) in [(&near, &far), (&far, &near)] {
        let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
        std::thread::spawn(move || {
            std::io::copy(&mut from, &mut to).and(to.shutdown(std::net::Shutdown::Both)).ok()
        });
    }
}
