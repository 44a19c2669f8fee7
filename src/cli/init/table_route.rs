//! A route that loads one table's rows. Invariant: its value leaves out what looks like a secret.

use anyhow::{Context, Result, bail};

use crate::postgres::Relation;

pub fn key_template(table: &Relation) -> Result<String> {
    let name = &table.short_name;
    if table.primary_key.is_empty() {
        bail!(
            "{name} has no primary key to make a key from; write its route by hand, or leave it out"
        );
    }
    for column in &table.primary_key {
        table
            .column(column)?
            .key_kind(false)
            .with_context(|| name.clone())
            .map_err(|error| anyhow::anyhow!("{error:#}"))?;
    }
    let prefix = name.replace('"', "").replace('{', "{{").replace('}', "}}");
    let placeholders: String =
        table.primary_key.iter().map(|column| format!(":{{{column}}}")).collect();
    Ok(prefix + &placeholders)
}

/// A list for `select` of the columns that do not look like secrets, each after `prefix`.
pub fn public_columns(table: &Relation, prefix: &str, notes: &mut Vec<String>) -> String {
    let (name, secrets) = (&table.short_name, table.secret_columns());
    if secrets.is_empty() {
        return format!("{prefix}*");
    }
    let note = format!(
        "whoever can read Redis can read a value, so that of {name} leaves out {}",
        secrets.join(", ")
    );
    if !notes.contains(&note) {
        notes.push(note);
    }
    let kept = table.columns.iter().filter(|column| !secrets.contains(&&*column.name));
    kept.map(|column| format!("{prefix}{}", column.quoted())).collect::<Vec<_>>().join(", ")
}

pub fn table_route(table: &Relation, notes: &mut Vec<String>) -> Result<String> {
    let (name, key) = (&table.short_name, key_template(table)?);
    let example = table
        .columns
        .iter()
        .find(|column| !table.primary_key.contains(&column.name))
        .or(table.columns.first());
    let value = toml::Value::from(
        example.map(|column| column.quoted()).unwrap_or_default().replace(char::is_control, " "),
    );
    let value = if table.secret_columns().is_empty() {
        format!(
            "# The value is the whole row as JSON, unless an SQL expression says otherwise:\n# value = {value}"
        )
    } else {
        let kept = public_columns(table, "", notes);
        let sql = toml::Value::from(format!("(select to_json(kept.*) from (select {kept}) kept)"));
        format!("# The row as JSON, less the columns that look like secrets:\nvalue = {sql}")
    };
    let (key, table) = (toml::Value::from(key), toml::Value::from(&**name));
    Ok(format!(
        r#"
[[route]]
# Spell the key as the application does. List keys that only look alike in `except`.
key = {key}
table = {table}
{value}
ttl = "10m"
# consistency = "strict"         # a GET sent after COMMIT sees that commit
# local = true                   # serve hot keys from this process
# stale_for = "5m"               # serve the last known value while Postgres is down
"#
    ))
}
