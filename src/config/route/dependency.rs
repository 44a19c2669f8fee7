//! An entry of `depends_on`: a table, and how a changed row of it leads to keys.
//!
//! Invariant: a row leads to a bounded number of keys, or else to all of them.

use toml::de::DeValue;

use crate::config::section::Section;
use crate::config::value::{names, parsed, sql, text};
use crate::key::{Rule, Template};

/// A table whose changes invalidate a route.
#[derive(Clone, Debug, PartialEq)]
pub struct Dependency {
    pub table: String,
    /// What is read from a changed row.
    pub columns: Vec<String>,
    pub reach: Reach,
}

/// The keys that a changed row touches.
#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    EveryKey,
    /// The position of the placeholder that each column holds, ascending. Any other placeholder
    /// takes every value that its rule allows.
    Placeholders(Vec<usize>),
    /// Those that this query gives, with the columns for its parameters.
    Lookup(String),
}

impl Dependency {
    /// The table that has one row for each key, in columns named as its placeholders are.
    pub fn on_own_table(table: &str, key: &Template) -> Self {
        let columns: Vec<_> = key.placeholders().iter().map(|each| each.name.clone()).collect();
        Self {
            table: table.into(),
            reach: Reach::Placeholders((0..columns.len()).collect()),
            columns,
        }
    }

    /// The column that holds the placeholder at this position.
    pub fn column_for(&self, placeholder: usize) -> Option<&str> {
        let Reach::Placeholders(held) = &self.reach else { return None };
        held.iter().position(|at| *at == placeholder).map(|at| &*self.columns[at])
    }

    pub fn lookup(&self) -> Option<&str> {
        if let Reach::Lookup(lookup) = &self.reach { Some(lookup) } else { None }
    }

    /// Whether it leaves some placeholders to their rules.
    pub fn enumerates(&self, key: &Template) -> bool {
        matches!(&self.reach, Reach::Placeholders(held) if held.len() < key.placeholders().len())
    }

    pub(in crate::config) fn read_all(
        section: &mut Section<'_>,
        key: &Template,
        rules: &[Rule],
    ) -> Vec<Self> {
        let entries = section.sections("depends_on", "an entry of `depends_on`");
        entries.into_iter().filter_map(|each| Self::read(each, key, rules)).collect()
    }

    fn read(mut section: Section<'_>, key: &Template, rules: &[Rule]) -> Option<Self> {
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
                    section.fault(
                        "lookup",
                        "a `lookup` needs `columns`: those for its $1, $2, in order",
                    );
                }
                if key.placeholders().is_empty() {
                    section.fault("lookup", "the route has only one key; remove `lookup`");
                }
                (section.get("columns", listed)?, Reach::Lookup(lookup))
            }
            None => match section.get("columns", |value| held_columns(value, key, rules)) {
                Some(held) if !held.is_empty() => {
                    let (placeholders, columns) = held.into_iter().unzip();
                    (columns, Reach::Placeholders(placeholders))
                }
                _ if key.placeholders().is_empty() => (Vec::new(), Reach::Placeholders(Vec::new())),
                _ => (Vec::new(), Reach::EveryKey),
            },
        };
        Some(Self { table: table?, columns, reach })
    }
}

/// Each placeholder that a column holds, by position, with that column.
fn held_columns(
    value: &DeValue<'_>,
    key: &Template,
    rules: &[Rule],
) -> Result<Vec<(usize, String)>, String> {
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
    let open = (0..placeholders.len()).filter(|at| held.iter().all(|(it, _)| it != at));
    Rule::keys_per_row(open.map(|at| (placeholders[at], &rules[at]))).map(|_| held)
}
