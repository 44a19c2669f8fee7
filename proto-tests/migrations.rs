//! What a migration purges, what it leaves warm, and that snowshed is never in its way.

use crate::rig::*;

const FEEDS: [&str; 2] = ["changes = 'logical'\n", "changes = 'outbox'\n"];
const WITNESS: &str = "[[route]]\nkey = 'witness:{id}'\nquery = 'select edition() from witnesses where id = $1'\nfilter = false\n";
const EVENTS: &str = "[[route]]\nkey = 'event:{id}'\ntable = 'events'\nvalue = 'name'\n";
const SCHEMA: &str = "
    create table witnesses (id int primary key); insert into witnesses values (1);
    create function edition() returns text language sql stable as $$ select '0' $$;
    create table events (id int primary key, name varchar(40)) partition by range (id);
    create table events_0 partition of events for values from (0) to (10);
    insert into events values (1, 'e1')";

/// A fleet of one, with a route whose purge shows that the leader has seen all earlier migrations.
struct Migrating {
    sidecar: Sidecar,
    world: World,
}

impl Migrating {
    fn start(feed: &str, routes: &str) -> Self {
        let world = World::new();
        world.pg.sql(SCHEMA);
        let routes = format!("{feed}{routes}{WITNESS}");
        world.setup(&routes);
        let sidecar = world.sidecar(&routes);
        sidecar.cache("witness:1", "0");
        Self { sidecar, world }
    }

    fn migrate(&self, sql: &str) {
        self.world.pg.sql(sql);
        let edition = self.world.pg.sql("select edition()::int + 1");
        self.world.pg.sql(&format!("create or replace function edition() returns text language sql stable as $$ select '{edition}' $$"));
        self.sidecar.cache("witness:1", &edition);
        self.sidecar.settle();
    }
}

#[test]
fn a_migration_that_can_change_no_value_purges_nothing_and_scans_nothing() {
    for feed in FEEDS {
        let this = Migrating::start(feed, &format!("{PRODUCTS}{EVENTS}"));
        let Migrating { sidecar, world } = &this;
        // A purge would put the rows' own values back.
        world.redis.call("MSET product:1 kept event:1 kept");
        let scans = sidecar.metric("filter_scans_total");
        for sql in [
            "alter table products add column note text, add column stock int not null default 0",
            "create index concurrently on products (name)",
            "alter table products add check (id > 0), alter name set not null, alter name set default 'x'; comment on table products is 'all'",
            "alter table products add column made timestamptz default clock_timestamp()",
            "alter table products rename note to remark; alter table products alter stock type bigint",
            "alter table products drop column remark; create table reviews (product bigint references products)",
            "vacuum full products",
            "alter table events alter name type varchar(80)",
            "create table events_1 partition of events for values from (10) to (20)",
        ] {
            this.migrate(sql);
            assert_eq!(sidecar.call("MGET product:1 event:1"), "[kept, kept]", "{feed}{sql}");
        }
        assert_eq!(sidecar.metric("filter_scans_total"), scans, "{feed}");
        world.pg.sql("insert into events values (11, 'e11')");
        sidecar.cache("event:11", "e11");
        world
            .pg
            .sql("update events set name = 'new'; update products set name = 'new' where id = 1");
        sidecar.soon("MGET product:1 event:1 event:11", "[new, new, new]");
    }
}

