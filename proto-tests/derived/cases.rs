//! What a derived route deletes and what it keeps, and what the commands say of it.

use crate::rig::*;

const FORUM: &str = "
    create table authors (id int primary key, name text, karma int);
    create table posts (id int primary key, forum int, author int, title text, views int);
    create index on posts (author);
    alter table authors replica identity full; alter table posts replica identity full;
    insert into authors values (1, 'Ada', 0), (2, 'Bo', 0);
    insert into posts values (1, 7, 1, 'a', 0), (2, 8, 2, 'b', 0)";
const PAGE: &str = "select string_agg(title || ' by ' || name, ',') from posts p join authors a on a.id = author where forum = $1 and p.id > $2";

fn forum() -> World {
    let world = World::new();
    world.pg.sql(FORUM);
    world
}

fn pages(more: &str) -> String {
    format!("[[route]]\nkey = 'page:{{forum}}:{{after}}'\nquery = {PAGE:?}\n{more}\n{PRODUCTS}")
}

/// Returns once the feed has passed every earlier commit.
fn catch_up(world: &World, sidecar: &Sidecar) {
    sidecar.cache("product:1", &world.pg.sql("select name from products where id = 1"));
    sidecar.soon(
        "GET product:1",
        &world.pg.sql("update products set name = name || '+' where id = 1 returning name"),
    );
}

#[test]
fn a_list_loses_its_own_pages_and_only_for_columns_that_it_reads() {
    for changes in ["logical", "outbox"] {
        let (world, config) = (forum(), format!("changes = '{changes}'\n{SLOW}{}", pages("")));
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        sidecar.cache("page:8:0", "b by Bo");
        world.redis.call(
            &(1..=30_000).fold("MSET".to_owned(), |line, n| line + &format!(" page:7:-{n} old")),
        );
        world.pg.sql("update posts set views = 1; update authors set karma = 1");
        catch_up(&world, &sidecar);
        assert_eq!(world.redis.list("KEYS page:*").len(), 30_001, "{changes}");
        world.pg.sql("update authors set name = 'Al' where id = 1");
        eventually(|| world.redis.list("KEYS page:*"), ["page:8:0"]);
        sidecar.soon("GET page:7:0", "a by Al");
        assert_eq!(sidecar.later_purges(), 0.0);
    }
}

#[test]
fn a_page_that_was_absent_or_loading_is_not_kept_by_any_sidecar() {
    let (world, config) = (
        forum(),
        format!("{SLOW}{}", pages("").replace("string_agg(title", "string_agg(gated(title)")),
    );
    world.setup(&config);
    let fleet = [(); 2].map(|()| world.sidecar(&config));
    eventually(
        || (fleet[1].call("GET page:9:0"), fleet[1].served("negative") > 0),
        (NIL.to_owned(), true),
    );
    eventually(|| world.redis.call("KEYS *lease*"), "[]");
    world.pg.sql("insert into posts values (3, 9, 1, 'c', 0)");
    assert_eq!(fleet[1].call("GET page:9:0"), "c by Ada");

    let (gate, mut reader) = (world.pg.close_gate(), fleet[1].client());
    reader.send("GET page:7:0");
    world.pg.await_gated_loads(1);
    world.pg.sql("update posts set title = 'new' where id = 1");
    catch_up(&world, &fleet[0]);
    drop(gate);
    reader.read();
    assert_ne!(world.redis.call("GET page:7:0"), "a by Ada");
}

#[test]
fn a_new_leader_finds_the_pages_that_were_there_before_it() {
    let (world, config) = (forum(), pages(""));
    world.setup(&config);
    let mut first = world.sidecar(&config);
    first.cache("page:7:0", "a by Ada");
    first.cache("page:8:0", "b by Bo");
    first.process.stop("TERM");
    let second = world.sidecar(&config);
    world.pg.sql("update posts set title = 'new' where id = 1");
    second.soon("GET page:7:0", "new by Ada");
    assert_eq!(world.redis.call("GET page:8:0"), "b by Bo");
}

