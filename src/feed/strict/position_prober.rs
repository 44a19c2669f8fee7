//! Asks Postgres where its log ends, for the reads that wait at the barrier.
//!
//! Invariant: a position counts only if it comes from the server that the leader follows.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::barrier::LONGEST_BARRIER_WAIT;
use super::strict_reads::StrictReads;
use crate::cache::Budget;
use crate::feed::feed::Feed;
use crate::postgres::{Connection, Database, Error, LONGEST_IDLE, Purpose, STRICT_AGE, is_outbox};

/// For the fleet, though each sidecar may always make its least.
const PROBES_PER_SECOND: u32 = 2000;
const LEAST_PROBES_PER_SECOND: f64 = 100.0;
const SETTINGS_LAST: Duration = Duration::from_secs(1);
const NUDGE_AFTER: Duration = Duration::from_millis(2);
const REST_AFTER_FAILURE: Duration = Duration::from_millis(200);

pub async fn keep_probing(feed: Arc<Feed>, database: Arc<Database>) {
    let mut prober = PositionProber {
        feed: &feed,
        database: &database,
        connection: None,
        nudged_past: 0,
        asynchronous: None,
        is_outbox: false,
        is_asynchronous: false,
    };
    let StrictReads { barrier, wanted, .. } = &feed.strict_reads;
    let mut budget = Budget::new(PROBES_PER_SECOND, Instant::now());
    loop {
        let is_idle = barrier.lock().oldest_waiting().is_none();
        let patience = if is_idle { LONGEST_IDLE } else { NUDGE_AFTER };
        if tokio::time::timeout(patience, wanted.notified()).await.is_err() && is_idle {
            prober.disconnect();
            continue;
        }
        let probers = feed.strict_reads.other_probers().unwrap_or(0) as f64 + 1.0;
        let rate = LEAST_PROBES_PER_SECOND.max(f64::from(PROBES_PER_SECOND) / probers);
        budget.set_rate(rate, Instant::now());
        let delay = budget.delay(Instant::now(), true);
        if !delay.is_zero() {
            // The runtime's timer counts whole milliseconds, which would bunch the probes and double each wait.
            tokio::task::spawn_blocking(move || std::thread::sleep(delay)).await.ok();
        }
        // The clock is read under the lock, so that the probe is later than every read that has joined it.
        let probe = barrier.lock().begin_probe(Instant::now());
        let (now, mut outcome) = (Instant::now(), Ok(()));
        if let Some(probe) = probe {
            budget.spend(now);
            feed.strict_reads.note_probe(feed.cache.routes().has_strict_routes, now);
            let position = prober.position().await;
            barrier.lock().end_probe(probe, position.as_ref().ok().copied(), Instant::now());
            outcome = position.map(drop);
        }
        if outcome.is_ok() {
            outcome = prober.nudge().await;
        }
        if let Err(error) = outcome {
            tracing::debug!("a probe for the barrier failed: {error}");
            prober.connection = None;
            tokio::time::sleep(REST_AFTER_FAILURE).await;
        }
        barrier.lock().release(Instant::now());
    }
}

struct PositionProber<'a> {
    feed: &'a Feed,
    database: &'a Database,
    connection: Option<Connection>,
    nudged_past: u64,
    /// Whether commits return before they are flushed, and when that was asked.
    asynchronous: Option<(bool, Instant)>,
    /// Whether the last position was the outbox's.
    is_outbox: bool,
    /// Whether it may not have been flushed.
    is_asynchronous: bool,
}

impl PositionProber<'_> {
    async fn position(&mut self) -> Result<u64, Error> {
        let (feed, names) = (self.feed, &self.database.names);
        let is_outbox =
            feed.view.lock().beat.as_ref().is_some_and(|it| is_outbox(&it.state.lineage));
        self.is_outbox = is_outbox;
        // Any session may commit asynchronously. Allowing for that can cost a flush, which is little
        // beside a query, and much beside a strict hit.
        let is_asynchronous = !is_outbox
            && (!feed.cache.routes().has_strict_routes || self.commits_asynchronously().await?);
        self.is_asynchronous = is_asynchronous;
        let connection = self.connect().await?;
        feed.cache.metrics.strict_probes.add(1);
        let position = match (is_outbox, is_asynchronous) {
            (true, _) => connection.outbox_position(names, LONGEST_BARRIER_WAIT).await?,
            (false, true) => connection.inserted_position().await?,
            (false, false) => connection.flushed_position().await?,
        };
        let is_followed = feed.view.lock().follows(&connection.identity.id);
        is_followed
            .then_some(position)
            .ok_or_else(|| Error::unfit("the feed follows another server"))
    }

    async fn commits_asynchronously(&mut self) -> Result<bool, Error> {
        if let Some((known, _)) = self.asynchronous.filter(|(_, at)| at.elapsed() < SETTINGS_LAST) {
            return Ok(known);
        }
        let found = self.connect().await?.commits_asynchronously().await?;
        Ok(self.asynchronous.insert((found, Instant::now())).0)
    }

    /// Helps the stream on to a position that it has not reached by itself.
    async fn nudge(&mut self) -> Result<(), Error> {
        let (oldest, names) =
            (self.feed.strict_reads.barrier.lock().oldest_waiting(), &self.database.names);
        if let Some((position, since)) = oldest
            && !self.is_outbox
            && position > self.nudged_past
            && since.elapsed() >= NUDGE_AFTER
        {
            self.nudged_past = position;
            match self.is_asynchronous {
                true => self.connect().await?.flush_log(names).await?,
                false => self.connect().await?.move_flush_point(position, names).await?,
            }
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<&mut Connection, Error> {
        let current_server = &self.database.current_server;
        current_server.is_in_use.store(true, SeqCst);
        if let Some(connection) = &self.connection {
            self.database.confirm_server(STRICT_AGE).await?;
            if connection.generation != current_server.generation() {
                self.disconnect();
            }
        }
        Ok(match &mut self.connection {
            Some(connected) => connected,
            empty => empty.insert(self.database.connect(Purpose::Control).await?),
        })
    }

    fn disconnect(&mut self) {
        self.connection.take().map(|connection| tokio::task::spawn_local(connection.close()));
    }
}
