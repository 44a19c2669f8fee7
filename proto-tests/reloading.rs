//! A running sidecar takes on a new config, new passwords and new certificates.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use crate::rig::*;

const NAMES: &str = "[[route]]\nkey = 'name:{id}'\ntable = 'products'\nvalue = 'name'\n";

#[test]
fn routes_come_change_and_go_under_one_client_and_the_rest_keep_what_they_know() {
    let world = World::new();
    world.setup(PRODUCTS);
    let sidecar = world.sidecar(PRODUCTS);
    let mut client = sidecar.client();
    sidecar.cache("product:1", "p1");
    assert_eq!(client.call("GET name:2; MULTI; SET product:5 mine"), "(nil); OK; QUEUED");

    sidecar.reload(&world.settings(&format!("{PRODUCTS}{NAMES}local = true")));
    assert_eq!(client.call("EXEC; GET name:2"), "[OK]; p2");
    sidecar.cache("name:2", "p2");
    let local = || sidecar.status("/routes/1/served/local").as_u64().unwrap();
    eventually(|| client.call("GET name:2") == "p2" && local() > 0, true);
    world.redis.call("SET name:2 behind");
    eventually(|| client.call("GET name:2"), "behind");

    sidecar.reload(
        &world.settings(&(PRODUCTS.to_owned() + &NAMES.replace("'name'", "'upper(name)'"))),
    );
    sidecar.cache("name:2", "P2");
    sidecar.reload(&world.settings(PRODUCTS));
    assert_eq!(client.call("GET name:9"), NIL);
    sidecar.settle();
    world.pg.change_product(&world.redis, 3);
    assert_eq!(world.redis.call("GET product:1"), "p1");
    assert_eq!(sidecar.process.log().matches("the filter route=\"product:").count(), 1);
}

#[test]
fn no_strict_read_is_stale_and_no_client_is_dropped_while_routes_are_replaced() {
    let world = World::new();
    let config = |round: u32| {
        let strict = format!("consistency = 'strict'\nlocal = true\nttl = '{}m'\n", 10 + round);
        world.settings(&format!(
            "{SLOW}{PRODUCTS}{strict}{}",
            if round.is_multiple_of(2) { "" } else { NAMES }
        ))
    };
    config(0).succeed(&["setup"]);
    let (fleet, is_over) = ([config(0).start(), config(0).start()], AtomicBool::new(false));
    let mut clients = fleet.each_ref().map(|it| it.client());
    let mut writer = world.pg.connect();
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            for version in (0..).take_while(|_| !is_over.load(SeqCst)).take(100_000) {
                writer
                    .batch_execute(&format!("update products set name = '{version}' where id = 1"))
                    .unwrap();
                for client in &mut clients {
                    assert_eq!(
                        client.call("GET product:1; GET product:01"),
                        format!("{version}; {version}")
                    );
                }
            }
        });
        for round in (1..=6).take_while(|_| !traffic.is_finished()) {
            fleet.iter().for_each(|it| it.reload(&config(round)));
            fleet.iter().for_each(Sidecar::settle);
        }
        is_over.store(true, SeqCst);
    });
    eventually(|| stale_keys(&world.redis, &world.pg), [""; 0]);
}

#[test]
fn a_load_that_a_reload_overtakes_leaves_nothing_that_lasts() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{SLOW}{GATED}"));
    let gate = world.pg.close_gate();
    let mut reader = sidecar.client().sent("GET product:1");
    world.pg.await_gated_loads(1);
    sidecar.reload(&world.settings(&format!("{SLOW}{NAMES}")));
    drop(gate);
    assert_eq!(reader.read(), "p1");
    assert!(matches!(world.redis.life("product:1"), -2 | 0..=1000));
}