#[test]
fn a_build_from_before_a_change_to_its_list_does_not_stay() {
    let world = forum();
    let built = format!(
        "[[route]]\nkey = 'built:{{forum}}:{{locale}}'\nloader = 'client'\nconsistency = 'strict'\nreads = ['select title from posts where forum = $1']\n{PRODUCTS}"
    );
    let sidecar = world.sidecar(&built);
    let mut builders = [7, 8].map(|forum| sidecar.client().sent(&format!("GET built:{forum}:en")));
    builders.iter_mut().for_each(|it| assert_eq!(it.read(), NIL));
    world.redis.call("RPUSH built:7:queue job");
    world.pg.sql("update posts set title = 'new' where id = 1");
    catch_up(&world, &sidecar);
    builders
        .iter_mut()
        .zip([7, 8])
        .for_each(|(it, forum)| _ = it.call(&format!("SET built:{forum}:en old")));
    assert_eq!(world.redis.call("MGET built:7:en built:8:en"), "[(nil), old]");
    assert_eq!(world.redis.call("LLEN built:7:queue"), "1");
}

#[test]
fn reads_are_never_run() {
    let world = forum();
    let route = |reads: &str| {
        format!("[[route]]\nkey = 'k:{{a}}:{{b}}'\nloader = 'client'\nreads = [{reads:?}]")
    };
    world.settings(&route("select 1 / (id - id) from posts where forum = $2")).succeed(&["check"]);
    assert_has(
        world.settings(&route("select 1; delete from posts")).fail(&["check"]),
        "multiple commands",
    );
    assert_has(world.settings(&route("select nmae from posts")).fail(&["check"]), "nmae");
    assert_eq!(world.pg.sql("select count(*) from posts"), "2");
}

#[test]
fn a_table_with_only_a_primary_key_is_followed_and_keeps_its_filter() {
    let world = World::new();
    let sidecar =
        world.sidecar("[[route]]\nkey = 'named:{name}'\ntable = 'products'\nvalue = 'id'");
    sidecar.cache("named:p1", "1");
    let scans = sidecar.metric("filter_scans_total");
    world.pg.sql("update products set name = 'new' where id = 1");
    sidecar.soon("MGET named:p1 named:new", "[(nil), 1]");
    assert_eq!(
        (sidecar.call("GET named:none"), sidecar.status("/routes/0/filter")),
        (NIL.into(), "ready".into())
    );
    assert_eq!((sidecar.metric("filter_scans_total"), sidecar.metric("problems")), (scans, 0.0));
}

#[test]
fn keys_that_read_another_table_are_followed_and_a_querys_own_are_derived() {
    let world = forum();
    let sidecar = world.sidecar(
        "[[route]]\nkey = 'count:{id}'\nquery = 'select count(*) from posts where author = $1'\nkeys = 'select id from authors'
        [[route]]\nkey = 'by:{id}'\nquery = 'select name from posts p join authors a on a.id = author where p.id = $1'",
    );
    assert_eq!(
        (sidecar.call("MGET count:3 by:3"), sidecar.all_served("filter")),
        ("[(nil), (nil)]".into(), 2)
    );
    world.pg.sql("insert into authors values (3, 'Cy', 0)");
    assert_eq!(sidecar.call("GET count:3"), "0");
    world.pg.sql("insert into posts values (3, 7, 3, 'c', 0)");
    assert_eq!(sidecar.call("GET by:3"), "Cy");
}

#[test]
fn a_migration_changes_what_is_followed_and_purges_only_for_what_is_read() {
    let world = forum();
    world.pg.sql("create view shown as select id, title as text from posts");
    let witness = "[[route]]\nkey = 'whole:{id}'\ntable = 'posts'\n";
    let sidecar = world.sidecar(&format!(
        "[[route]]\nkey = 'shown:{{id}}'\ntable = 'shown'\nvalue = 'text'\n{witness}"
    ));
    sidecar.cache("shown:1", "a");
    world.pg.sql("alter table posts add note text, drop views");
    eventually(|| sidecar.later_purges(), 1.0);
    sidecar.settle();
    assert_eq!(world.redis.call("GET shown:1"), "a");
    world.pg.sql("create or replace view shown as select p.id, name as text from posts p join authors a on a.id = author");
    sidecar.cache("shown:1", "Ada");
    world.pg.sql("update authors set name = 'Al' where id = 1");
    sidecar.soon("GET shown:1", "Al");
}

