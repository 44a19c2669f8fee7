//! Changes from a logical replication slot.
//!
//! Invariant: a position is confirmed only after the leader has been handed everything before it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use super::pending_batch::PendingBatch;
use super::pgoutput::{Decoder, Event};
use super::position::WAL_PAGE;
use super::replication::{Replication, Streamed};
use super::slot::{Held, hold_slot};
use crate::postgres::change::{BATCH, Batch, Health, RowChange, SourceStart, Stoppage, Watch};
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// After this much silence, Postgres is asked whether it is still at work for us.
const SILENCE: Duration = Duration::from_secs(8);
/// A busy server reads nothing, so it is sent less, to keep its socket from filling.
const REPORT_WHILE_SILENT: Duration = Duration::from_secs(2);
/// How far short of a flush point the stream may stop when that point is inside a record.
const LONGEST_RECORD: u64 = 1 << 20;
const MAX_SAMPLES: usize = 1024;

pub struct Logical {
    wire: Replication,
    names: Names,
    durable: bool,
    decoder: Decoder,
    pending: PendingBatch<RowChange>,
    unseen_since: Option<Instant>,
    open_transaction: Option<u32>,
    handed_over: u64,
    confirmed: u64,
    heard_at: Instant,
    reported_at: Instant,
    /// The server's process for this stream, and whether it was last seen with nothing to do.
    walsender: u32,
    was_idle: bool,
    breakage: Option<Error>,
    /// Where the end of the log was, and when, for as long as we have not reached it.
    samples: VecDeque<(u64, Instant)>,
    /// Until the first sample is reached, there is no telling how old the backlog is.
    has_caught_up: bool,
}

impl Logical {
    pub async fn claim(
        database: &Database,
        control: &mut Connection,
        stuck_at: Option<u64>,
    ) -> Result<Option<(Self, SourceStart)>, Error> {
        let Some(Held { wire, slot, lineage }) = hold_slot(database, control, stuck_at).await?
        else {
            return Ok(None);
        };
        let (names, start, durable) =
            (&database.names, slot.confirmed.unwrap_or(0), !slot.temporary);
        let logical = Self {
            wire,
            names: names.clone(),
            durable,
            decoder: Decoder::default(),
            pending: PendingBatch::new(start),
            unseen_since: None,
            open_transaction: None,
            handed_over: start,
            confirmed: start,
            heard_at: Instant::now(),
            reported_at: Instant::now(),
            walsender: slot.holder.unwrap_or(0),
            was_idle: false,
            breakage: None,
            samples: VecDeque::new(),
            has_caught_up: false,
        };
        let end = control.flushed_position().await?;
        Ok(Some((logical, SourceStart { lineage, confirmed: start, end, durable })))
    }

    pub async fn next(
        &mut self,
        control: &mut Connection,
        watches: &[Watch],
        deadline: Instant,
    ) -> Result<Batch<RowChange>, Error> {
        if self.pending.is_visible() {
            let gathered = self.gather(watches, deadline).await;
            gathered.inspect_err(|error| self.breakage = Some(error.clone()))?;
        }
        let since = *self.unseen_since.get_or_insert_with(Instant::now);
        for attempt in 0.. {
            if let Some(batch) = self.pending.take() {
                (self.unseen_since, self.handed_over) = (None, batch.position);
                return Ok(batch);
            }
            if attempt > 0 && Instant::now() >= deadline {
                break;
            }
            // The gap is mostly far shorter than the timer's millisecond.
            if attempt > 1 {
                tokio::time::sleep((since.elapsed() / 8).min(Duration::from_millis(50))).await;
            }
            let snapshot: String = control.value("pg_current_snapshot()::text", &[]).await?;
            self.pending.note_snapshot(&snapshot);
            self.heard_at = Instant::now();
        }
        Ok(Batch { position: self.handed_over, ..Batch::default() })
    }

    /// Reads until there is something to hand over, and then takes what has arrived with it.
    async fn gather(&mut self, watches: &[Watch], deadline: Instant) -> Result<(), Error> {
        while self.pending.changes.len() < BATCH {
            match self.wire.buffered()? {
                Some(Streamed::Data(data)) => self.absorb(&data, watches)?,
                Some(Streamed::Keepalive { position, wants_reply }) => {
                    if self.open_transaction.is_none() {
                        self.pending.position = self.pending.position.max(position);
                    }
                    if wants_reply {
                        self.wire.report(self.pending.position, self.confirmed, false).await?;
                    }
                }
                None if self.pending.position > self.handed_over || Instant::now() >= deadline => {
                    break;
                }
                None => {
                    let Ok(filled) = timeout_at(deadline.into(), self.wire.fill()).await else {
                        break;
                    };
                    filled?;
                    self.heard_at = Instant::now();
                }
            }
        }
        Ok(())
    }

