//! Nobody gets from memory or Postgres what Redis would refuse them.

use crate::rig::*;

const USERS: &str = "requirepass sesame\nuser all on >a ~* &* +@all\nuser one on >o ~product:1 +@all\nuser none on >n ~other:* +@all\n";

fn guarded(route: &str) -> (Redis, Postgres, Sidecar) {
    let (redis, pg) = (Redis::configured(USERS, &[]), Postgres::start(&[]));
    let url = format!("redis://:sesame@127.0.0.1:{}", redis.port());
    let sidecar =
        Settings::new(&url).postgres(&pg.url(), &format!("{SLOW}{PRODUCTS}{route}")).start();
    (redis, pg, sidecar)
}

#[test]
fn each_client_is_held_to_its_own_permissions() {
    let (_redis, pg, sidecar) = guarded("local = true\nfilter_first = true");
    let mut all = sidecar.client();
    all.call("AUTH all a");
    eventually(|| (all.call("GET product:2"), sidecar.served("local") > 0), ("p2".into(), true));
    let loads = pg.loads();
    for (login, refusal) in [
        ("PING", "-NOAUTH"),
        ("AUTH guess", "-NOAUTH"),
        ("AUTH none n", "-NOPERM"),
        ("HELLO 3 AUTH one o", "-NOPERM"),
    ] {
        let mut client = sidecar.client();
        client.call(login);
        for read in [
            "GET product:2",
            "GET product:02",
            "GET product:3",
            "GET product:5000",
            "MGET product:1 product:2",
        ] {
            assert!(client.call(read).starts_with(refusal), "{login}: {read}");
        }
    }
    assert_eq!(pg.loads(), loads);
    assert_eq!(sidecar.client().call("AUTH one o; GET product:1"), "OK; p1");
    assert!(
        !(sidecar.http("/status") + &sidecar.http("/metrics") + &sidecar.process.log())
            .contains("sesame")
    );
}

#[test]
fn a_revocation_reaches_local_values_and_a_rotated_password_stops_working() {
    let (redis, _pg, sidecar) = guarded("local = true");
    let (mut client, mut admin) = (sidecar.client(), redis.client());
    client.call("AUTH all a");
    eventually(|| (client.call("GET product:2"), sidecar.served("local") > 0), ("p2".into(), true));
    admin.call("AUTH sesame; ACL SETUSER all resetkeys ~other:* resetpass >b");
    eventually(|| client.call("GET product:2").starts_with("-NOPERM"), true);
    assert_has(sidecar.call("AUTH all a"), "-WRONGPASS");
    admin.call("ACL DELUSER all");
    eventually(|| client.call("GET other:1"), "(closed)");
}

#[test]
fn a_password_set_later_keeps_new_clients_off_the_shared_connection() {
    let redis = Redis::start(&[]);
    let sidecar = Settings::new(&redis.url()).start();
    let mut early = sidecar.client();
    assert_eq!(early.call("SET k v; CONFIG SET requirepass sesame; GET k"), "OK; OK; v");
    assert_has(sidecar.call("GET k"), "-NOAUTH");
    assert_has(
        sidecar.client().write(b"*11\r\n").read_to_end(),
        "unauthenticated multibulk length",
    );
    assert_eq!(
        sidecar.client().call("AUTH sesame; GET k; RESET; GET k"),
        "OK; v; RESET; -NOAUTH Authentication required."
    );
}

#[test]
fn while_redis_is_down_its_last_word_stands() {
    let (mut redis, _pg, sidecar) = guarded("");
    for login in ["HELLO 3 AUTH all a", "AUTH none n"] {
        sidecar.client().call(&format!("{login}; GET product:1"));
    }
    eventually(|| redis.client().call("AUTH sesame; ACL LOG").contains("product:*"), true);
    redis.kill();
    assert_has(sidecar.client().call("HELLO 3 AUTH all a; GET product:2"), "]; p2");
    for login in ["AUTH none n", "AUTH one o", "AUTH all wrong", "PING"] {
        assert_has(
            sidecar.client().call(&format!("{login}; GET product:2")),
            "; -LOADING snowshed: Redis at",
        );
    }
}

#[test]
fn a_refused_write_has_no_effect_and_a_refused_multi_hides_no_row() {
    let (redis, _pg, sidecar) = guarded("delete_again_after = '1h'\nfilter_first = true");
    let mut admin = redis.client();
    admin.call("AUTH sesame; ACL SETUSER reader on >r ~* +@read");
    let mut client = sidecar.client();
    assert_has(client.call("AUTH reader r; DEL product:1; MULTI"), "; -NOPERM");
    assert_eq!(
        (client.call("GET product:2"), admin.call("ZCARD snowshed:1:{feed}:again")),
        ("p2".into(), "0".into())
    );
    assert_eq!(sidecar.client().call("AUTH all a; DEL product:2 product:invalid"), "OK; 1");
    assert_eq!(admin.call("ZRANGE snowshed:1:{feed}:again 0 -1"), "[0:product:2]");
}