#[test]
fn a_join_can_be_on_a_time_or_on_json() {
    let world = World::new();
    world.pg.sql(
        r#"create table slots (at timestamptz, tags jsonb, label text, primary key (at, tags));
        create table visits (id int primary key, at timestamptz, tags jsonb);
        insert into slots values ('2031-04-05 10:00:00.5+02', '{"a": 1}', 'x'), ('2031-04-06', '{}', 'y');
        insert into visits select row_number() over (order by at), at, tags from slots"#,
    );
    let sidecar = world.sidecar("[[route]]\nkey = 'visit:{id}'\nquery = 'select label from visits join slots using (at, tags) where id = $1'");
    sidecar.cache("visit:1", "x");
    sidecar.cache("visit:2", "y");
    world.pg.sql("update slots set label = 'new' where label = 'x'");
    sidecar.soon("GET visit:1", "new");
    assert_eq!(world.redis.call("GET visit:2"), "y");
}

#[test]
fn a_policy_is_followed_and_check_says_that_the_key_drops_the_tenant() {
    let world = forum();
    world.pg.sql(
        "create table members (forum int primary key); alter table posts enable row level security;
        create policy own on posts using (forum in (select forum from members))",
    );
    let route =
        |key: &str| format!("[[route]]\nkey = 'post:{key}'\nloader = 'client'\ntable = 'posts'\n");
    let warns = |key| {
        world.settings(&route(key)).succeed(&["check"]).contains("placeholder for the tenant")
    };
    assert_eq!(["{id}", "{forum}:{id}"].map(warns), [true, false]);
    let _sidecar = world.sidecar(&route("{id}"));
    for change in ["insert into members values (7)", "alter policy own on posts using (forum > 0)"]
    {
        world.redis.call("SET post:1 built");
        world.pg.sql(change);
        eventually(|| world.redis.call("EXISTS post:1"), "0");
    }
}

#[test]
fn what_cannot_be_parsed_or_looked_up_deletes_every_key_and_check_says_why() {
    let world = forum();
    world.pg.as_superuser(
        "create table hidden (id int primary key, author int); insert into hidden values (1, 1);
        create view signed as select h.id, name from hidden h join authors a on a.id = author; grant select on signed to public",
    );
    let long = format!("select title from posts where id = $1 {}", "and true ".repeat(3000));
    for (query, why) in [
        ("select xmlelement(name b, title)::text from posts where id = $1", "cannot parse"),
        (&long, "too large"),
        ("select name from signed where id = $1", "grant the role SELECT on public.hidden"),
    ] {
        let settings = world.settings(&format!(
            "[[route]]\nkey = 'k:{{id}}'\nquery = '{query}'\nignore_tables = ['hidden']"
        ));
        let said = settings.succeed(&["check"]);
        assert_has(said.lines().find(|it| it.contains("deletes every key")).unwrap_or(&said), why);
    }
    let own_row =
        "[[route]]\nkey = 'k:{id}'\ntable = 'posts'\nvalue = 'xmlelement(name b, title)::text'";
    assert!(!world.settings(own_row).succeed(&["check"]).contains("every key"));
}

#[test]
fn check_as_json_and_explain_say_what_deletes_a_key() {
    let world = forum();
    world.pg.sql("alter table posts replica identity default; drop index posts_author_idx");
    let settings = world.settings(&pages(""));
    let report: serde_json::Value =
        serde_json::from_str(&settings.succeed(&["check", "--format", "json"])).unwrap();
    let listed = report["routes"][0]["dependencies"].as_array().unwrap();
    let listed: Vec<_> = listed
        .iter()
        .map(|it| format!("{} {} {}", it["table"], it["deletes"], it["columns"]))
        .collect();
    assert_eq!(
        listed,
        [
            r#""public.posts" "keys_with_its_parts" ["forum"]"#,
            r#""public.authors" "keys_with_its_parts" ["id"]"#
        ]
    );
    assert_eq!(report["faults"], 0);
    for remedy in ["ALTER TABLE public.posts REPLICA IDENTITY FULL", "CREATE INDEX ON public.posts"]
    {
        assert_has(report["findings"].to_string(), remedy);
    }
    let told = settings.succeed(&["explain", "page:7:0"]);
    assert_has(
        &told,
        "public.posts: a row with forum = 7; an update of author, forum, id, title counts",
    );
    assert_has(&told, "public.authors: a row whose id leads to 7");
}

