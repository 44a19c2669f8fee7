//! Keys of each type have one stored spelling, and no other outlives a change.

use crate::rig::*;

/// A column's type, its value in SQL, the stored spelling, another, and a key with no row.
const TYPES: [[&str; 5]; 7] = [
    ["size", "small", "small", "small", "huge"],
    ["date", "2031-04-05", "2031-04-05", "2031-04-05", "2031-02-30"],
    ["numeric(12)", "47", "47", "047", "47.5"],
    ["numeric(6, 3)", "1.5", "1.5", "1.50", "1.5001"],
    ["char(3)", "EU", "EU", "EU", "EURO"],
    ["citext", "Kim", "kim", "KIM", "bo"],
    ["day", "0099-01-02", "0099-01-02", "0099-01-02", "0000-01-02"],
];
const USERS: &str = "create table users (email text primary key, plan text);
    create index on users (lower(email)); insert into users values ('Kim@x.test', 'free')";
const IGNORES_CASE: &str = "params.email = { case = 'insensitive' }\n";

#[test]
fn each_type_is_followed_on_both_feeds_whatever_the_date_style() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.as_superuser("create extension citext");
        world.pg.sql("create type size as enum ('small'); create domain day as date");
        world.pg.sql("alter database shop set datestyle = 'German'");
        let mut config = format!("changes = '{changes}'\n");
        for (n, [column, value, ..]) in TYPES.iter().enumerate() {
            world.pg.sql(&format!(
                "create table t{n} (k {column} primary key, v text); insert into t{n} values ('{value}', 'old')"
            ));
            config += &format!("[[route]]\nkey = 't{n}:{{k}}'\ntable = 't{n}'\nvalue = 'v'\n");
        }
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        let purges = sidecar.metric("purges_total");
        for (n, [_, _, stored, other, absent]) in TYPES.iter().enumerate() {
            sidecar.cache(&format!("t{n}:{stored}"), "old");
            assert_eq!(sidecar.call(&format!("MGET t{n}:{other} t{n}:{absent}")), "[old, (nil)]");
            assert_eq!(world.redis.list(&format!("KEYS t{n}:*")), [format!("t{n}:{stored}")]);
            world.pg.sql(&format!("update t{n} set v = 'new'"));
            sidecar.soon(&format!("GET t{n}:{other}"), "new");
        }
        assert_eq!(sidecar.metric("purges_total"), purges);
    }
}

#[test]
fn no_spelling_that_a_client_stored_outlives_a_change() {
    let world = World::new();
    world.pg.sql(USERS);
    let route = |key: &str, source: &str| {
        format!("[[route]]\nkey = '{key}:{{email}}'\ntable = 'users'\n{source}\n{IGNORES_CASE}")
    };
    let sidecar =
        world.sidecar(&(route("loaded", "value = 'plan'") + &route("built", "loader = 'client'")));
    assert_eq!(sidecar.call("GET built:KIM@x.test"), NIL);
    for prefix in ["built", "loaded"] {
        let calls = format!("SET {prefix}:KIM@x.test mine; GET {prefix}:kim@X.test");
        assert_eq!(sidecar.client().call(&calls), "OK; mine");
        assert_eq!(world.redis.list(&format!("KEYS {prefix}:*")), [format!("{prefix}:kim@x.test")]);
    }
    world.pg.sql("update users set plan = 'paid'; insert into users values ('Bo@X.test', 'new')");
    sidecar.soon("MGET loaded:KIM@x.test loaded:bO@x.test", "[paid, new]");
    assert_eq!(world.redis.call("KEYS built:*"), "[]");
}