    fn absorb(&mut self, data: &[u8], watches: &[Watch]) -> Result<(), Error> {
        match self.decoder.decode(data, watches, &mut self.pending.changes)? {
            Event::Begin { xid } => self.open_transaction = Some(xid),
            Event::Commit { end } => {
                self.open_transaction = None;
                self.pending.position = self.pending.position.max(end);
            }
            Event::Touched => {
                self.open_transaction.into_iter().for_each(|xid| self.pending.note_transaction(xid))
            }
            Event::Nothing => {}
        }
        Ok(())
    }

    pub async fn confirm(&mut self) -> Result<(), Error> {
        self.confirmed = self.handed_over;
        if self.heard_at.elapsed() > REPORT_WHILE_SILENT
            && self.reported_at.elapsed() < REPORT_WHILE_SILENT
        {
            return Ok(());
        }
        self.reported_at = Instant::now();
        self.wire.report(self.pending.position, self.confirmed, true).await
    }

    /// `end` is where the log ended when the slot was claimed.
    pub fn stoppage(&self, end: u64) -> Option<Stoppage> {
        match self.breakage {
            Some(Error::Said { .. }) => {
                Some(Stoppage { position: self.handed_over, is_certain: true })
            }
            Some(_) => (self.handed_over < end)
                .then_some(Stoppage { position: self.handed_over, is_certain: false }),
            None => (self.confirmed < end)
                .then_some(Stoppage { position: self.confirmed, is_certain: false }),
        }
    }

    pub async fn keep_alive(&mut self) -> Result<(), Error> {
        // What it has sent meanwhile is still unread.
        self.heard_at = Instant::now();
        self.wire.report(self.pending.position, self.confirmed, false).await
    }

    /// A server can rightly say nothing for minutes, while it works through a large transaction.
    async fn has_gone_silent(&mut self, control: &mut Connection) -> Result<bool, Error> {
        let is_idle = "not exists (select from pg_replication_slots left join pg_stat_activity on pid = active_pid
                   where active_pid = $1::int and coalesce(wait_event, '') !~* '^WalSender')";
        let is_idle = self.heard_at.elapsed() > SILENCE
            && control.value(is_idle, &[&self.walsender.to_string()]).await?;
        // Twice, since it may just have finished, with its news on the way.
        Ok(std::mem::replace(&mut self.was_idle, is_idle) && is_idle)
    }

    pub async fn health(&mut self, control: &mut Connection) -> Result<Health, Error> {
        if self.has_gone_silent(control).await? {
            return Err(Error::Unreachable("the replication connection has gone silent".into()));
        }
        let facts = "(select json_build_array(pg_current_wal_flush_lsn() - '0/0',
                                              coalesce(max(pg_current_wal_lsn() - restart_lsn), 0),
                                              coalesce(bool_or(not temporary and confirmed_flush_lsn is not null), false))
                      from pg_replication_slots where slot_name in ($1, $2))";
        let (flushed, retained_wal, has_durable): (u64, u64, bool) =
            control.value(facts, &[&self.names.slot, &self.names.trial_slot]).await?;
        if has_durable && !self.durable {
            return Err(Error::unfit(
                "a durable slot has been set up, which replaces the temporary one",
            ));
        }
        // Only at the end of a page can the flush point rest inside a record.
        let reachable =
            if flushed % WAL_PAGE == 0 { flushed.saturating_sub(LONGEST_RECORD) } else { flushed };
        if self.samples.len() < MAX_SAMPLES {
            self.samples.push_back((reachable, Instant::now()));
        }
        self.has_caught_up |= self.samples.iter().any(|(end, _)| *end <= self.handed_over);
        self.samples.retain(|(end, _)| *end > self.handed_over);
        let oldest = self
            .samples
            .front()
            .map(|(_, at)| *at)
            .into_iter()
            .chain(self.unseen_since)
            .chain([self.heard_at])
            .min();
        Ok(Health {
            lag: oldest.filter(|_| self.has_caught_up).map(|at| at.elapsed()),
            retained_wal,
        })
    }

    pub async fn release(self) {
        self.wire.close().await;
    }
}