#[test]
fn purges_for_rows_do_not_make_the_feed_stale_even_with_no_index() {
    let (world, config) = (forum(), pages(""));
    let sidecar = world.sidecar(&config);
    world.redis.call("ACL SETUSER default -client|tracking");
    world.redis.call("CLIENT KILL TYPE normal");
    sidecar.soon("GET page:7:0", "a by Ada");
    catch_up(&world, &sidecar);
    // A broken connection can cause a purge of another kind, which a whole checkpoint announces.
    for _ in 0..4 {
        let mark = || world.redis.call("GET snowshed:1:mark:{3560}");
        let last = mark();
        eventually(|| mark() != last, true);
    }
    sidecar.settle();
    let mut uncovered = 0;
    eventually(
        || {
            world.pg.sql("update posts set title = title || '+' where id = 1");
            let status = sidecar.status("");
            assert_eq!(status["feed"]["state"], "live");
            uncovered += u32::from(status["routes"][0]["coverage"] == "uncovered");
            uncovered
        },
        10,
    );
}

#[test]
fn a_column_that_changes_under_another_name_is_not_passed_over_by_the_outbox() {
    let (world, config) = (World::new(), format!("changes = 'outbox'\n{PRODUCTS}"));
    world.setup(&config);
    let sidecar = world.sidecar(&config);
    sidecar.cache("product:1", "p1");
    world.pg.sql("alter table products rename name to z; update products set z = 'new' where id = 1; alter table products rename z to name");
    sidecar.soon("GET product:1", "new");
}

#[test]
fn a_cursor_with_a_separator_is_named_by_check_and_never_stale_on_a_strict_route() {
    let world = forum();
    let route = "[[route]]\nkey = 'k:{forum}:{cursor}'\nconsistency = 'strict'\nquery = 'select title || $2::text from posts where forum = $1'\n";
    assert_has(world.settings(route).succeed(&["check"]), "`pattern` in params.cursor");
    assert_eq!(
        (world.sidecar(route).call("GET k:7:10:30"), world.redis.life("k:7:10:30")),
        ("a10:30".into(), -2)
    );
    let sidecar = world.sidecar(&format!("{route}params.cursor = {{ pattern = '[0-9:]+' }}"));
    sidecar.cache("k:7:10:30", "a10:30");
    world.pg.sql("update posts set title = 'new'");
    assert_eq!(sidecar.call("GET k:7:10:30"), "new10:30");
}

#[test]
fn a_strict_list_stays_right_while_a_clusters_slots_move() {
    let (cluster, pg) = (Cluster::new(), Postgres::start(&[]));
    pg.sql(FORUM);
    let sidecar = cluster
        .settings()
        .postgres(&pg.url(), &format!("{SLOW}{}", pages("consistency = 'strict'")))
        .start();
    let (mut client, mut version) = (sidecar.client(), 0);
    let mut change_and_read = || {
        version += 1;
        pg.sql(&format!("update authors set name = 'v{version}' where id = 1"));
        assert_eq!(
            client.call("MGET page:7:0 page:7:-1 page:8:0"),
            format!("[a by v{version}, a by v{version}, b by Bo]")
        );
    };
    (0..3).for_each(|_| change_and_read());
    assert!(sidecar.served("redis") > 0 && sidecar.later_purges() == 0.0);
    let mut stages = 0..3;
    cluster.migrate("page:7:0", || stages.next().into_iter().for_each(|_| change_and_read()));
    (0..3).for_each(|_| change_and_read());
}

#[test]
fn a_join_is_derived_and_looked_up_behind_a_pooler() {
    let world = forum();
    let pooler = Pooler::start(&world.pg, "pool_mode = transaction");
    let rest = format!("direct_url = '{}'\n{}", world.pg.url(), pages(""));
    let sidecar = Settings::new(&world.redis.url()).postgres(&pooler.url(), &rest).start();
    sidecar.cache("page:7:0", "a by Ada");
    sidecar.cache("page:8:0", "b by Bo");
    world.pg.sql("update authors set name = 'Al' where id = 1");
    sidecar.soon("GET page:7:0", "a by Al");
    assert_eq!(world.redis.call("GET page:8:0"), "b by Bo");
}
