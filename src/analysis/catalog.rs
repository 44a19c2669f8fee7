//! What the analysis is told of the catalog.
//!
//! Invariant: a column has a `Type` only if its `=` is an equivalence, which its text keeps.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::key::Kind;

#[derive(Default)]
pub struct Catalog {
    /// By the name that the SQL uses, with each part quoted. None if there is no such thing.
    pub relations: HashMap<String, Option<Relation>>,
    pub aggregates: Arc<HashSet<String>>,
    /// The functions that give a set of rows.
    pub set_returning: Arc<HashSet<String>>,
}

pub enum Relation {
    Table(Table),
    View(View),
}

pub struct View {
    pub definition: String,
    pub columns: Vec<String>,
}

#[derive(Default)]
pub struct Table {
    /// With its schema, and quoted.
    pub name: String,
    pub columns: Vec<Column>,
    pub primary_key: Vec<String>,
    /// The columns of each unique index, that of the primary key included.
    pub unique: Vec<Vec<String>>,
}

#[derive(Default)]
pub struct Column {
    pub name: String,
    pub compared_as: Option<Type>,
    pub is_never_null: bool,
    /// Whether the log has its old value.
    pub is_in_identity: bool,
    /// Whether snowshed's role may read it in every row.
    pub is_readable: bool,
    /// Whether an index starts with it, and one with its `lower()`.
    pub is_indexed: bool,
    pub is_indexed_in_lower_case: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Type {
    Key(Kind),
    /// Text whose collation may lower letters otherwise than the database does.
    CollatedText,
    /// An enum, by name.
    Enum(String),
    /// One that can join two tables and cannot be in a key, such as `timestamptz`.
    Other(String),
}

impl Type {
    pub fn is_number(&self) -> bool {
        matches!(self, Self::Key(kind) if kind.is_integer() || *kind == Kind::Numeric)
    }

    pub fn is_text(&self) -> bool {
        matches!(self, Self::Key(Kind::Text) | Self::CollatedText)
    }

    /// Whether `=` between the two means what it does within each.
    pub fn is_like(&self, other: &Self) -> bool {
        self == other || self.is_number() && other.is_number() || self.is_text() && other.is_text()
    }

    /// The type of a column that takes its values from both, if they are alike.
    pub fn unite(&self, other: &Self) -> Option<Self> {
        let is_wider = matches!(other, Self::Key(Kind::Numeric | Kind::Int8) | Self::CollatedText);
        let is_widest = *self == Self::Key(Kind::Numeric);
        self.is_like(other).then(|| if is_wider && !is_widest { other } else { self }.clone())
    }

    /// That of a placeholder which is compared with it.
    pub fn kind(&self) -> Option<Kind> {
        match self {
            Self::Key(kind) => Some(*kind),
            Self::CollatedText | Self::Enum(_) => Some(Kind::Text),
            Self::Other(_) => None,
        }
    }
}

pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
