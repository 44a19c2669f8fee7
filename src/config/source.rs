//! Where a route's values come from, and the tables behind them.
//!
//! Invariant: a dependency names a column for every placeholder, or for none.

use std::time::Duration;

use super::section::Section;
use super::value::{names, nonzero_duration, one_of, parsed};
use crate::key::Template;

#[derive(Clone, Debug)]
pub enum Source {
    Table { table: String, value: Option<String>, condition: Option<String> },
    Query { query: String, keys: Option<String>, depends_on: Vec<Dependency> },
    Client(ClientLoader),
}

/// The application builds the values.
#[derive(Clone, Debug)]
pub struct ClientLoader {
    /// It has one row for each key.
    pub table: Option<String>,
    pub keys: Option<String>,
    pub depends_on: Vec<Dependency>,
    pub hold: Duration,
    pub build_timeout: Duration,
}

/// A table whose changes invalidate a route.
#[derive(Clone, Debug)]
pub struct Dependency {
    pub table: String,
    /// The column behind each placeholder. With none, any change invalidates the whole route.
    pub columns: Vec<String>,
}

impl Source {
    #[inline]
    pub fn table(&self) -> Option<&str> {
        match self {
            Self::Table { table, .. } => Some(table),
            Self::Query { .. } => None,
            Self::Client(client) => client.table.as_deref(),
        }
    }

    pub fn keys(&self) -> Option<&str> {
        match self {
            Self::Table { .. } => None,
            Self::Query { keys, .. } | Self::Client(ClientLoader { keys, .. }) => keys.as_deref(),
        }
    }

    #[inline]
    pub fn depends_on(&self) -> &[Dependency] {
        match self {
            Self::Table { .. } => &[],
            Self::Query { depends_on, .. } | Self::Client(ClientLoader { depends_on, .. }) => {
                depends_on
            }
        }
    }

    pub(super) fn read(section: &mut Section<'_>, key: &Template) -> Option<Self> {
        match ["table", "query", "loader"].map(|name| section.has(name)) {
            [true, false, false] => {
                section.name = "a table route";
                Some(Self::Table {
                    table: section.get("table", parsed(sql))?,
                    value: section.get("value", parsed(sql)),
                    condition: section.get("where", parsed(sql)),
                })
            }
            [false, true, false] => {
                section.name = "a query route";
                Some(Self::Query {
                    depends_on: depends_on(section, key),
                    query: section.get("query", parsed(sql))?,
                    keys: section.get("keys", parsed(sql)),
                })
            }
            [_, false, true] => {
                section.get("loader", one_of(&[("client", ())]))?;
                Some(Self::Client(ClientLoader::read(section, key)))
            }
            _ => {
                section.fault(
                    "query",
                    "a route needs exactly one of `table` and `query`, or else loader = \"client\" and no `query`",
                );
                None
            }
        }
    }
}

impl ClientLoader {
    pub const HOLD: Duration = Duration::from_secs(2);
    pub const BUILD_TIMEOUT: Duration = Duration::from_secs(30);

    fn read(section: &mut Section<'_>, key: &Template) -> Self {
        let mut loader = Self {
            table: section.get("table", parsed(sql)),
            depends_on: depends_on(section, key),
            hold: section.get("hold", nonzero_duration).unwrap_or(Self::HOLD),
            keys: None,
            build_timeout: Self::BUILD_TIMEOUT,
        };
        section.name = "a client-loaded route with no `table` or `depends_on`";
        if loader.table.is_some() || !loader.depends_on.is_empty() {
            section.name = "a client-loaded route";
            loader.keys = section.get("keys", parsed(sql));
            loader.build_timeout =
                section.get("build_timeout", nonzero_duration).unwrap_or(Self::BUILD_TIMEOUT);
        }
        loader
    }
}

fn depends_on(section: &mut Section<'_>, key: &Template) -> Vec<Dependency> {
    let entries = section.sections("depends_on", "an entry of `depends_on`");
    entries.into_iter().filter_map(|each| dependency(each, key)).collect()
}

fn dependency(mut section: Section<'_>, key: &Template) -> Option<Dependency> {
    let columns = section.get("columns", names).unwrap_or_default();
    let wanted = key.placeholders().len();
    if !columns.is_empty() && columns.len() != wanted {
        section.fault(
            "columns",
            format_args!(
                "`columns` needs one column for each of the key's {wanted} placeholders, in order"
            ),
        );
    }
    if !section.has("table") {
        section.fault("table", "an entry of `depends_on` needs a `table`");
    }
    Some(Dependency { table: section.get("table", parsed(sql))?, columns })
}

fn sql(text: &str) -> Result<String, String> {
    match text.trim_end_matches(';') {
        "" => Err("it is empty; fill it in or remove it".into()),
        text if text.contains('\0') => Err("SQL cannot hold a NUL; remove it".into()),
        text => Ok(text.to_owned()),
    }
}
