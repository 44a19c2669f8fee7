//! Row changes as cache keys.
//!
//! Invariant: a row whose key cannot be told changes every key of its route.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;

use crate::config::RouteId;
use crate::key::Template;

/// A batch ends at about this many keys, however large the transaction.
pub const BATCH: usize = 4096;

/// One table behind one route.
#[derive(Clone, PartialEq)]
pub struct Watch {
    pub route: RouteId,
    pub relations: HashSet<u32>,
    /// The column behind each placeholder, or none if any change touches every key.
    pub columns: Vec<String>,
    pub template: Template,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Change {
    Key(RouteId, Bytes),
    Everything(RouteId),
}

/// One column of a changed row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnValue<'a> {
    Text(&'a [u8]),
    Null,
    /// Left out of a new row, because it is as it was.
    Unchanged,
    Unknown,
}

impl Watch {
    /// What a row with these cells touches. A row with a NULL key column has no key.
    pub fn change<'a>(&self, cell: impl Fn(&str) -> ColumnValue<'a>) -> Option<Change> {
        let mut values = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            match cell(column) {
                ColumnValue::Text(text) => values.push(text),
                ColumnValue::Null => return None,
                ColumnValue::Unchanged | ColumnValue::Unknown => {
                    return Some(Change::Everything(self.route));
                }
            }
        }
        if values.len() < self.template.placeholders().len() {
            return Some(Change::Everything(self.route));
        }
        let mut key = Vec::new();
        self.template.render(values, &mut key);
        Some(Change::Key(self.route, key.into()))
    }

    pub fn truncation(&self) -> Option<Change> {
        self.change(|_| ColumnValue::Unknown)
    }
}

#[derive(Default)]
pub struct Batch {
    pub changes: HashSet<Change>,
    /// Everything up to here is in this batch or an earlier one.
    pub position: u64,
}

#[derive(Clone, Copy)]
pub struct Health {
    /// Nothing while it is unknown.
    pub lag: Option<Duration>,
    pub retained_wal: u64,
}

/// Where a source of changes begins.
#[derive(Clone)]
pub struct SourceStart {
    /// Positions can be compared only within one of these.
    pub lineage: String,
    /// How far the last leader confirmed.
    pub confirmed: u64,
    /// No leader can have come further than this, unless Postgres has gone back in time.
    pub end: u64,
    pub durable: bool,
}
