//! Row changes as cache keys, from either source.
//!
//! Invariant: a batch is handed over only once queries can see all of it, and is delivered again
//! to the next leader until it has been confirmed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::logical::Logical;
use super::outbox::Outbox;
use super::{Connection, Database, Error, Method};
use crate::route::{RouteId, Template};

/// A batch ends at about this many keys, however large the transaction.
pub(super) const BATCH: usize = 4096;

/// One table behind one route.
#[derive(Clone, PartialEq)]
pub struct Watch {
    pub route: RouteId,
    pub relations: HashSet<u32>,
    /// The column behind each placeholder, or none if any change touches every key.
    pub columns: Vec<String>,
    pub template: Template,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Change {
    Key(RouteId, Bytes),
    Everything(RouteId),
}

/// One column of a changed row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cell<'a> {
    Text(&'a [u8]),
    Null,
    /// Left out of a new row, because it is as it was.
    Unchanged,
    Unknown,
}

impl Watch {
    /// What a row with these cells touches. A row with a NULL key column has no key.
    pub(super) fn change<'a>(&self, cell: impl Fn(&str) -> Cell<'a>) -> Option<Change> {
        let mut values = Vec::with_capacity(self.columns.len());
        for column in &self.columns {
            match cell(column) {
                Cell::Text(text) => values.push(text),
                Cell::Null => return None,
                Cell::Unchanged | Cell::Unknown => return Some(Change::Everything(self.route)),
            }
        }
        if values.len() < self.template.placeholders().len() {
            return Some(Change::Everything(self.route));
        }
        let mut key = Vec::new();
        self.template.render(values, &mut key);
        Some(Change::Key(self.route, key.into()))
    }

    pub(super) fn truncation(&self) -> Option<Change> {
        self.change(|_| Cell::Unknown)
    }
}

#[derive(Default)]
pub struct Batch {
    pub changes: HashSet<Change>,
    /// Everything up to here is in this batch or an earlier one.
    pub position: u64,
}

pub struct Health {
    /// Nothing while it is unknown.
    pub lag: Option<Duration>,
    pub retained_wal: u64,
}

/// The fleet's one subscription. To hold it is to lead.
pub struct ChangeSource {
    /// Positions can be compared only within one of these.
    pub lineage: String,
    /// How far the last leader confirmed.
    pub start: u64,
    /// No leader can have come further than this, unless Postgres has gone back in time.
    pub end: u64,
    pub durable: bool,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Logical(Box<Logical>),
    Outbox(Outbox),
}

impl ChangeSource {
    /// Nothing, if another sidecar holds it. If it is still at `stuck_at`, its backlog is skipped.
    pub async fn claim(
        database: &Database,
        method: Method,
        control: &mut Connection,
        stuck_at: Option<u64>,
    ) -> Result<Option<Self>, Error> {
        match method {
            Method::Logical => Logical::claim(database, control, stuck_at).await,
            Method::Outbox => Outbox::claim(database, control).await,
        }
    }

    /// The next batch, which is empty if there is none by `deadline`.
    pub async fn next(
        &mut self,
        control: &mut Connection,
        watches: &[Watch],
        deadline: Instant,
    ) -> Result<Batch, Error> {
        match &mut self.kind {
            Kind::Logical(logical) => logical.next(control, watches, deadline).await,
            Kind::Outbox(outbox) => outbox.next(control, watches, deadline).await,
        }
    }

    /// Whether the last batch must be confirmed before another can be had.
    pub fn awaits_confirmation(&self) -> bool {
        matches!(&self.kind, Kind::Outbox(outbox) if outbox.awaits_confirmation())
    }

    /// Lets Postgres forget every batch so far.
    pub async fn confirm(&mut self, control: &mut Connection) -> Result<(), Error> {
        match &mut self.kind {
            Kind::Logical(logical) => logical.confirm().await,
            Kind::Outbox(outbox) => outbox.confirm(control).await,
        }
    }

    /// Fails if this source should be let go.
    pub async fn health(&mut self, control: &mut Connection) -> Result<Health, Error> {
        match &mut self.kind {
            Kind::Logical(logical) => logical.health(control).await,
            Kind::Outbox(outbox) => Ok(outbox.health()),
        }
    }

    /// How far it had come, and why, if Postgres broke off the stream.
    pub fn breakage(&self) -> Option<(u64, &Error)> {
        match &self.kind {
            Kind::Logical(logical) => logical.breakage(),
            Kind::Outbox(_) => None,
        }
    }

    /// Lets go, and waits briefly until Postgres has noticed, so that the next leader need not.
    pub async fn release(self) {
        if let Kind::Logical(logical) = self.kind {
            logical.release().await;
        }
    }
}
