//! `check` tries what `run` will use, and its remedies lead to a set-up that works.

use crate::rig::*;

/// What follows `start` in `text`, up to one of `ends`.
#[track_caller]
fn phrase<'a>(text: &'a str, start: &str, ends: &[char]) -> &'a str {
    text[text.find(start).expect(text)..].split(ends).next().unwrap()
}

#[track_caller]
fn assert_works(settings: &Settings, pg: &Postgres) {
    settings.succeed(&["check"]);
    let sidecar = settings.start();
    pg.as_superuser("update products set name = 'old' where id = 1");
    sidecar.cache("product:1", "old");
    pg.as_superuser("update products set name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
    assert_eq!(sidecar.status("/problems"), serde_json::json!([]));
}

#[test]
fn the_manuals_acl_is_enough_and_so_is_the_one_that_check_prints() {
    let world = World::new();
    let manual = include_str!("../docs/compatibility.md");
    assert_eq!(world.redis.call(phrase(manual, "ACL SETUSER snowshed ", &['\n'])), "OK");
    let as_user = |name: &str, more: &str| {
        let url = format!("redis://{name}:PASSWORD@127.0.0.1:{}", world.redis.port());
        Settings::new(&url).postgres(&world.pg.url(), &format!("{PRODUCTS}{more}"))
    };
    assert_works(&as_user("snowshed", ""), &world.pg);
    world.redis.call("ACL SETUSER bare on >PASSWORD");
    let bare = as_user(
        "bare",
        "local = true\ndelete_again_after = '1s'\n[[route]]\nkey = 'my item[{id}]'\nloader = 'client'",
    );
    assert_eq!(world.redis.call(phrase(&bare.fail(&["check"]), "ACL SETUSER", &['\n'])), "OK");
    assert_works(&bare, &world.pg);
}

#[test]
fn check_names_a_command_that_redis_lacks_and_leaves_no_key() {
    let pg = Postgres::start(&[]);
    let redis = Redis::configured("rename-command EVAL \"\"", &[]);
    assert_has(
        Settings::new(&redis.url()).postgres(&pg.url(), PRODUCTS).fail(&["check"]),
        "Redis lacks EVAL",
    );
    let redis = Redis::start(&["--timeout", "300"]);
    let settings = Settings::new(&redis.url())
        .postgres(&pg.url(), &format!("{PRODUCTS}delete_again_after = '1s'"));
    assert_has(settings.succeed(&["check"]), "idle for 300 s");
    assert_eq!(redis.call("DBSIZE"), "0");
}

#[test]
fn a_role_with_odd_defaults_on_a_server_that_forbids_things_works() {
    for changes in ["outbox", "logical"] {
        let world = World::new();
        world.pg.as_superuser(
            "revoke execute on function pg_walfile_name, pg_stat_get_archiver from public;
             alter role app set default_transaction_read_only = on; alter role app set statement_timeout = 1;
             alter role app set default_transaction_isolation = serializable; alter role app set lock_timeout = 1",
        );
        let strict = if changes == "logical" { "consistency = 'strict'" } else { "" };
        let settings = world.settings(&format!("changes = '{changes}'\n{PRODUCTS}{strict}"));
        settings.succeed(&["setup"]);
        assert_works(&settings, &world.pg);
    }
}

#[test]
fn a_function_that_the_feed_may_not_call_is_named() {
    let world = World::new();
    world.pg.as_superuser("revoke execute on function pg_current_snapshot from public");
    let settings = world.settings(PRODUCTS);
    world.pg.as_superuser(phrase(&settings.fail(&["check"]), "GRANT EXECUTE", &['\n']));
    assert_works(&settings, &world.pg);
}

#[test]
fn row_level_security_is_met_with_another_role_and_not_by_weakening_the_applications() {
    let world = World::new();
    world.pg.sql("alter table products enable row level security, force row level security");
    let report = world.settings(PRODUCTS).fail(&["check"]);
    assert!(!report.contains("ALTER ROLE app"), "{report}");
    world.pg.as_superuser(phrase(&report, "CREATE ROLE", &[',']));
    let own = Settings::new(&world.redis.url())
        .postgres(&world.pg.url().replace("app@", "snowshed@"), PRODUCTS);
    world.pg.as_superuser(phrase(&own.fail(&["check"]), "GRANT SELECT", &['\n']));
    assert_has(own.fail(&["check"]), "setup --print");
    let script = own.succeed(&["setup", "--print"]);
    script
        .lines()
        .filter(|line| line.ends_with(';'))
        .for_each(|line| drop(world.pg.as_superuser(line)));
    assert_works(&own, &world.pg);
}

#[test]
fn a_lost_slot_is_named_and_setup_replaces_it() {
    let world = World::new();
    world.setup(PRODUCTS);
    world.pg.lose_slot();
    assert_has(world.settings(PRODUCTS).succeed(&["check"]), "slot is lost");
    world.setup(PRODUCTS);
    assert_eq!(world.pg.sql("select wal_status from pg_replication_slots"), "reserved");
}

#[test]
fn an_interrupted_setup_leaves_no_slot() {
    let world = World::new();
    let _open = world.pg.session("begin; create table pending ()");
    let mut setup = world.settings(PRODUCTS).spawn(&["setup"]);
    eventually(|| world.pg.waiting_for("transactionid"), "1");
    setup.stop("TERM");
    eventually(|| world.pg.sql("select count(*) from pg_replication_slots"), "0");
}

#[test]
fn init_leaves_secrets_out_and_fails_if_its_output_is_lost() {
    let world = World::new();
    world.pg.sql(r#"create table users (id int primary key, "Name" text, password_hash text); insert into users values (1, 'ann', 'x')"#);
    let init = |redirect: &str| {
        let line = format!("exec \"$0\" init --postgres {} users {redirect}", world.pg.url());
        std::process::Command::new("sh")
            .args(["-c", &line, env!("CARGO_BIN_EXE_snowshed")])
            .output()
            .unwrap()
    };
    let output = init("");
    assert_has(String::from_utf8_lossy(&output.stderr), "leaves out password_hash");
    let config = String::from_utf8(output.stdout).unwrap();
    let sidecar = world.sidecar(&config[config.find("[[route]]").unwrap()..]);
    assert_eq!(sidecar.call("GET users:1"), r#"{"id":1,"Name":"ann"}"#);
    assert_has(
        world.settings("[[route]]\nkey = 'u:{id}'\ntable = 'users'").fail(&["check"]),
        "holds password_hash",
    );
    assert_eq!(init("> /dev/full").status.code(), Some(1));
}

#[test]
fn one_address_whose_keys_must_share_a_slot_works() {
    let bus = free_port().to_string();
    let (redis, pg) =
        (Redis::start(&["--cluster-enabled", "yes", "--cluster-port", &bus]), Postgres::start(&[]));
    redis.call("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually(|| redis.call("CLUSTER INFO").contains("cluster_state:ok"), true);
    let settings = Settings::new(&redis.url()).postgres(&pg.url(), &format!("{SLOW}{PRODUCTS}"));
    let (leader, follower) = (settings.start(), settings.start());
    let reads = (1..=20).map(|id| format!("GET product:{id}")).collect::<Vec<_>>().join("; ");
    follower.client().call(&reads);
    assert_eq!(redis.list("KEYS product:*").len(), 20);
    pg.sql("update products set name = 'new' where id <= 20");
    eventually(|| redis.list("KEYS product:*").len(), 0);
    assert_eq!(leader.metric("problems") + follower.metric("problems"), 0.0);
}
