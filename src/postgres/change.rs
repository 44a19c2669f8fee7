//! What a source of changes hands over.
//!
//! Invariant: a column that cannot be told counts as changed, and as having had any value.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;

use crate::config::RouteId;
use crate::key::PartialKey;

/// A batch ends at about this many rows, however large the transaction.
pub const BATCH: usize = 4096;
/// A route that has more keys than this in one batch is purged instead.
pub const MOST_KEYS_PER_BATCH: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Logical,
    Outbox,
}

/// One table behind one route.
#[derive(Clone, Default, PartialEq)]
pub struct Watch {
    pub route: RouteId,
    /// Its position among the route's dependencies.
    pub dependency: usize,
    pub relations: HashSet<u32>,
    pub columns: Vec<String>,
    /// Those that are `char(n)`, whose padding counts in no comparison.
    pub padded: Vec<String>,
    /// The table's columns whose old values the log has, in every partition.
    pub identity: Vec<String>,
    /// An update that changes none of these is passed over.
    pub read: Option<Vec<String>>,
    pub needs_old_rows: bool,
}

/// A row before or after a change, as one `Watch` saw it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowChange {
    pub route: RouteId,
    pub dependency: usize,
    /// False only if it is known to be from before the change.
    pub may_be_new: bool,
    pub columns: Vec<Cell<Vec<u8>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Change {
    Key(RouteId, Bytes),
    /// Any key with these parts. Those that Redis had are in the same batch, each as a `Key`.
    Partial(RouteId, PartialKey),
    Everything(RouteId),
    /// Any value may have changed, but the route has the same keys as before.
    EveryValue(RouteId),
}

impl Change {
    pub fn route(&self) -> RouteId {
        let (Self::Key(route, _)
        | Self::Partial(route, _)
        | Self::Everything(route)
        | Self::EveryValue(route)) = self;
        *route
    }
}

/// One column of a changed row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Cell<T> {
    Text(T),
    Null,
    Unknown,
}

impl Watch {
    pub fn heeds_update(&self, has_changed: impl Fn(&str) -> bool) -> bool {
        self.read.as_ref().is_none_or(|read| read.iter().any(|it| has_changed(it)))
    }

    pub fn change<'a>(&self, may_be_new: bool, cell: impl Fn(&str) -> Cell<&'a [u8]>) -> RowChange {
        let value = |column: &String| match cell(column) {
            Cell::Text(text) if self.padded.contains(column) => {
                let padding = text.iter().rev().take_while(|byte| **byte == b' ').count();
                Cell::Text(text[..text.len() - padding].to_vec())
            }
            Cell::Text(text) => Cell::Text(text.to_vec()),
            Cell::Null => Cell::Null,
            Cell::Unknown => Cell::Unknown,
        };
        let columns: Vec<_> = self.columns.iter().map(value).collect();
        // It matters only where the keys cannot be named, and a row that is known twice is handled once.
        let may_be_new = may_be_new || !columns.contains(&Cell::Unknown);
        RowChange { route: self.route, dependency: self.dependency, may_be_new, columns }
    }

    pub fn truncation(&self) -> RowChange {
        self.change(true, |_| Cell::Unknown)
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
