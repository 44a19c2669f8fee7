//! A route's value in SQL, and what is stored for it.
//!
//! Invariant: a hash comes out as Redis's own reply to `HGETALL` in RESP2, and never empty.

use std::collections::HashMap;

use bytes::Bytes;

use super::describe::Description;
use crate::config::ValueType;
use crate::postgres::error::Error;
use crate::resp;

/// Wraps a query whose columns are `found`. What is selected is the value as text, or as `bytea`.
pub fn select_value(
    value_type: ValueType,
    query: &str,
    found: &Description,
) -> Result<String, Error> {
    // Users' SQL ends with a line end, in case it ends with a comment.
    let from = format!("from (\n{query}\n) as found");
    let fields = |object: &str| {
        format!(
            "(select json_agg(part)::text from json_each_text({object}) as field (name, content), \
             unnest(array[field.name, field.content]) as part where field.content is not null) as value"
        )
    };
    let names = &found.column_names;
    Ok(match (value_type, &found.columns[..]) {
        (ValueType::String, [column]) if column.name == "bytea" => {
            format!("select value {from} (value)")
        }
        (ValueType::String, [_]) => format!("select value::text {from} (value)"),
        (ValueType::String, columns) => {
            return Err(Error::unfit(format!(
                "the value must be one column, not {}; wrap them, as in json_build_object('name', name)",
                columns.len()
            )));
        }
        (ValueType::Hash, [column]) if matches!(&*column.name, "json" | "jsonb") => {
            format!("select {} {from} (object)", fields("found.object::json"))
        }
        (ValueType::Hash, _) => {
            let is_unfit =
                |(at, name): (usize, &String)| name == "?column?" || names[..at].contains(name);
            if names.iter().enumerate().any(is_unfit) {
                return Err(Error::unfit(
                    "each column is a field of the hash, and needs a name of its own; give it one with AS, or give one JSON object",
                ));
            }
            format!("select {} {from}", fields("to_json(found.*)"))
        }
    })
}

pub fn stored_value(value_type: ValueType, selected: &[u8]) -> Result<Bytes, Error> {
    match value_type {
        ValueType::String => Ok(Bytes::copy_from_slice(selected)),
        ValueType::Hash => serde_json::from_slice::<Vec<String>>(selected)
            .map(|parts| resp::command(&distinct_fields(&parts)))
            .map_err(|error| Error::unfit(format!("a row is no hash: {error}")).blamed_on_data()),
    }
}

/// A `json` object may repeat a name. As in `HSET`, it keeps its first place and its last content.
fn distinct_fields(parts: &[String]) -> Vec<&String> {
    let pairs = || parts.as_chunks().0.iter().map(|[name, content]| (name, content));
    let mut last: HashMap<_, _> = pairs().collect();
    pairs().filter_map(|(name, _)| Some([name, last.remove(name)?])).flatten().collect()
}
