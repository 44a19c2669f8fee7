//! What the analysis makes of each shape of SQL. `proto-tests/derived/` compares it with Postgres.

use std::sync::Arc;

use super::*;
use crate::key::Kind;

/// A column is an integer unless it says otherwise, and those before `|` are the primary key.
const TABLES: [(&str, &str); 7] = [
    ("orders", "id | customer tenant note:text"),
    ("items", "order product | count"),
    ("products", "id | name:text price tenant"),
    ("customers", "id | email:text referrer"),
    ("names", "product lang:text | name:text"),
    ("comments", "id | object:text at:timestamptz price:numeric"),
    ("tax", "id | rate at:timestamptz"),
];

fn catalog() -> Catalog {
    let names = |list: &[&str]| Arc::new(list.iter().map(|it| it.to_string()).collect());
    let mut catalog = Catalog {
        aggregates: names(&["count", "sum", "max", "json_agg"]),
        set_returning: names(&["unnest"]),
        ..Catalog::default()
    };
    for (name, columns) in TABLES {
        let in_key = columns.split(' ').take_while(|it| *it != "|").count();
        let columns = columns.split(' ').filter(|it| *it != "|").enumerate().map(|(at, column)| {
            let (name, compared_as) = match column.split_once(':') {
                None => (column, Type::Key(Kind::Int4)),
                Some((name, "timestamptz")) => (name, Type::Other("timestamptz".into())),
                Some((name, other)) => (name, model::term::type_named(other)),
            };
            Column {
                name: name.replace("order", "order_id"),
                compared_as: Some(compared_as),
                is_never_null: at < in_key,
                is_in_identity: at < in_key,
                is_readable: true,
                is_indexed: at == 0,
                is_indexed_in_lower_case: false,
            }
        });
        let columns: Vec<_> = columns.collect();
        let primary_key: Vec<_> = columns[..in_key].iter().map(|it| it.name.clone()).collect();
        let table =
            Table { name: name.into(), columns, unique: vec![primary_key.clone()], primary_key };
        catalog.relations.insert(format!("\"{name}\""), Some(Relation::Table(table)));
    }
    let view = View {
        definition: "SELECT o.id, o.note, (c.email)::text AS email FROM (orders o LEFT JOIN customers c ON ((c.id = o.customer)));".into(),
        columns: ["id", "note", "mail"].map(String::from).into(),
    };
    catalog.relations.insert("\"cards\"".into(), Some(Relation::View(view)));
    catalog
}

/// One for each letter: `i` for an integer, `t` for text and `c` for text in any case.
fn parameters(kinds: &str) -> Vec<Parameter> {
    let parameter = |letter| Parameter {
        name: "p".into(),
        compared_as: Type::Key(if letter == 'i' { Kind::Int4 } else { Kind::Text }),
        ignores_case: letter == 'c',
    };
    kinds.chars().map(parameter).collect()
}

fn analysed(kinds: &str, sql: &str) -> Analysed {
    analyse(sql, &parameters(kinds), &catalog()).expect(sql)
}

/// `table.column=1` holds the first placeholder, `a>b>c` is a lookup, and `table*` reaches every key.
fn reach(kinds: &str, sql: &str) -> String {
    let describe = |it: &Dependency| match &it.reach {
        Reach::EveryKey(_) => format!("{}*", it.table),
        Reach::Placeholders(held) => {
            let held = it.columns.iter().zip(held).map(|(name, at)| format!(".{name}={}", at + 1));
            it.table.clone() + &held.collect::<String>()
        }
        Reach::Lookup { sql, .. } => {
            let tables = sql.split(" from ").nth(1).unwrap().split(" where ").next().unwrap();
            let tables = tables.split(", ").map(|it| format!(">{}", it.split(' ').next().unwrap()));
            it.table.clone() + &tables.collect::<String>()
        }
    };
    let mut all: Vec<_> = analysed(kinds, sql).dependencies.iter().map(describe).collect();
    all.sort();
    all.join(" ")
}

