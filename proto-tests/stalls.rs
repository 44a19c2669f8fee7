//! Trouble with one row, table or transaction stays there, and nothing stops the process.

use crate::rig::*;

const OTHER: &str = "[[route]]\nkey = 'other:{id}'\ntable = 'other'\nvalue = 'name'\n";

fn with_other_table() -> World {
    let world = World::new();
    world.pg.sql(
        "create table other (id int primary key, name text); insert into other values (1, 'o1')",
    );
    world
}

#[test]
fn a_row_that_cannot_be_sent_is_passed_in_any_encoding() {
    for (encoding, changes, purges) in
        [("SQL_ASCII", "logical", false), ("WIN1252", "logical", true), ("WIN1252", "outbox", true)]
    {
        let world = World::new();
        world.pg.recreate_in(encoding);
        world.pg.sql(r#"create table "größe" ("clé" text primary key, name text); insert into "größe" values ('é', 'ü')"#);
        let rest = format!(
            "changes = '{changes}'\n{SLOW}{PRODUCTS}[[route]]\nkey = 'g:{{clé}}'\ntable = '\"größe\"'\nvalue = 'name'"
        );
        world.setup(&rest);
        let sidecar = world.sidecar(&rest);
        sidecar.cache("product:1", "p1");
        sidecar.cache("g:é", "ü");
        world.pg.sql(r#"update "größe" set name = 'ß'"#);
        sidecar.soon("GET g:é", "ß");
        // This byte is neither UTF-8 nor a letter of WIN1252.
        world.pg.sql(r#"insert into "größe" values (E'\x81', 'x'); update products set name = E'\x81' where id = 2"#);
        world.pg.sql("update products set name = 'new' where id = 1");
        sidecar.soon("GET product:1", "new");
        eventually(|| sidecar.status("/feed/state"), "live");
        eventually(|| sidecar.call("GET product:2").starts_with("-TRYAGAIN"), true);
        assert_eq!(sidecar.call("GET product:3"), "p3");
        eventually(|| sidecar.later_purges() > 0.0, purges);
    }
}

#[test]
fn a_wide_column_is_not_held_and_a_wide_key_purges() {
    let world = World::new();
    world.pg.sql("alter table products add attachment text; create table notes (title text); alter table notes replica identity full");
    let notes = "[[route]]\nkey = 'notes:{title}'\nquery = 'select count(*) from notes where title = $1'\n\
                 depends_on = [{ table = 'notes', columns = ['title'] }]";
    let sidecar = world.sidecar(&format!("{SLOW}{PRODUCTS}{notes}"));
    sidecar.cache("product:1", "p1");
    let before = sidecar.process.peak_kib();
    world
        .pg
        .sql("update products set attachment = repeat('x', 60000000), name = 'new' where id = 1");
    sidecar.soon("GET product:1", "new");
    assert!(sidecar.process.peak_kib() < before + 20_000);
    assert_eq!(sidecar.later_purges(), 0.0);
    world.pg.sql("insert into notes values (repeat('x', 1000000))");
    eventually(|| sidecar.later_purges(), 1.0);
}

#[test]
fn a_locked_table_holds_up_no_other_route() {
    let world = with_other_table();
    let rest = format!("{OTHER}{PRODUCTS}");
    world.setup(&rest);
    let mut leader = world.sidecar(&rest);
    leader.cache("product:1", "p1");
    let _migration = world.pg.session("begin; lock table other");
    // A change to the schema is seen only by a look at the catalog that got to its end.
    world.pg.sql("alter table products alter name type varchar");
    eventually(|| leader.later_purges(), 1.0);
    let newcomer = world.settings(&rest).serve();
    leader.process.stop("TERM");
    eventually(|| newcomer.status("/routes/1/filter"), "ready");
    newcomer.cache("product:1", "p1");
    world.pg.sql("update products set name = 'new' where id = 1");
    newcomer.soon("GET product:1", "new");
    assert_has(newcomer.call("GET other:1"), "-TRYAGAIN");
}

#[test]
fn a_walsender_that_is_busy_is_waited_for() {
    let world = World::new();
    world.setup(PRODUCTS);
    let sidecar = world.sidecar(PRODUCTS);
    sidecar.cache("product:1", "p1");
    let walsender = || world.pg.sql("select active_pid from pg_replication_slots");
    let first = walsender();
    // It must read this catalog for its first row, and says nothing while it waits.
    let mut blocker = world.pg.superuser_session(
        "begin; lock table pg_catalog.pg_replication_origin, pg_catalog.pg_publication_namespace",
    );
    let mut writer = world.pg.connect();
    writer.batch_execute("insert into products values (5000, 'born')").unwrap();
    eventually(|| sidecar.status("/feed/lag_seconds").as_f64() > Some(10.0), true);
    assert_has(sidecar.problems("feed"), "behind or silent");
    blocker.batch_execute("rollback").unwrap();
    sidecar.soon("GET product:5000", "born");
    assert_eq!(walsender(), first);
    assert!(!sidecar.process.log().contains("gave up the lead"));
}

#[test]
fn a_first_start_does_not_wait_for_autovacuum() {
    let world = World::new();
    world.pg.set("autovacuum_naptime", "1s");
    world.pg.sql(
        "create table other (id int primary key, name text) with (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         insert into other select i, 'o' from generate_series(1, 100000) i",
    );
    let vacuums = "select count(*) from pg_stat_activity where query like 'autovacuum:%other%'";
    eventually(|| world.pg.as_superuser(vacuums), "1");
    world.sidecar(OTHER).cache("other:1", "o");
}

#[test]
fn a_slot_that_waits_for_a_transaction_is_named_and_leaves_nothing_stale() {
    let world = with_other_table();
    let mut first = world.sidecar(PRODUCTS);
    let second = world.sidecar(PRODUCTS);
    second.cache("product:1", "p1");
    let mut unrelated = world.pg.session("begin; insert into other values (2, 'o2')");
    let process: i32 = unrelated.query_one("select pg_backend_pid()", &[]).unwrap().get(0);
    first.process.stop("TERM");
    for name in ["new", "newer"] {
        world.pg.sql(&format!("update products set name = '{name}' where id = 1"));
        second.soon("GET product:1", name);
    }
    eventually(|| second.problems("feed").contains(&format!("[{process}]")), true);
    drop(unrelated);
    second.settle();
    assert_eq!(second.problems("feed"), "");
}

#[test]
fn the_outbox_beside_a_long_transaction_skips_its_dead_rows_and_misses_no_late_commit() {
    let world = World::new();
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    let sidecar = world.sidecar(&rest);
    let _report = world.pg.session("begin isolation level repeatable read; select 1");
    let churn = || {
        (0..10).for_each(|_| drop(world.pg.sql("update products set name = name where id > 1")));
        eventually(|| world.pg.sql("select count(*) from snowshed_outbox"), "0");
    };
    churn();
    let read_per_poll = || {
        let counts = "select idx_tup_read || ' ' || idx_scan from pg_stat_user_indexes where relname = 'snowshed_outbox'";
        let look =
            || world.pg.sql(counts).split(' ').map(|it| it.parse().unwrap()).collect::<Vec<u64>>();
        let before = look();
        eventually(|| look()[1] > before[1] + 40, true);
        (look()[0] - before[0]) / (look()[1] - before[1])
    };
    eventually(|| read_per_poll() < 500, true);

    sidecar.cache("product:1", "p1");
    let mut slow = world.pg.session("begin; update products set name = 'late' where id = 1");
    churn();
    read_per_poll();
    slow.batch_execute("commit").unwrap();
    sidecar.soon("GET product:1", "late");
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_reply() {
    let (redis, folder) = (Redis::start(&[]), Process::new());
    let pipe = folder.path("pipe").display().to_string();
    // The pipe is open for reading, never read, and full before the first line.
    let prelude = format!(
        "mkfifo {pipe}; exec 2<>{pipe}; dd if=/dev/zero of={pipe} bs=1 count=9999999 oflag=nonblock 2>/dev/null"
    );
    let mut sidecar = Settings::new(&redis.url()).after(&prelude).start();
    assert_eq!(sidecar.call("PING"), "PONG");
    assert_eq!(sidecar.http("/livez"), "ok\n");
    assert!(sidecar.process.stop("TERM").success());
}

#[test]
fn a_row_that_raises_a_syntax_error_opens_no_breaker() {
    let world = World::new();
    world.pg.sql("update products set name = 'a b' where id = 1");
    let sidecar =
        world.sidecar(&format!("{NO_FEED}{}", PRODUCTS.replace("'name'", "'to_tsquery(name)'")));
    (0..8).for_each(|_| assert_has(sidecar.call("GET product:1"), "an error in a row's data"));
    assert_eq!(sidecar.call("GET product:2"), "'p2'");
}

#[test]
fn a_role_that_may_not_read_pg_locks_still_leads_and_purges() {
    let world = World::new();
    let rest = format!("changes = 'outbox'\n{PRODUCTS}");
    world.setup(&rest);
    world.pg.as_superuser("revoke select on pg_locks from public");
    assert_has(world.settings(&rest).succeed(&["check"]), "GRANT SELECT ON pg_locks");
    let sidecar = world.sidecar(&rest);
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.cache("product:1", "new");
    world.pg.sql("alter table products alter name type text using upper(name)");
    sidecar.soon("GET product:1", "NEW");
    assert!(!sidecar.process.log().contains("gave up the lead"));
}

#[test]
fn a_sidecar_that_is_stopped_while_it_replaces_a_lost_slot_leaves_a_durable_one() {
    let world = World::new();
    world.setup(PRODUCTS);
    world.pg.lose_slot();
    let open = world.pg.session("begin; create table pending ()");
    let mut sidecar = world.settings(PRODUCTS).serve();
    eventually(|| world.pg.waiting_for("transactionid"), "1");
    sidecar.process.stop("TERM");
    eventually(|| world.pg.waiting_for("transactionid"), "0");
    drop(open);
    assert_eq!(world.sidecar(PRODUCTS).status("/feed/durable"), true);
}
