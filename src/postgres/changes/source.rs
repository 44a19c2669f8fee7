//! The slot or the outbox, behind one interface.
//!
//! Invariant: a batch is handed over only once queries can see all of it, and is delivered again
//! to the next leader until it has been confirmed.

use std::time::Instant;

use super::logical::Logical;
use super::outbox::Outbox;
use crate::postgres::catalog::slots::Slot;

use crate::postgres::change::{Batch, Health, Method, RowChange, SourceStart, Stoppage, Watch};
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// The fleet's one subscription. To hold it is to lead.
pub struct ChangeSource {
    pub start: SourceStart,
    kind: SourceKind,
}

enum SourceKind {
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
        Ok(match method {
            Method::Logical => {
                (Logical::claim(database, control, stuck_at).await?).map(|(logical, start)| Self {
                    start,
                    kind: SourceKind::Logical(Box::new(logical)),
                })
            }
            Method::Outbox => (Outbox::claim(database, control, stuck_at).await?)
                .map(|(outbox, start)| Self { start, kind: SourceKind::Outbox(outbox) }),
        })
    }

    /// The next batch, which is empty if there is none by `deadline`.
    pub async fn next(
        &mut self,
        control: &mut Connection,
        watches: &[Watch],
        deadline: Instant,
    ) -> Result<Batch<RowChange>, Error> {
        match &mut self.kind {
            SourceKind::Logical(logical) => logical.next(control, watches, deadline).await,
            SourceKind::Outbox(outbox) => outbox.next(control, watches, deadline).await,
        }
    }

    /// Whether the last batch must be confirmed before another can be had.
    pub fn awaits_confirmation(&self) -> bool {
        matches!(&self.kind, SourceKind::Outbox(outbox) if outbox.awaits_confirmation())
    }

    /// Lets Postgres forget every batch so far.
    pub async fn confirm(&mut self, control: &mut Connection) -> Result<(), Error> {
        match &mut self.kind {
            SourceKind::Logical(logical) => logical.confirm().await,
            SourceKind::Outbox(outbox) => outbox.confirm(control).await,
        }
    }

    /// Fails if this source should be let go.
    pub async fn health(&mut self, control: &mut Connection) -> Result<Health, Error> {
        match &mut self.kind {
            SourceKind::Logical(logical) => logical.health(control).await,
            SourceKind::Outbox(outbox) => Ok(outbox.health()),
        }
    }

    /// Where a term that has failed was held up, if it had a backlog.
    pub fn stoppage(&self) -> Option<Stoppage> {
        match &self.kind {
            SourceKind::Logical(logical) => logical.stoppage(self.start.end),
            SourceKind::Outbox(outbox) => {
                outbox.first_unconfirmed().map(|position| Stoppage { position, is_certain: false })
            }
        }
    }

    /// Postgres takes the lead from one who is silent for five seconds, however busy with Redis.
    pub async fn keep_alive(&mut self, control: &mut Connection) -> Result<(), Error> {
        match &mut self.kind {
            SourceKind::Logical(logical) => logical.keep_alive().await,
            SourceKind::Outbox(_) => control.execute("select").await,
        }
    }

    /// Lets go, and waits briefly until Postgres has noticed, so that the next leader need not.
    pub async fn release(self) {
        if let SourceKind::Logical(logical) = self.kind {
            logical.release().await;
        }
    }
}

impl Connection {
    /// Whether some process leads a feed from this database, under these names.
    pub async fn is_source_held(&mut self, names: &Names) -> Result<bool, Error> {
        let is_streaming =
            |slot: &Slot| slot.ours && slot.holder.is_some() && slot.confirmed.is_some();
        let is_polled = "not pg_try_advisory_xact_lock(hashtextextended($1, 0))";
        Ok(self.slots(names).await?.iter().any(is_streaming)
            || self.value(is_polled, &[&names.outbox]).await?)
    }
}