/// Each line has the kinds of the parameters, the SQL and its `reach`.
const CASES: &str = "
i | select name from items join products on id = product where order_id = $1 | items.order_id=1 products>items
i | select 1 from orders o, items i, products p where o.customer = $1 and i.order_id = o.id and p.id = i.product | items>orders orders.customer=1 products>items>orders
i | select r.email from customers c join customers r on r.id = c.referrer where c.id = $1 | customers.id=1 customers>customers
i | select 1 from orders o left join items i on i.order_id = o.id left join products p on p.id = i.product where o.id = $1 | items.order_id=1 orders.id=1 products>items
i | select 1 from products p left join items i on i.product = p.id and i.order_id = $1 | items.order_id=1 products*
i | select 1 from items i right join products p on i.product = p.id where i.order_id = $1 | items.order_id=1 products>items
i | select 1 from orders full join products using (id) where id = $1 | orders.id=1 products.id=1
i | select 1 from orders natural join products where id = $1 | orders.id=1 products.id=1
i | select (select sum(count) from items where order_id = o.id) from orders o where id = $1 | items.order_id=1 orders.id=1
i | select n from (select order_id, count(*) n from items group by 1) t where order_id = $1 | items.order_id=1
i | select n from (select order_id, count(*) n from items group by rollup (order_id)) t where order_id = $1 | items*
i | select count(*), (select max(rate) from tax where id = 1) from items where order_id = $1 | items.order_id=1 tax*
i | select name from products, (select count(*) from items where order_id = $1) t | items.order_id=1 products*
i | select name from products p where exists (select from items where product = p.id and order_id = $1) | items.order_id=1 products>items
i | select name from products p where not exists (select from items where product = p.id and order_id = $1) | items.order_id=1 products*
i | select name from products where id in (select product from items where order_id = $1) | items.order_id=1 products>items
i | select name from products where id = $1 and id not in (select product from items) | items.product=1 products.id=1
i | select name from products where id = $1 and id not in (select customer from orders) | orders* products.id=1
i | select name from products where id = (select product from items where order_id = $1 limit 1) | items.order_id=1 products>items
i | with t as (select * from items) select 1 from t a join t b using (product) where a.order_id = $1 | items.order_id=1 items>items
i | with orders as (select id from products) select 1 from orders where id = $1 | products.id=1
i | with given as (select $1::int as id) select name from products join given using (id) | products.id=1
i | with recursive t as (select id from customers where id = $1 union select c.id from customers c join t on referrer = t.id) select count(*) from t | customers*
i | select 1 from orders o, lateral (select * from items where order_id = o.id limit 3) i join products p on p.id = i.product where o.id = $1 | items.order_id=1 orders.id=1 products>items
i | select 1 from (select id from orders union all select product from items) t where id = $1 | items.product=1 orders.id=1
i | select name from products where id in (select id from orders where customer = $1 union select product from items where order_id = $1) | items.order_id=1 orders.customer=1 products>items products>orders
i | select id from orders where id = $1 except select id from products | orders.id=1 products*
i | select 1 from customers where id = $1 or referrer = $1 | customers.id=1 customers.referrer=1
i | select 1 from customers where $1 in (id, referrer) | customers.id=1 customers.referrer=1
i | select 1 from customers where id = $1 or referrer is null | customers*
i | select 1 from customers where not (id = $1) | customers*
i | select 1 from customers where id = $1 and email is distinct from 'a' or referrer > 0 | customers*
i | select mail from cards where id = $1 | customers>orders orders.id=1
i | select 1 from (select id from orders order by id limit 5) t where id = $1 | orders*
i | select r from (select id, rank() over (order by price) r from products) t where id = $1 | products*
i | select r from (select tenant, rank() over w r from products window w as (partition by tenant)) t where tenant = $1 | products.tenant=1
i | select 1 from (select distinct on (tenant) * from products) t where id = $1 | products*
i | select 1 from (select distinct on (tenant) * from products) t where tenant = $1 | products.tenant=1
ii | select name from products where tenant = $1 and id > $2 order by id limit 9 | products.tenant=1
ii | select 1 from orders o join customers c on c.id = customer where tenant = $1 limit 9 offset $2 | customers>orders orders.tenant=1
ii | select 1 from items where (order_id, product) = ($2, $1) | items.product=1.order_id=2
ti | select 1 from items join names using (product) where lang = $1 and order_id = $2 | items>names names.lang=1
ti | select 1 from orders o join names n on product = customer where lang = $1 and id = $2 | names>orders orders.id=2
i | select 1 from products p join comments on object = p.id::text where p.id = $1 | comments>products products.id=1
i | select 1 from comments c join tax using (at) where c.id = $1 | comments.id=1 tax>comments
i | select 1 from comments where price::int = $1 | comments*
i | select 1 from comments where price = $1::bigint | comments.price=1
t | select 1 from orders where id = $1::int | orders*
t | select 1 from orders where id::text = $1 | orders.id=1
t | select 1 from orders where note = $1::varchar(2) | orders*
t | select 1 from orders where note = $1 collate x | orders*
t | select 1 from customers where lower(email) = lower($1) | customers*
t | select 1 from (select lower(email) e from customers) t where e = $1 | customers*
c | select 1 from customers where lower(email) = lower($1) | customers.email=1
i | select name from products where id = any (array(select product from items where order_id = $1)) | items.order_id=1 products>items
i | select name from (values ($1::int)) v (id) join products using (id) | products.id=1
i | select f(variadic name) from products where id = $1 and price between symmetric 1 and 2 | products.id=1
i | select (select 1 from (select * from f()) x (a) where id = $1) from orders | orders*
t | select 1 from orders where note = $1::varchar(3)::text | orders*
t | with p as (select $1::varchar(3) k) select 1 from orders, p where note = k::text | orders*
i | select (select 1 from f() where id = $1) from orders | orders*
 | select name from products join items on id = product | items products";