#[test]
fn check_names_the_setting_for_a_query_that_ignores_case() {
    let world = World::new();
    world.pg.sql(USERS);
    let route = |condition: &str| {
        format!(
            "[[route]]\nkey = 'user:{{email}}'\nquery = 'select plan from users where {condition}'\n\
             keys = 'select email from users'\ndepends_on = [{{ table = 'users', columns = ['email'] }}]\n"
        )
    };
    for loose in ["lower(email) = lower($1)", "upper(email) = upper($1)", "email ilike $1"] {
        assert_has(world.settings(&route(loose)).fail(&["check"]), "case = \"insensitive\"");
    }
    world.settings(&(route("lower(email) = lower($1)") + IGNORES_CASE)).succeed(&["check"]);
    let exact = world.settings(&(route("email = $1") + IGNORES_CASE));
    assert_has(exact.succeed(&["check"]), "finds no row with a capital");
    assert_has(world.settings(&route("email = trim($1)")).succeed(&["check"]), "`pattern`");
}

#[test]
fn a_filter_needs_every_comparison_to_be_exact() {
    let world = World::new();
    world.pg.sql(
        "create collation blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
        create table t (id int primary key, price numeric(8, 2), email text, code varchar(9), name text collate blind);
        create function same(a text) returns int language plpgsql as 'begin return 1; end'",
    );
    for (query, rules, is_exact) in [
        ("select 1 from t where email = $1", "", true),
        ("select 1 from t where code = $1", "", true),
        ("select 1 from t where price = $1", "", true),
        ("select 1 from t where lower(email) = lower($1)", IGNORES_CASE, true),
        ("select 1 from t where lower(code) = $1", IGNORES_CASE, true),
        ("select 1 from t where id = $1::text::int", "params.email.pattern = '[1-9][0-9]*'", true),
        ("select 1 from t where price = $1::numeric(8, 2)", "", false),
        ("select 1 from t where email = $1::varchar(3)", "", false),
        ("select 1 from t where id = $1::numeric::int", "", false),
        ("select 1 from t where email = $1 collate blind", "", false),
        ("select 1 from t where name = $1", "", false),
        ("select same($1)", "", false),
        ("select 1 from t where lower(email) = lower(trim($1))", IGNORES_CASE, false),
        ("select 1 from t where email ilike $1", IGNORES_CASE, false),
        ("select 1 from t where upper(email) = upper($1)", IGNORES_CASE, false),
    ] {
        let route = format!(
            "[[route]]\nkey = 'k:{{email}}'\nquery = '{query}'\nkeys = 'select email from t'\nfilter = true\n{rules}"
        );
        let report = world.settings(&route).command(&["check"]).1;
        assert_eq!(report.contains("it has no filter"), !is_exact, "{query}: {report}");
    }
}

const CARDS: &str = "[[route]]\nkey = 'card:{id}:{locale}:{page}'
    query = 'select concat(name, $2::text, $3::int) from products where id = $1'
    keys = 'select id from products'
    depends_on = [{ table = 'products', columns = { id = 'id' } }]
    params.locale = { values = ['en', 'de'] }\n";

#[test]
fn a_row_takes_every_value_of_the_placeholders_that_it_does_not_hold() {
    let world = World::new();
    let sidecar = world.sidecar(&format!("{CARDS}params.page = {{ min = 1, max = 3 }}"));
    for (key, value) in [("1:en:1", "p1en1"), ("1:de:3", "p1de3"), ("2:de:2", "p2de2")] {
        sidecar.cache(&format!("card:{key}"), value);
    }
    assert_eq!(sidecar.call("MGET card:1:fr:1 card:1:en:4 card:0:en:1"), "[(nil), (nil), (nil)]");
    assert_eq!((sidecar.served("invalid"), sidecar.served("filter")), (2, 1));
    world.pg.sql("update products set name = 'new' where id = 1");
    eventually(|| world.redis.list("KEYS card:*"), ["card:2:de:2"]);
    world.pg.sql("insert into products values (0, 'p0')");
    sidecar.soon("GET card:0:de:2", "p0de2");
}

#[test]
fn an_empty_list_of_values_is_refused() {
    let refusal = |page: &str| {
        let settings = Settings::new("redis://127.0.0.1:1");
        settings.postgres("postgres://app@127.0.0.1:1/shop", &format!("{CARDS}{page}")).refusal()
    };

    assert_has(refusal("params.page = { values = [] }"), "expected a list");
}

