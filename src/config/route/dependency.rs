//! Reads `depends_on`. Invariant: an entry counts every column of its table as read.

use toml::de::DeValue;

use crate::analysis::{Dependency, Gap, Reach};
use crate::config::section::Section;
use crate::config::value::{names, parsed, sql, text};
use crate::key::Template;

/// The table that has one row for each key, in columns named as its placeholders are.
pub fn on_own_table(table: &str, key: &Template) -> Dependency {
    let columns: Vec<_> = key.placeholders().iter().map(|each| each.name.clone()).collect();
    Dependency::new(table, columns.clone(), Reach::Placeholders((0..columns.len()).collect()))
}

pub fn read_depends_on(section: &mut Section<'_>, key: &Template) -> Vec<Dependency> {
    let entries = section.sections("depends_on", "an entry of `depends_on`");
    entries.into_iter().filter_map(|each| read(each, key)).collect()
}

fn read(mut section: Section<'_>, key: &Template) -> Option<Dependency> {
    if !section.has("table") {
        section.fault("table", "an entry of `depends_on` needs a `table`");
    }
    let table = section.get("table", parsed(sql));
    let (columns, reach) = match section.get("lookup", parsed(sql)) {
        Some(lookup) => {
            let listed = |value: &DeValue<'_>| {
                names(value).map_err(|why| why + ": those for the lookup's $1, $2, in order")
            };
            if !section.has("columns") {
                section
                    .fault("lookup", "a `lookup` needs `columns`: those for its $1, $2, in order");
            }
            if key.placeholders().is_empty() {
                section.fault("lookup", "the route has only one key; remove `lookup`");
            }
            (section.get("columns", listed)?, Reach::Lookup { sql: lookup, gives: None })
        }
        None => match section.get("columns", |value| held_columns(value, key)) {
            Some(held) if !held.is_empty() => {
                let (placeholders, columns) = held.into_iter().unzip();
                (columns, Reach::Placeholders(placeholders))
            }
            _ => {
                let gap = Gap::new(
                    "its entry in `depends_on` has no `columns`",
                    "remove that entry, if the route's SQL reads the table",
                );
                return Some(Dependency::on_every_key(&table?, key.placeholders().len(), gap));
            }
        },
    };
    Some(Dependency::new(&table?, columns, reach))
}

/// Each placeholder that a column holds, by position, with that column.
fn held_columns(value: &DeValue<'_>, key: &Template) -> Result<Vec<(usize, String)>, String> {
    let placeholders: Vec<_> = key.placeholders().iter().map(|it| it.name.as_str()).collect();
    let Some(map) = value.as_table() else {
        let (columns, wanted) = (names(value)?, placeholders.len());
        if !columns.is_empty() && columns.len() != wanted {
            return Err(format!(
                "it needs one column for each of the key's {wanted} placeholders, in order; or say which it holds, as in {{ id = \"product_id\" }}"
            ));
        }
        return Ok(columns.into_iter().enumerate().collect());
    };
    let mut held = Vec::new();
    for (name, column) in map {
        let name = name.get_ref().trim();
        let at = placeholders.iter().position(|it| *it == name).ok_or_else(|| {
            format!("the key has no placeholder {name:?}; write {{ placeholder = \"column\" }}")
        })?;
        held.push((at, text(column.get_ref())?.trim().to_owned()));
    }
    held.sort();
    Ok(held)
}