#[test]
fn a_migration_that_can_change_a_value_purges_only_its_routes() {
    for feed in FEEDS {
        let whole = "[[route]]\nkey = 'row:{id}'\ntable = 'products'\n";
        let this = Migrating::start(feed, &format!("{PRODUCTS}{EVENTS}{whole}"));
        let Migrating { sidecar, world } = &this;
        sidecar.cache("row:1", r#"{"id":1,"name":"p1"}"#);
        world.redis.call("MSET product:1 kept event:1 kept");
        this.migrate("alter table products add column stock int default 7");
        assert_eq!(
            sidecar.call("MGET product:1 row:1"),
            r#"[kept, {"id":1,"name":"p1","stock":7}]"#
        );
        this.migrate("alter table products alter name type text using upper(name)");
        assert_eq!(sidecar.call("MGET product:1 event:1 event:11"), "[P1, kept, (nil)]");
        this.migrate(
            "alter table products drop name; alter table products add name text default 'again'",
        );
        assert_eq!(sidecar.call("GET product:1"), "again");
        this.migrate(
            "create table events_1 (like events including all); insert into events_1 values (11, 'e11');
             alter table events attach partition events_1 for values from (10) to (20)",
        );
        sidecar.soon("GET event:11", "e11");
    }
}

#[test]
fn one_locked_table_delays_no_other() {
    let this = Migrating::start("", &format!("{PRODUCTS}{EVENTS}"));
    this.sidecar.cache("event:1", "e1");
    let _lock = this.world.pg.session("begin; alter table products add column note text");
    this.migrate("alter table events alter name type text using upper(name)");
    assert_eq!(this.sidecar.call("GET event:1"), "E1");
}

#[test]
fn the_dbas_one_script_covers_identities_rights_and_later_partitions() {
    let world = World::new();
    world.pg.sql(SCHEMA);
    world.pg.sql("create table loose (id int, name text); insert into loose values (1, 'a')");
    world.pg.sql("create schema sales; create table sales.orders as select 1 as id; alter table sales.orders add primary key (id)");
    world.pg.sql("create view shown as select * from products");
    world.pg.as_superuser("create role reader login");
    let hidden = "[[route]]\nkey = 'order:{id}'\ntable = 'sales.orders'\nvalue = 'id'\n[[route]]\nkey = 'shown:{id}'\nquery = 'select name from shown where id = $1'\n";
    let settings = Settings::new(&world.redis.url()).postgres(
        &world.pg.url().replace("app@", "reader@"),
        &format!("changes = 'logical'\n{EVENTS}{hidden}[[route]]\nkey = 'loose:{{id}}'\ntable = 'loose'\nvalue = 'name'"),
    );
    let printed = settings.succeed(&["setup", "--print"]);
    for statement in printed.lines().filter(|it| it.ends_with(';')) {
        world.pg.as_superuser(statement);
    }
    settings.succeed(&["setup"]);
    let sidecar = settings.start();
    sidecar.cache("loose:1", "a");
    world.pg.sql("create table events_1 partition of events for values from (10) to (20); insert into events values (11, 'e11')");
    sidecar.cache("event:11", "e11");
    world.pg.sql("update events set name = 'new'; update loose set name = 'b'");
    sidecar.soon("MGET event:11 loose:1", "[new, b]");
    assert_eq!(sidecar.call("MGET order:1 shown:1"), "[1, p1]");
    assert_eq!(sidecar.status("/feed/state"), "live");

    // Only their root is published, so Postgres sends nothing of these updates.
    for (name, before, after) in [
        (
            "detached",
            "events detach partition events_1",
            "events attach partition events_1 for values from (10) to (20)",
        ),
        ("unlogged", "events_1 set unlogged", "events_1 set logged"),
    ] {
        world.pg.sql(&format!(
            "alter table {before}; update events_1 set name = '{name}'; alter table {after}"
        ));
        sidecar.cache("event:11", name);
    }
}

#[test]
fn purge_empties_one_route_in_redis_and_in_every_sidecar() {
    let world = World::new();
    world.pg.sql(SCHEMA);
    let settings = world.settings(&format!("{PRODUCTS}local = true\n{EVENTS}"));
    let fleet = [settings.start(), settings.start()];
    world.redis.call("MSET product:1 old product:1:visits 5 event:1 kept");
    for sidecar in &fleet {
        eventually(
            || (sidecar.call("GET product:1"), sidecar.served("local") > 0),
            ("old".into(), true),
        );
    }
    assert_has(settings.fail(&["purge", "products"]), "choose from product:{id}, event:{id}");
    assert_has(settings.succeed(&["purge", "product:{id}"]), "Purged product:{id}");
    for sidecar in &fleet {
        assert_eq!(sidecar.call("MGET product:1 product:1:visits event:1"), "[p1, 5, kept]");
    }
}