#[test]
fn a_padded_column_names_the_key_that_its_partner_spells() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.sql(
            "create table stock (id char(8) primary key, name char(8), n int); insert into stock values ('1', 'p1', 1);
            alter table stock replica identity full; alter table products replica identity full",
        );
        let route = |column: &str| {
            format!(
                "[[route]]\nkey = '{column}:{{k}}'
                query = 'select n from products p join stock s on s.name = p.name where p.{column} = $1'
                depends_on = [{{ table = 'products', columns = ['{column}'] }}, {{ table = 'stock', columns = ['{column}'] }}]\n"
            )
        };
        let config = format!("changes = '{changes}'\n{}{}", route("id"), route("name"));
        let config = config
            + "[[route]]\nkey = 'built:{k}'\nloader = 'client'\nbuild_timeout = '1ms'
            depends_on = [{ table = 'products', columns = ['name'] }, { table = 'stock', columns = ['name'] }]";
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        ["id:1", "name:p1"].iter().for_each(|key| sidecar.cache(key, "1"));
        // As a driver gives the column.
        let padded = b"*3\r\n$3\r\nSET\r\n$14\r\nbuilt:p1      \r\n$1\r\n1\r\n";
        eventually(
            || sidecar.client().write(padded).read() == "OK" && world.redis.life("built:p1") == -1,
            true,
        );
        world.pg.sql("update stock set n = 2");
        eventually(|| world.redis.call("KEYS built:*"), "[]");
        sidecar.soon("MGET id:1 name:p1", "[2, 2]");
    }
}

#[test]
fn columns_that_would_spell_one_key_in_two_ways_are_refused() {
    let world = World::new();
    world.pg.as_superuser("create extension citext");
    world.pg.sql(
        "create table t (a text, b citext, c numeric(8, 2), d date, e int, f char(9));
        alter table t replica identity full",
    );
    for (one, other, rules, is_followed) in [
        ("a", "b", "", false),
        ("a", "c", "", false),
        ("a", "d", "", false),
        ("a", "b", IGNORES_CASE, true),
        ("c", "e", "", true),
        ("a", "e", "", true),
        ("a", "f", "", true),
    ] {
        let route = format!(
            "[[route]]\nkey = 'k:{{email}}'\nloader = 'client'\nconsistency = 'strict'\n{rules}
            depends_on = [{{ table = 't', columns = ['{one}'] }}, {{ table = 't', columns = ['{other}'] }}]"
        );
        let (status, report) = world.settings(&route).command(&["check"]);
        let is_refused = report.contains("do not spell {email} alike");
        assert_eq!((status == 0, is_refused), (is_followed, !is_followed), "{other}: {report}");
    }
}

