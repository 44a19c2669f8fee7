//! What a source of changes hands over.
//!
//! Invariant: a row whose columns cannot be told changes every key of its route.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;

use crate::config::RouteId;

/// A batch ends at about this many rows, however large the transaction.
pub const BATCH: usize = 4096;
/// A route that has more keys than this in one batch is purged instead.
pub const MOST_KEYS_PER_BATCH: usize = 50_000;

/// One table behind one route.
#[derive(Clone, PartialEq)]
pub struct Watch {
    pub route: RouteId,
    /// Its position among the route's dependencies.
    pub dependency: usize,
    pub relations: HashSet<u32>,
    pub columns: Vec<String>,
    /// Those that are `char(n)`, whose padding counts in no comparison.
    pub padded: Vec<String>,
    /// Whether the columns are the placeholders, printed just as a key spells them.
    pub spells_key: bool,
}

/// A changed row, as one `Watch` saw it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowChange {
    pub route: RouteId,
    pub dependency: usize,
    /// Nothing if they cannot be told, and nothing within for a NULL.
    pub columns: Option<Vec<Option<Vec<u8>>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Change {
    Key(RouteId, Bytes),
    Everything(RouteId),
    /// Any value may have changed, but the route has the same keys as before.
    EveryValue(RouteId),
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
    pub fn change<'a>(&self, cell: impl Fn(&str) -> ColumnValue<'a>) -> RowChange {
        let value = |column: &String| match cell(column) {
            ColumnValue::Text(text) if self.padded.contains(column) => {
                let padding = text.iter().rev().take_while(|byte| **byte == b' ').count();
                Some(Some(text[..text.len() - padding].to_vec()))
            }
            ColumnValue::Text(text) => Some(Some(text.to_vec())),
            ColumnValue::Null => Some(None),
            ColumnValue::Unchanged | ColumnValue::Unknown => None,
        };
        let columns = self.columns.iter().map(value).collect();
        RowChange { route: self.route, dependency: self.dependency, columns }
    }

    pub fn truncation(&self) -> RowChange {
        self.change(|_| ColumnValue::Unknown)
    }
}

/// Of rows as they come from Postgres, and then of their keys.
pub struct Batch<C = Change> {
    pub changes: HashSet<C>,
    /// Everything up to here is in this batch or an earlier one.
    pub position: u64,
}

impl<C> Default for Batch<C> {
    fn default() -> Self {
        Self { changes: HashSet::new(), position: 0 }
    }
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

/// A place in a source of changes that a leader has failed to get past.
pub struct Stoppage {
    pub position: u64,
    /// Postgres has refused to send what comes next, and will again.
    pub is_certain: bool,
}
