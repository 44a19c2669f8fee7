//! A route that loads a row with its children, and with the rows that those refer to.
//!
//! Invariant: it leaves out every table and column that looks secret.

use anyhow::Result;

use super::table_route::{key_template, public_columns};
use crate::postgres::{Connection, ForeignKey, Names, Relation, identifier};

pub async fn children_route(
    table: &Relation,
    connection: &mut Connection,
    names: &Names,
    notes: &mut Vec<String>,
) -> Result<String> {
    let (name, key, primary_key) = (&table.short_name, key_template(table)?, &table.primary_key);
    let mut links = connection.foreign_keys(name).await?;
    links.retain(|it| it.referenced_table == *name && it.referenced_columns == *primary_key);
    anyhow::ensure!(
        !links.is_empty(),
        "no foreign key refers to the primary key of {name}; leave out --children"
    );
    let mut fields = vec![public_columns(table, "own.", notes)];
    for link in &links {
        let child = connection.relation(&link.table, names).await?;
        if let Some(why) = unfit(&child) {
            notes.push(format!("{name} leaves out {}, {why}", child.short_name));
            continue;
        }
        let mut others = connection.foreign_keys(&link.table).await?;
        others.retain(|it| it.table == link.table && it != link);
        let mut child_fields = vec![public_columns(&child, "child.", notes)];

        for other in &others {
            let referenced = connection.relation(&other.referenced_table, names).await?;
            if unfit(&referenced).is_some() {
                continue;
            }
            child_fields.push(format!(
                "(select to_json(one.*) from (select {} from {} other where {}) one) as {}",
                public_columns(&referenced, "other.", notes),
                other.referenced_table,
                equal("other.", &other.referenced_columns, listed("child.", &other.columns)),
                field_name(other, &others, |it| &it.referenced_table)
            ));
        }
        let order = match listed("child.", &child.primary_key).join(", ") {
            none if none.is_empty() => none,
            columns => format!(" order by {columns}"),
        };
        fields.push(format!(
            "array(select to_json(each.*) from (\n    select {}\n    from {} child where {}{order}\n  ) each) as {}",
            child_fields.join(",\n      "),
            link.table,
            equal("child.", &link.columns, listed("own.", primary_key)),
            field_name(link, &links, |it| &it.table)
        ));
    }
    let query = format!(
        "select to_json(whole.*) from (\n  select {}\n  from {name} own where {}\n) whole\n",
        fields.join(",\n  "),
        equal("own.", primary_key, parameters())
    );
    let [key, query] = [key, query].map(toml::Value::from);
    Ok(format!(
        r#"
[[route]]
# Spell the key as the application does. List keys that only look alike in `except`.
key = {key}
# Remove the children that the application does not need.
query = {query}
ttl = "10m"
"#
    ))
}

fn unfit(table: &Relation) -> Option<&'static str> {
    match () {
        () if table.holds_credentials() => Some("whose rows look like credentials"),
        () if !table.readable || table.row_security => Some("whose rows the role cannot all read"),
        () if !table.can_be_followed() => {
            Some("whose changes cannot be followed, as it is unlogged or has no primary key")
        }
        () => None,
    }
}

/// The table's name, with the key's columns if another key leads to the same table.
fn field_name(key: &ForeignKey, all: &[ForeignKey], table: fn(&ForeignKey) -> &String) -> String {
    let name = table(key).replace('"', "");
    match all.iter().filter(|it| table(it) == table(key)).count() {
        1 => identifier(&name),
        _ => identifier(&format!("{name}_by_{}", key.columns.join("_"))),
    }
}

fn listed(prefix: &str, columns: &[String]) -> Vec<String> {
    columns.iter().map(|column| format!("{prefix}{}", identifier(column))).collect()
}

fn parameters() -> impl Iterator<Item = String> {
    (1..).map(|n| format!("${n}"))
}

fn equal(prefix: &str, columns: &[String], values: impl IntoIterator<Item = String>) -> String {
    let pairs = listed(prefix, columns).into_iter().zip(values);
    pairs.map(|(column, value)| format!("{column} = {value}")).collect::<Vec<_>>().join(" and ")
}
