//! Where a route's values come from, and the tables behind them.
//!
//! Invariant: a route has exactly one source.

use std::time::Duration;
use toml::de::DeValue;

use super::dependency::read_depends_on;
use crate::analysis::Dependency;
use crate::config::ValueType;
use crate::config::section::Section;
use crate::config::value::{duration, nonzero_duration, one_of, parsed, sql, text};
use crate::key::Template;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Table { table: String, value: Option<String>, condition: Option<String> },
    Query { query: String, keys: Option<String>, depends_on: Vec<Dependency> },
    Client(ClientLoader),
}

/// The application builds the values.
#[derive(Clone, Debug, PartialEq)]
pub struct ClientLoader {
    /// It has one row for each key.
    pub table: Option<String>,
    /// The SQL by which the application builds a value. It is never run.
    pub reads: Vec<String>,
    pub keys: Option<String>,
    pub depends_on: Vec<Dependency>,
    pub hold: Duration,
    pub build_timeout: Duration,
    /// None if its keys may hold any type.
    pub value_type: Option<ValueType>,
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

    /// The setting that holds most of its SQL.
    pub fn setting(&self) -> &'static str {
        match self {
            Self::Table { value: Some(_), .. } => "value",
            Self::Table { condition: Some(_), .. } => "where",
            Self::Query { .. } => "query",
            Self::Client(it) if !it.reads.is_empty() => "reads",
            Self::Client(it) if it.table.is_none() => "depends_on",
            _ => "table",
        }
    }

    /// The SQL that the user wrote for its values.
    pub fn own_sql(&self) -> String {
        match self {
            Self::Table { value, condition, .. } => {
                [value, condition].map(|part| part.as_deref().unwrap_or_default()).join("\n")
            }
            Self::Query { query, .. } => query.clone(),
            Self::Client(client) => client.reads.join("\n"),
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

    pub(in crate::config) fn read(section: &mut Section<'_>, key: &Template) -> Option<Self> {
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
                    depends_on: read_depends_on(section, key),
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

    pub fn has_tables(&self) -> bool {
        self.table.is_some() || !self.reads.is_empty() || !self.depends_on.is_empty()
    }

    fn read(section: &mut Section<'_>, key: &Template) -> Self {
        let mut loader = Self {
            table: section.get("table", parsed(sql)),
            depends_on: read_depends_on(section, key),
            hold: section.get("hold", duration).unwrap_or(Self::HOLD),
            reads: section.get("reads", statements).unwrap_or_default(),
            keys: None,
            build_timeout: Self::BUILD_TIMEOUT,
            value_type: Some(ValueType::String),
        };
        section.name = "a client-loaded route with no `table`, `reads` or `depends_on`";
        if loader.has_tables() {
            section.name = "a client-loaded route";
            loader.keys = section.get("keys", parsed(sql));
            let types =
                [("string", loader.value_type), ("hash", Some(ValueType::Hash)), ("any", None)];
            loader.value_type = section.get("type", one_of(&types)).unwrap_or(loader.value_type);
            loader.build_timeout =
                section.get("build_timeout", nonzero_duration).unwrap_or(Self::BUILD_TIMEOUT);
        }
        loader
    }
}

/// One statement, or a list of them.
fn statements(value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let one = |value: &DeValue<'_>| sql(&text(value)?);
    match value.as_array() {
        Some(list) if list.is_empty() => {
            Err("it is empty; list the SELECTs that build a value".into())
        }
        Some(list) => list.iter().map(|it| one(it.get_ref())).collect(),
        None => one(value).map(|it| vec![it]),
    }
}