#[test]
fn keys_that_the_leader_gives_to_an_earlier_route_are_not_vouched_for() {
    let world = World::new();
    let both = format!("[[route]]\nkey = 'product:1{{rest}}'\nloader = 'client'\n{PRODUCTS}");
    world.setup(&both);
    let [leader, follower] = [world.sidecar(&both), world.sidecar(&both)];
    follower.reload(&world.settings(PRODUCTS));
    eventually(|| follower.problems("rollout").contains("product:{id}"), true);
    assert_eq!(follower.call("GET product:12"), "p12");
    world.pg.sql("update products set name = 'new' where id = 12; insert into products values (1999, 'born')");
    follower.soon("MGET product:12 product:1999", "[new, born]");
    leader.reload(&world.settings(PRODUCTS));
    leader.cache("product:1999", "born");
}

#[test]
fn a_faulty_file_changes_nothing_and_is_reported_until_it_is_mended() {
    let mut world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    let refuse = |settings: Settings, cause: &str| {
        sidecar.rewrite(&settings.top("max_clients = 1"));
        sidecar.process.signal("HUP");
        eventually(|| sidecar.problems("config").contains(cause), true);
        assert_eq!(
            [sidecar.client(), sidecar.client()].map(|mut it| it.call("GET name:1")),
            [NIL; 2]
        );
    };
    refuse(world.settings(&format!("{NAMES}tll = '1m'")), "did you mean `ttl`");
    refuse(world.settings(&NAMES.replace("'name'", "'nme'")), "\"nme\" does not exist");
    refuse(world.settings(""), "removing the last");
    world.pg.process.stop("INT");
    refuse(world.settings(NAMES), "will be tried again");
    sidecar.rewrite(&world.settings(NAMES));
    world.pg.launch();
    sidecar.soon("GET name:1", "p1");
    eventually(|| sidecar.problems("config"), "");
}

#[test]
fn a_watched_file_changes_limits_and_names_what_needs_a_restart() {
    let world = World::new();
    let sidecar = world.settings(PRODUCTS).top("watch_config = true").start();
    let mut client = sidecar.client();
    assert_eq!(client.call("PING"), "PONG");
    let limits = "watch_config = true\nmax_clients = 1\nmax_request_size = '1MB'\nmemory = '9MB'";
    sidecar
        .rewrite(&world.settings(&format!("max_queries_per_second = 7\n{PRODUCTS}")).top(limits));
    eventually(|| sidecar.metric("query_budget"), 7.0);
    eventually(
        || sidecar.problems("config"),
        "memory has changed, and takes effect only after a restart",
    );
    assert_has(sidecar.call("PING"), "max number of clients");
    assert_eq!(client.call("GET product:1"), "p1");
    assert_has(client.write(b"*2\r\n$4\r\nECHO\r\n$2000000\r\n").read(), "invalid bulk length");
}

#[test]
fn rotated_passwords_are_read_for_new_connections() {
    let (world, files) = (World::new(), Process::new());
    let rules = "host all app 127.0.0.1/32 scram-sha-256\nhost all postgres 127.0.0.1/32 trust\n";
    std::fs::write(world.pg.process.path("data/pg_hba.conf"), rules).unwrap();
    let rotate = |password: &str| {
        world.pg.as_superuser(&format!(
            "alter role app password '{password}'; select pg_reload_conf()"
        ));
        world.redis.call(&format!("ACL SETUSER own reset on >{password} ~* &* +@all"));
        std::fs::write(files.path("secret"), format!("{password}\n")).unwrap();
    };
    rotate("spring");
    let file = format!("password_file = {:?}\n", files.path("secret"));
    let settings = Settings::new(&world.redis.url().replace("//", "//own@")).redis(&file);
    let sidecar = settings.postgres(&world.pg.url(), &format!("{file}{PRODUCTS}")).start();
    sidecar.cache("product:1", "p1");
    rotate("summer");
    assert_ne!(world.redis.call("CLIENT KILL USER own"), "0");
    world.pg.as_superuser(
        "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'",
    );
    world.pg.as_superuser("update products set name = 'new' where id = 1");
    sidecar.cache("product:1", "new");
}