#[test]
fn a_query_that_compares_a_key_as_text_gets_it_as_it_was_spelt() {
    for changes in ["logical", "outbox"] {
        let world = World::new();
        world.pg.as_superuser("create extension citext");
        world.pg.sql(
            "create table t (name citext, price numeric(8, 2), v text, primary key (name, price));
            insert into t values ('Ab', 5, 'old');
            create function same(a text, b text) returns bool language plpgsql
                as 'begin return a = b; end'",
        );
        let routes = [
            ("name", "name = $1::text and $1 <> $$$$", "Ab"),
            ("name", "name::text = trim($1)", "Ab"),
            ("name", "same(name, $1)", "Ab"),
            ("name", "name = $1::text::citext and $1 <> $$$$", "aB"),
            ("name", "lower(name) = $1", "ab"),
            ("price", "price::varchar = $1", "5.00"),
            ("price", "price::text = $1 or $1 = $$any$$", "5.00"),
            ("price", "price = $1::text::numeric(8, 2)", "5"),
            ("price", "price = $1::text::int", "5"),
            ("name", "name = $1::text", "Ab"),
            ("name", "name = $1::varchar", "Ab"),
            ("name", "name = $1::text::citext", "aB"),
            ("price", "price::text = $1", "5.00"),
            ("price", "price = $1::text::numeric", "05.0"),
            ("price", "price = cast($1::text as numeric)", "5"),
            ("name", "name = ($1::text)::citext", "ab"),
            ("name", "lower(name) = lower($1)", "ab"),
        ];
        let (mut config, mut read) = (format!("changes = '{changes}'\n"), "MGET".to_owned());
        for (n, (column, condition, key)) in routes.iter().enumerate() {
            config += &format!(
                "[[route]]\nkey = 't{n}:{{k}}'\nquery = 'select v from t where {condition}'
                keys = 'select {column} from t'\ndepends_on = [{{ table = 't', columns = ['{column}'] }}]\n"
            );
            read += &format!(" t{n}:{key}");
        }
        world.setup(&config);
        let sidecar = world.sidecar(&config);
        assert_eq!(sidecar.call(&read), format!("[{}]", routes.map(|_| "old").join(", ")));
        world.pg.sql("update t set v = 'new'");
        sidecar.soon(&read, &format!("[{}]", routes.map(|_| "new").join(", ")));
    }
}

#[test]
fn a_query_that_the_role_may_not_run_spoils_no_other_route() {
    let world = World::new();
    let mut config = String::new();
    for table in ["denied", "allowed"] {
        world.pg.sql(&format!("create table {table} (price numeric(8, 2) primary key)"));
        config += &format!(
            "[[route]]\nkey = '{table}:{{k}}'\nquery = 'select 1 from {table} where price::text = $1'
            depends_on = [{{ table = '{table}', columns = ['price'] }}]\n"
        );
    }
    world.setup(&config);
    world.pg.sql("insert into allowed values (5); revoke select on denied from current_user");
    let explain = |key| world.settings(&config).command(&["explain", key]).1;
    assert_has(explain("allowed:5.00"), "k = 5.00");
    let denied = explain("denied:5.00");
    assert_has(&denied, "permission denied for table denied");
    assert_has(&denied, "k = 5.00");
}

#[test]
fn check_warns_of_a_number_or_date_that_no_column_must_equal() {
    let world = World::new();
    world.pg.sql("create table t (id int, day date, primary key (id, day))");
    for (column, condition, is_equal) in [
        ("id", "id = $1", true),
        ("id", "id = $1::bigint and id < $1 + 9", true),
        ("day", "day = $1", true),
        ("day", "day = $1::text::date", true),
        ("id", "id >= $1", false),
        ("id", "id + 1 = $1", false),
        ("day", "to_char(day, 'YYYYMMDD')::int = $1", false),
        ("day", "to_char(day, 'YYYYMMDD') = $1", false),
    ] {
        let route = format!(
            "[[route]]\nkey = 'k:{{k}}'\nquery = \"select count(*) from t where {condition}\"
            depends_on = [{{ table = 't', columns = ['{column}'] }}]"
        );
        let report = world.settings(&route).command(&["check"]).1;
        assert_eq!(report.contains("deletes every key"), !is_equal, "{condition}: {report}");
    }
}

#[test]
fn a_sidecar_that_cannot_yet_lower_a_key_keeps_no_capitals() {
    let redis = Redis::start(&[]);
    let route = format!(
        "[[route]]\nkey = 'U:{{email}}'\nloader = 'client'\ntable = 'users'\n{IGNORES_CASE}"
    );
    let closed = format!("postgres://app@127.0.0.1:{}/shop", free_port());
    let sidecar = Settings::new(&redis.url()).postgres(&closed, &route).serve();
    assert_eq!(sidecar.client().call("SET U:Kim@x old; SET U:bo@x old"), "OK; OK");
    let [capital, lower] = ["U:Kim@x", "U:bo@x"].map(|key| redis.life(key));
    assert!(capital != -1 && capital <= 1000 && lower == -1, "{capital} {lower}");
}