#[test]
fn a_user_who_may_not_select_keeps_the_database_chosen_before() {
    let redis = Redis::configured("user bob on >b ~* +get\n", &[]);
    let sidecar = Settings::new(&redis.url()).start();
    assert_eq!(sidecar.client().call("SELECT 9; SET k v; AUTH bob b; GET k"), "OK; OK; OK; v");
}

#[test]
fn a_storm_of_logins_all_succeed() {
    let redis = Redis::configured(USERS, &[]);
    let sidecar = Settings::new(&redis.url()).start();
    sidecar.process.signal("STOP");
    let mut storm: Vec<_> = (0..600).map(|_| sidecar.client().sent("HELLO 3 AUTH all a")).collect();
    sidecar.process.signal("CONT");
    storm.iter_mut().for_each(|client| assert_has(client.read(), "proto, 3"));
    assert!(!redis.process.log().contains("output buffer"));
}

/// Redis 7.2 and later do not answer a failed login while other replies are waiting to be sent, so
/// the next reply would be taken for its answer.
#[test]
fn a_login_is_never_sent_behind_another_request() {
    let redis = Redis::configured(USERS, &[]);
    let relay = Relay::to(redis.port());
    let url = format!("redis://:sesame@127.0.0.1:{}", relay.port);
    let sidecar = Settings::new(&url).start();
    let visit = || {
        let mut client = sidecar.client();
        assert_has(client.call("AUTH all guess"), "-WRONGPASS");
        assert_has(client.call("HELLO 3 AUTH all guess"), "-WRONGPASS");
        assert_has(client.call("GET k"), "-NOAUTH");
        assert_eq!(client.call("AUTH all a; CLIENT SETNAME me; SELECT 1"), "OK; OK; OK");
        // Too long to rehearse, so it goes on a new connection, where the name is replayed first.
        assert_has(client.call(&format!("AUTH all {}", "x".repeat(17_000))), "-WRONGPASS");
    };
    let reads =
        relay.record(|| std::thread::scope(|scope| (0..12).for_each(|_| _ = scope.spawn(visit))));
    let logins: Vec<_> = reads.iter().filter_map(|read| read.rsplit_once("\r\nAUTH\r\n")).collect();
    for (before, _) in &logins {
        assert_eq!(before.matches('*').count(), 1, "{before:?}");
    }
    assert!(logins.len() >= 12 * 4);
}

#[test]
fn a_login_behind_unread_messages_is_refused_in_its_place() {
    let redis = Redis::configured(USERS, &[]);
    let sidecar = Settings::new(&format!("redis://:sesame@127.0.0.1:{}", redis.port())).start();
    let (mut subscriber, mut publisher) = (sidecar.client(), redis.client());
    subscriber.call("HELLO 3 AUTH all a; SUBSCRIBE news");
    publisher.call("AUTH all a");
    let message = format!("PUBLISH news {}", "x".repeat(100_000));
    (0..200).for_each(|_| assert_eq!(publisher.call(&message), "1"));
    subscriber.send("AUTH none guess; ACL WHOAMI");
    let mut replies =
        std::iter::repeat_with(|| subscriber.read()).filter(|it| !it.starts_with('>'));
    assert_has(replies.next().unwrap(), "-WRONGPASS");
    assert_eq!(replies.next().unwrap(), "all");
}

#[test]
fn snowshed_and_redis_agree_on_who_a_client_is() {
    let redis = Redis::configured(&format!("{USERS}user stuck on >s ~* +@all -discard\n"), &[]);
    let sidecar = Settings::new(&format!("redis://:sesame@127.0.0.1:{}", redis.port())).start();
    let long = format!("HELLO 2{} AUTH one o", " SETNAME x".repeat(9));
    for login in ["HELLO 2 AUTH\0 one o", &long] {
        let mut client = sidecar.client();
        client.call(&format!("AUTH all a; {login}"));
        assert_eq!(client.call("ACL WHOAMI"), "one", "{login}");
    }
    // Redis 7.0 logs in before it finds the fault.
    for fault in ["bogus", "SETNAME a\nb"] {
        let mut client = sidecar.client();
        client.call("AUTH all a; MULTI; EXEC");
        assert_has(client.call(&format!("HELLO 2 AUTH one o {fault}")), "-ERR");
        assert_eq!(client.call("ACL WHOAMI"), "all");
    }
    // The transaction outlives a refused DISCARD, so what follows is only queued.
    let conversation = "AUTH stuck s; MULTI; DISCARD; CLIENT GETNAME; EXEC; ACL WHOAMI";
    assert_eq!(sidecar.call(conversation), redis.call(conversation));
}

#[test]
fn a_get_that_redis_queues_is_never_read_through() {
    let world = World::new();
    let sidecar = world.sidecar(PRODUCTS);
    world.redis.call("ACL SETUSER u on >x ~* +@all -multi");
    let mut client = sidecar.client();
    assert!(client.call("AUTH u x; MULTI; EXEC; ACL SETUSER u +multi; MULTI").ends_with("OK; OK"));
    assert_eq!(client.call("GET product:1; EXEC"), "QUEUED; [(nil)]");
}
