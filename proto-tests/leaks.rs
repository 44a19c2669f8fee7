//! No key, cell or secret column reaches someone whom Redis or the config has not allowed it.

use std::io::BufReader;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::rig::*;

/// From a loopback address that is not the machine's own, as a service mesh forwards other hosts.
fn from_elsewhere(sidecar: &Sidecar) -> Client {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 6], 0)).into()).unwrap();
    socket.connect(&SocketAddr::from(([127, 0, 0, 1], sidecar.port())).into()).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    Client { stream: BufReader::new(socket.into()) }
}

#[test]
#[cfg(target_os = "linux")]
fn protected_mode_keeps_other_hosts_out() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut stranger = from_elsewhere(&sidecar);
    assert_has(stranger.call("SET k v"), "-DENIED");
    assert!(stranger.is_closed());
    assert_eq!(sidecar.call("EXISTS k"), "0");

    redis.call("CONFIG SET protected-mode no");
    eventually(|| from_elsewhere(&sidecar).call("PING"), "PONG");
    redis.call("CONFIG SET protected-mode yes");
    eventually(|| from_elsewhere(&sidecar).call("PING").starts_with("-DENIED"), true);
    redis.call("CONFIG SET requirepass open");
    eventually(|| from_elsewhere(&sidecar).call("AUTH open"), "OK");
}

#[test]
#[cfg(target_os = "linux")]
fn so_do_the_commands_that_redis_allows_only_locally() {
    let local = "protected-mode no\nenable-debug-command local\nenable-protected-configs local\n";
    let redis = Redis::configured(local, &[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut stranger = from_elsewhere(&sidecar);
    for command in ["DEBUG SLEEP 0", "config set maxmemory 0 DBFILENAME other.rdb"] {
        assert_has(stranger.call(command), "only from Redis's own machine");
        assert_has(stranger.call(&format!("MULTI; {command}; EXEC")), "-EXECABORT");
        assert_eq!(sidecar.call(command), "OK");
    }
    assert_eq!(stranger.call("CONFIG SET maxmemory 0"), "OK");
}

#[test]
fn a_secret_column_that_is_added_later_is_never_served() {
    let world = World::new();
    let routes = "[[route]]\nkey = 'row:{id}'\ntable = 'products'\n[[route]]\nkey = 'hash:{id}'\ntable = 'products'\ntype = 'hash'\n";
    // With no feed, nothing tells the sidecar of the migration.
    let sidecar = world.sidecar(&format!("{NO_FEED}{routes}"));
    assert_eq!(sidecar.call("GET row:1"), r#"{"id":1,"name":"p1"}"#);
    world.pg.sql("alter table products add reset_token text default 'sesame', add note text");
    assert_eq!(
        sidecar.client().call("GET row:2; HGETALL hash:2"),
        r#"{"id":2,"name":"p2","note":null}; [id, 2, name, p2]"#
    );
}

#[test]
fn a_query_that_comes_to_give_a_secret_stops_loading() {
    let world = World::new();
    let sidecar = world.sidecar(&PRODUCTS.replace("'name'", "'to_json(products)'"));
    world.pg.sql("alter table products add api_key text default 'sesame'");
    eventually(|| sidecar.call("GET product:1").contains("list the columns"), true);
    assert_has(sidecar.problems("postgres"), "api_key");
}

#[test]
fn the_admin_port_shows_keys_only_to_one_who_has_rediss_login() {
    let (redis, pg) = (Redis::start(&["--requirepass", "open"]), Postgres::start(&[]));
    let settings = Settings::new(&format!("redis://:open@127.0.0.1:{}", redis.port()));
    let settings = settings.top("slow_read = '1ms'").postgres(&pg.url(), &format!("{SLOW}{GATED}"));
    let sidecar = settings.start();
    let (gate, mut client) = (pg.close_gate(), sidecar.client().sent("AUTH open; GET product:777"));
    pg.await_gated_loads(1);
    drop(gate);
    assert_eq!([client.read(), client.read()], ["OK", "p777"]);
    assert_eq!(sidecar.status("/slow_reads/0/route"), "product:{id}");
    assert!(!sidecar.http("/status").contains("product:777"));
    assert_has(
        sidecar.http(&format!("/explain?db=0&key={}", hex::encode("product:777"))),
        "try /livez",
    );
    let admin = format!("127.0.0.1:{}", sidecar.admin);
    assert_has(settings.succeed(&["top", "--once", "--admin", &admin]), "product:777");
}

#[test]
fn a_cell_stays_out_of_replies_the_log_and_problems() {
    let world = World::new();
    world.pg.sql("update products set name = case id when 1 then 'sesame' else '1' end");
    let route = format!("{}where = 'name::int > 0'", PRODUCTS);
    let sidecar = world.settings(&route).serve();
    eventually(|| sidecar.problems("filter").contains("22P02"), true);
    let reply = sidecar.call("GET product:1");
    assert_has(&reply, "invalid input syntax");
    for said in [reply, sidecar.process.log(), sidecar.http("/status")] {
        assert!(!said.contains("sesame"), "{said}");
    }
    assert_has(world.settings(&route).succeed(&["explain", "product:1"]), "sesame");
}

#[test]
fn init_embeds_no_table_of_credentials() {
    let world = World::new();
    world.pg.sql("create table api_tokens (key text primary key, product bigint references products); create table reviews (id int primary key, product bigint references products)");
    let mut init = std::process::Command::new(env!("CARGO_BIN_EXE_snowshed"));
    let output = init
        .args(["init", "--children", "products", "--postgres", &world.pg.url()])
        .output()
        .unwrap();
    let config = String::from_utf8_lossy(&output.stdout);
    assert!(config.contains("reviews") && !config.contains("api_tokens"), "{config}");
}
