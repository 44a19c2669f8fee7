//! A route is judged by what its SQL does, and not by the words that happen to be in it.

use crate::rig::*;

const SCHEMA: &str = "
    alter table products add price int, add total int, add region text, add at timestamptz, add updated_at date;
    create table tax (id int, rate int);
    create table users (id int primary key, name text, password_hash text);
    create table api_tokens (id int primary key, token text);
    create table logins (id int primary key, pwd text, reset_token_hash text, access_key text, recovery_codes text[]);
    create table usage (id int primary key, is_secret bool, max_tokens int, image_digest text);
    create sequence tickets;
    create view region as select now();
    create function updated_at() returns trigger language plpgsql as 'begin new.updated_at = now(); return new; end';
    create function total(int) returns int stable return (select rate from tax);
    create function gross(price int) returns int language plpgsql as 'declare tax int := 2; begin return price * tax; end';
    create function taxed(products) returns int language sql as 'select total($1.price)';
    create operator ## (rightarg = int, function = total);
    create function run(t text) returns int language plpgsql as $$declare n int; begin execute 'select 1 from ' || t into n; return n; end$$;
    create function run_and_read(t text) returns int language plpgsql as $$declare n int; begin execute 'select 1 from ' || t into n; return n + (select 1 from usage); end$$;
    create function user_json(bigint) returns json language sql as 'select to_json(u) from users u where id = $1';
    create function user_rows(bigint) returns setof users language plpgsql as 'begin return query select * from users where id = $1; end';
    create function user_names(bigint) returns json language sql as 'select json_agg(u) from (select name from users where id = $1) u'";

/// Each route has the fault that is beside it, or with an empty one has none.
fn assert_judged(routes: &[(String, &str)]) {
    let world = World::new();
    world.pg.sql(SCHEMA);
    let route = |(n, (route, _)): (usize, &(String, &str))| {
        format!("[[route]]\nkey = 'r{n}:{{id}}'\n{route}\n")
    };
    let said =
        world.settings(&routes.iter().enumerate().map(route).collect::<String>()).fail(&["check"]);
    for (n, (route, fault)) in routes.iter().enumerate() {
        let found =
            said.lines().find(|it| it.starts_with("FAULT") && it.contains(&format!("\"r{n}:")));
        assert!(
            found.map_or(fault.is_empty(), |it| !fault.is_empty() && it.contains(fault)),
            "{route}: {found:?}"
        );
    }
}

fn query(sql: &str, table: &str) -> String {
    format!("query = '{sql}'\ndepends_on = [{{ table = '{table}', columns = ['id'] }}]")
}

#[test]
fn what_a_value_reads() {
    let values = [
        ("total || region || updated_at || gross(price)", ""),
        ("'Buy now (cheap): ' || name /* not now() */", ""),
        ("name = 'today'", ""),
        ("total(price)", "tax has no replica identity"),
        ("products.taxed", "tax has no replica identity"),
        ("## price", "tax has no replica identity"),
        ("query_to_xml('select rate from tax', true, true, '')", "tax has no replica identity"),
        ("(select last_value from tickets)", "it reads tickets"),
        ("run(name)", "it uses dynamic SQL"),
        ("run_and_read(name)", "it uses dynamic SQL"),
        ("(table region)", "it uses now"),
        ("at::date = 'today'", "it uses 'today'"),
        ("at < cast('now' as timestamptz)", "it uses 'now'"),
        ("age(date_trunc('day', coalesce(at, at)))", "it uses age"),
    ];
    assert_judged(
        &values.map(|(value, fault)| (format!("table = 'products'\nvalue = \"{value}\""), fault)),
    );
}

#[test]
fn which_secrets_it_gives() {
    assert_judged(&[
        ("table = 'usage'".into(), ""),
        ("table = 'logins'".into(), "holds pwd, reset_token_hash, access_key, recovery_codes,"),
        (query("select to_json(t) from api_tokens t where id = $1", "api_tokens"), "with token"),
        (
            query(
                "select to_json(u) from users u where id = $1 and password_hash is not null",
                "users",
            ),
            "with password_hash",
        ),
        (query("select user_json($1)", "users"), "with password_hash"),
        (query("select to_json(u) from user_rows($1) u", "users"), "with password_hash"),
        (query("select name from user_rows($1)", "users"), ""),
        (query("select user_names($1)", "users"), ""),
        (query("select password_hash from users where id = $1", "users"), ""),
    ]);
}
