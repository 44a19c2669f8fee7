//! The leader's loop: take a batch, invalidate it, append it, and at each checkpoint confirm it.
//!
//! Invariant: Postgres is told to forget a change only after Redis has removed its keys, listed
//! them, and stored a mark that says so.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Journal;
use super::curator::keep_curating;
use super::election::{Candidate, Victory};
use super::history::History;
use super::journal::{Appended, Beat, Head, Ledger};
use super::ledger::Accounts;
use super::marks::{Mark, Marks};
use crate::cache::RoutedKey;
use crate::postgres::{self, Change, ChangeSource, Connection, Health, Survey, Watch};
use crate::redis::Failure;

const CHECKPOINT_EVERY: Duration = Duration::from_millis(200);
/// How long Redis may fail before the lead is left to a sidecar that can reach it.
const GRACE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Setback {
    #[error(transparent)]
    Redis(#[from] Failure),
    #[error(transparent)]
    Postgres(#[from] postgres::Error),
    #[error("another sidecar has taken over")]
    Deposed,
}

/// The leader's dealings with Redis.
pub struct Leader<'a> {
    candidate: &'a Candidate,
    journal: Journal,
    marks: Marks,
    term: String,
    lineage: String,
    durable: bool,
    accounts: Accounts<'a>,
    history: History,
    /// Everything up to here has left Redis.
    position: u64,
    checkpoint: u64,
    marked_slots: Vec<u16>,
    /// The era of Redis at the last checkpoint.
    era: u64,
}

impl<'a> Leader<'a> {
    /// Leads until told to stop, or until it cannot.
    pub async fn lead(
        candidate: &'a Candidate,
        Victory { mut source, mut control, survey }: Victory,
    ) -> Result<(), Setback> {
        let latest = Rc::new(Cell::new(Some(survey)));
        let curator = keep_curating(
            candidate.feed.clone(),
            candidate.database.clone(),
            candidate.method,
            latest.clone(),
        );
        let outcome = tokio::select! {
            biased;
            outcome = async { Self::take_office(candidate, &source).await?.serve(&mut source, &mut control, &latest).await } => outcome,
            error = curator => Err(error.into()),
        };
        control.close().await;
        match &outcome {
            Err(Setback::Postgres(error)) => {
                source.release_after(error, &candidate.database).await?
            }
            _ => source.release().await,
        }
        if !matches!(outcome, Err(Setback::Deposed | Setback::Redis(_))) {
            let resignation = Head { resigned: true, ..Head::default() };
            Journal::new(&candidate.feed.cache, &candidate.redis)
                .append(None, &[], &resignation)
                .await
                .ok();
        }
        outcome
    }

    async fn take_office(candidate: &'a Candidate, source: &ChangeSource) -> Result<Self, Setback> {
        let Candidate { feed, redis, .. } = candidate;
        let (journal, marks) = (Journal::new(&feed.cache, redis), Marks::new(&feed.cache, redis));
        let (term, era) = (format!("{:016x}", RandomState::new().hash_one(0)), feed.topology.era());
        let has_heard_a_leader = feed.view.lock().beat.is_some();
        let mut inheritance = journal.claim(&term).await?;
        inheritance.ledger =
            inheritance.ledger.or_else(|| has_heard_a_leader.then(Ledger::default));
        if let Some(ledger) = &mut inheritance.ledger {
            let found = marks.read(&ledger.marks).await?;
            let nothing_missed = found.is_some_and(|marks| {
                marks.iter().all(|mark| (source.start..=source.end).contains(&mark.position))
            });
            if !nothing_missed || ledger.lineage != source.lineage {
                tracing::info!(
                    "purging every followed route, because changes may have been missed since the last leader"
                );
                ledger.covers.clear();
            }
        }
        Ok(Self {
            accounts: Accounts::new(candidate, &inheritance),
            lineage: source.lineage.clone(),
            durable: source.durable,
            position: source.start,
            history: History::default(),
            checkpoint: 0,
            marked_slots: Vec::new(),
            candidate,
            journal,
            marks,
            term,
            era,
        })
    }

    async fn serve(
        mut self,
        source: &mut ChangeSource,
        control: &mut Connection,
        latest: &Cell<Option<Survey>>,
    ) -> Result<(), Setback> {
        let routes = &self.candidate.feed.cache.routes;
        let has_strict_routes = routes.iter().any(|route| route.config.strict);
        let (mut watches, mut due): (Vec<Watch>, _) =
            (Vec::new(), Instant::now() + CHECKPOINT_EVERY / 10);
        loop {
            let mut covers_changed = false;
            if let Some(survey) = latest.take() {
                // What does arrive for a route that is not wholly followed is still worth acting on.
                watches =
                    survey.routes.iter().flat_map(|footing| footing.watches.clone()).collect();
                self.accounts.reconcile(&survey);
                covers_changed = true;
            }
            let batch = source.next(control, &watches, due).await?;
            let (keys, uncovered_a_route) = self.sort(batch.changes);
            self.persist(async |this| this.invalidate(&keys).await).await?;
            let has_advanced =
                std::mem::replace(&mut self.position, batch.position) != batch.position;
            let is_stopping = *self.candidate.stop.borrow();
            if covers_changed
                || uncovered_a_route
                || is_stopping
                || source.awaits_confirmation()
                || Instant::now() >= due
            {
                let health = source.health(control).await?;
                self.persist(async |this| this.checkpoint(&keys, &health).await).await?;
                source.confirm(control).await?;
                due = Instant::now() + CHECKPOINT_EVERY;
            } else if !keys.is_empty() || has_advanced && has_strict_routes {
                let head = Head { position: Some(self.position), ..Head::default() };
                self.persist(async |this| this.append(&keys, &head).await).await?;
            }
            if is_stopping {
                return Ok(());
            }
        }
    }

    /// Gives the keys to remove, and whether a whole route has lost its cover.
    fn sort(&mut self, changes: impl IntoIterator<Item = Change>) -> (Vec<RoutedKey>, bool) {
        let (mut keys, mut uncovered_a_route) = (Vec::new(), false);
        for change in changes {
            match change {
                Change::Key(route, key) if self.candidate.feed.cache.owns(route, &key) => {
                    keys.push(RoutedKey { route, key })
                }
                Change::Key(..) => {}
                Change::Everything(route) => {
                    uncovered_a_route |= self.accounts.is_covered(route);
                    self.accounts.owe(route);
                }
            }
        }
        keys.sort_unstable_by_key(|it| it.route);
        (keys, uncovered_a_route)
    }

    async fn invalidate(&mut self, keys: &[RoutedKey]) -> Result<(), Setback> {
        self.candidate.reader.invalidate(keys).await?;
        for RoutedKey { route, key } in keys {
            self.candidate.feed.cache.metrics.routes[*route].invalidations.add(1);
            self.history.record(self.checkpoint, Change::Key(*route, key.clone()));
        }
        Ok(())
    }

    async fn checkpoint(&mut self, keys: &[RoutedKey], health: &Health) -> Result<(), Setback> {
        let feed = &self.candidate.feed;
        if self.journal.is_deposed(&self.term).await? {
            return Err(Setback::Deposed);
        }
        self.repair().await?;
        for route in self.accounts.collect() {
            self.history.record(self.checkpoint, Change::Everything(route));
        }
        let mark = Mark {
            position: self.position,
            term: self.term.clone(),
            checkpoint: self.checkpoint + 1,
        };
        self.marked_slots = self.marks.write(&mark).await?;
        self.checkpoint += 1;
        if feed.topology.era() != self.era {
            return Err(Failure::Lost("it changed during a checkpoint".into()).into());
        }
        let ledger = Ledger {
            lineage: self.lineage.clone(),
            covers: self.accounts.covers(),
            marks: self.marked_slots.clone(),
        };
        let lag_ms = health.lag.map(|lag| lag.as_millis() as u64);
        let beat =
            Beat { ledger, lag_ms, retained_wal: health.retained_wal, durable: self.durable };
        self.append(
            keys,
            &Head { position: Some(self.position), beat: Some(beat), resigned: false },
        )
        .await?;
        self.accounts.heartbeats.send_replace(());
        Ok(())
    }

    /// Does again whatever Redis may have lost by going back in time.
    async fn repair(&mut self) -> Result<(), Setback> {
        let era = self.candidate.feed.topology.era();
        let marks = self
            .marks
            .read(&self.marked_slots)
            .await?
            .filter(|marks| marks.iter().all(|mark| mark.term == self.term));
        let oldest = marks.map(|marks| marks.iter().map(|mark| mark.checkpoint).min().unwrap_or(0));
        if era == self.era && oldest.is_some_and(|oldest| oldest >= self.checkpoint) {
            return Ok(());
        }
        self.journal.start_afresh();
        // One further back, in case the last mark was written just after a loss.
        match oldest.and_then(|oldest| self.history.since(oldest.saturating_sub(1))) {
            Some(changes) => {
                self.accounts.doubt_purges();
                let (keys, _) = self.sort(changes);
                self.candidate.reader.invalidate(&keys).await?;
                self.append(&keys, &Head::default()).await?;
            }
            None => self.accounts.owe_everything(
                "Redis was flushed, or has gone further back in time than the feed remembers",
            ),
        }
        self.era = era;
        Ok(())
    }

    async fn append(&mut self, keys: &[RoutedKey], head: &Head) -> Result<(), Setback> {
        match self.journal.append(Some(&self.term), keys, head).await? {
            Appended::Yes => Ok(()),
            Appended::Deposed => Err(Setback::Deposed),
            // No mark shows a loss that began and ended between two of them.
            Appended::Undone => {
                self.candidate.feed.topology.begin_era();
                self.journal.start_afresh();
                Err(Failure::Lost("it went back in time".into()).into())
            }
            Appended::Forgotten => {
                self.journal.start_afresh();
                self.journal.claim(&self.term).await?;
                Err(Failure::Error("the feed's state was lost".into()).into())
            }
        }
    }

    async fn persist(
        &mut self,
        mut attempt: impl AsyncFnMut(&mut Self) -> Result<(), Setback>,
    ) -> Result<(), Setback> {
        let began = Instant::now();
        loop {
            match attempt(self).await {
                Err(Setback::Redis(_)) if began.elapsed() < GRACE => {
                    tokio::time::sleep(RETRY).await
                }
                outcome => return outcome,
            }
        }
    }
}