#[test]
fn each_shape_reaches_the_keys_that_it_can_affect() {
    let wrong = CASES.trim_start_matches('\n').lines().filter_map(|line| {
        let [kinds, sql, expected] = line.split(" | ").collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        Some(reach(kinds, sql))
            .filter(|found| found != expected)
            .map(|found| format!("{sql}: {found}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>().join("\n"), "");
}

#[test]
fn a_column_is_read_only_if_it_can_change_the_result() {
    for (sql, expected) in [
        ("select name from (select * from products) p where id = $1", "id name"),
        ("select n from (select id, name n, price * 2 from products) p where id = $1", "id name"),
        ("select 1 from (select distinct id, name from products) p where id = $1", "id name"),
        ("select 1 from (select id, unnest(f(price)) from products) p where id = $1", "id price"),
        (
            "select id from (select id, price p from products where id = $1 order by p) t",
            "id price",
        ),
        ("select 1 where exists (select * from products where id = $1)", "id"),
        (
            "select * from f() union all select name, price from products where id = $1",
            "id name price",
        ),
        ("select f(x => price) from products p where id = $1", "id price"),
        ("select to_json(p) from products p where id = $1", "all"),
        ("select p.xmin from products p where id = $1", "all"),
        ("select p.full_name from products p where id = $1", "all"),
    ] {
        let read = analysed("i", sql).dependencies.remove(0).read;
        assert_eq!(read.map_or("all".into(), |it| Vec::from_iter(it).join(" ")), expected, "{sql}");
    }
}

#[test]
fn keys_are_derived_only_from_a_row_that_every_result_needs() {
    let table = |sql| analysed("i", sql).key_table.map(|it| it.table);
    assert_eq!(table("select mail from cards where id = $1").as_deref(), Some("orders"));
    for sql in [
        "select count(*) from orders where id = $1",
        "select (select note from orders where id = $1)",
        "select note from orders where id = $1 union all select 'none'",
        "select 1 from tax left join orders o on o.id = $1",
        "select 1 from orders where customer = $1",
    ] {
        assert_eq!(table(sql), None, "{sql}");
    }
}

#[test]
fn an_index_counts_only_by_its_first_column() {
    let missing = |sql| missing_indexes(sql, &parameters("ii"), &catalog());
    assert_eq!(missing("select order_id from items where product = $1"), ["items (\"product\")"]);
    assert!(missing("select count from items where product = $1 and order_id = $2").is_empty());
    assert!(
        missing("select name from products join items on id = product where order_id = $1")
            .is_empty()
    );
}

#[test]
fn sql_of_any_depth_or_size_is_analysed_or_refused() {
    let around =
        |before: &str, core: &str, after: &str, n| before.repeat(n) + core + &after.repeat(n);
    for n in [30, 90, 190, 990, 20_000] {
        let doubling =
            (1..n).map(|at| format!(", t{at} as (select 1 from t{0} a, t{0} b)", at - 1));
        let doubling = doubling.collect::<String>();
        for sql in [
            format!("select {} from orders", around("(", "id", ")", n)),
            format!("select {} from orders", around("", "id", " + 1", n)),
            format!("select {} from orders", around("", "id", " is null", n)),
            format!("select {} from orders", around("", "id", "::int", n)),
            format!("select {} from orders", around("coalesce(", "id", ", id)", n)),
            around("select (", "select 1 from orders", ")", n),
            around("select * from (", "select * from orders", ") t", n),
            around("", "select id from orders", " union select 1", n),
            around("", "select id from orders where id = $1", " or id = $1", n),
            around(
                "",
                "select id from orders where true",
                " and (id = tenant or id = customer)",
                n,
            ),
            around("", "select 1 from orders", " join (select 1) t on true", n),
            around("", "select 1 from orders", " left join orders using (id)", n),
            format!("with t0 as (select 1 from orders){doubling} select 1 from t{}", n - 1),
        ] {
            match analyse(&sql, &parameters("i"), &catalog()) {
                Ok(found) => assert!(!found.dependencies.is_empty() && n < 20_000),
                Err(_) => assert!(n > 30 || sql.starts_with("with"), "{sql}"),
            }
        }
    }
}

#[test]
fn an_aggregate_that_may_be_an_outer_querys_is_refused() {
    let sql = "select (select count(id) from unnest(array[1]) z) from orders where id = $1";
    assert!(matches!(analyse(sql, &parameters("i"), &catalog()), Err(Unreadable::Unsupported(_))));
}
