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
use crate::redis::{Failure, Outage};

const CHECKPOINT_EVERY: Duration = Duration::from_millis(200);
/// How long Redis may fail before the lead is left to a sidecar that can reach it.
const GRACE: Duration = Duration::from_secs(3);
/// The same for one shard that the rest of the cluster can reach.
const SHARD_GRACE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum Setback {
    #[error(transparent)]
    Redis(#[from] Failure),
    #[error(transparent)]
    Postgres(#[from] postgres::Error),
    #[error("another sidecar has taken over")]
    Deposed,
    #[error("Postgres's address now leads to another server")]
    Moved,
}

/// The leader's dealings with Redis.
pub struct Leader<'a> {
    candidate: &'a Candidate,
    journal: Journal,
    marks: Marks,
    term: String,
    lineage: String,
    server: String,
    recovery: Option<String>,
    durable: bool,
    accounts: Accounts<'a>,
    history: History,
    /// Everything up to here has left Redis.
    position: u64,
    checkpoint: u64,
    marked_slots: Vec<u16>,
    /// The era of Redis at the last checkpoint. None once a shard is back that has missed changes.
    era: Option<u64>,
    /// The shards that are being passed over. Their marks stay behind, to show what they miss.
    outage: Outage,
    all_reached_at: Instant,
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
            outcome = async { Self::take_office(candidate, &source, &mut control).await?.serve(&mut source, &mut control, &latest).await } => outcome,
            error = curator => Err(error.into()),
        };
        control.close().await;
        candidate.note_breakage(&source);
        source.release().await;
        if !matches!(outcome, Err(Setback::Deposed | Setback::Redis(_))) {
            let resignation = Head { resigned: true, ..Head::default() };
            Journal::new(&candidate.feed.cache, &candidate.redis)
                .append(None, &[], &resignation)
                .await
                .ok();
        }
        outcome
    }

    async fn take_office(
        candidate: &'a Candidate,
        source: &ChangeSource,
        control: &mut Connection,
    ) -> Result<Self, Setback> {
        let Candidate { feed, redis, .. } = candidate;
        let (journal, marks) = (Journal::new(&feed.cache, redis), Marks::new(&feed.cache, redis));
        let (term, era) = (format!("{:016x}", RandomState::new().hash_one(0)), feed.topology.era());
        let has_heard_a_leader = feed.view.lock().beat.is_some();
        let mut inheritance = journal.claim(&term).await?;
        inheritance.ledger =
            inheritance.ledger.or_else(|| has_heard_a_leader.then(Ledger::default));
        let (outage, recovery) = (Outage::now(&feed.topology), control.last_recovery().await?);
        let (mut doubt, mut marked_slots) = (None, Vec::new());
        if let Some(ledger) = &inheritance.ledger {
            let found = marks.read(&ledger.marks, &outage).await?;
            let nothing_missed = found.is_some_and(|marks| {
                marks.iter().all(|mark| (source.start..=source.end).contains(&mark.position))
            });
            if !nothing_missed || ledger.lineage != source.lineage {
                doubt = Some("changes may have been missed since the last leader");
            } else if ledger.recovery.is_some() && ledger.recovery != recovery {
                doubt = Some("Postgres has crashed, which can undo commits that were loaded");
            }
            marked_slots.extend(ledger.marks.iter().filter(|slot| outage.has_slot(**slot)));
        }
        Ok(Self {
            accounts: Accounts::new(candidate, &inheritance, doubt),
            server: control.identity.id.clone(),
            recovery,
            outage,
            all_reached_at: Instant::now(),
            lineage: source.lineage.clone(),
            durable: source.durable,
            position: source.start,
            history: History::default(),
            checkpoint: 0,
            marked_slots,
            candidate,
            journal,
            marks,
            term,
            era: Some(era),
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
            covers_changed |= self.owe_for_swaps();
            let batch = source.next(control, &watches, due).await?;
            let (keys, uncovered_a_route) =
                self.sort(batch.changes, "a change touched every key, or one that cannot be told");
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
                self.ensure_fit_to_lead()?;
                let health = source.health(control).await?;
                self.persist(async |this| this.checkpoint(&keys, &health).await).await?;
                source.confirm(control).await?;
                due = Instant::now() + CHECKPOINT_EVERY;
            } else if !keys.is_empty() || has_advanced && has_strict_routes {
                self.persist(async |this| this.append(&keys, &this.head()).await).await?;
            }
            if is_stopping {
                return Ok(());
            }
        }
    }

    fn ensure_fit_to_lead(&mut self) -> Result<(), Setback> {
        if self
            .candidate
            .database
            .whereabouts
            .latest()
            .is_some_and(|it| it.identity.id != self.server)
        {
            return Err(Setback::Moved);
        }
        if !self.outage.may_be_ours_alone() {
            self.all_reached_at = Instant::now();
        } else if self.all_reached_at.elapsed() > SHARD_GRACE {
            self.candidate.feed.topology.check()?;
        }
        Ok(())
    }

    /// A database that was swapped in holds keys that the feed has not kept. Whether there was one.
    fn owe_for_swaps(&mut self) -> bool {
        let mut view = self.candidate.feed.view.lock();
        let swapped = view.records.iter_mut().map(|record| std::mem::take(&mut record.was_swapped));
        let routes: Vec<_> =
            swapped.enumerate().filter_map(|(route, was)| was.then_some(route)).collect();
        routes.iter().for_each(|route| self.accounts.owe(*route, "a client swapped its database"));
        !routes.is_empty()
    }

    /// It gives a position only if every shard has come that far.
    fn head(&self) -> Head {
        let is_whole = self.outage.is_empty() && self.era.is_some();
        Head { position: is_whole.then_some(self.position), ..Head::default() }
    }

    /// Gives the keys to remove, and whether a whole route has lost its cover.
    fn sort(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        cause: &'static str,
    ) -> (Vec<RoutedKey>, bool) {
        let (mut keys, mut uncovered_a_route) = (Vec::new(), false);
        for change in changes {
            match change {
                Change::Key(route, key) if self.candidate.feed.cache.owns(route, &key) => {
                    keys.push(RoutedKey { route, key })
                }
                Change::Key(..) => {}
                Change::Everything(route) => {
                    uncovered_a_route |= self.accounts.is_covered(route);
                    self.accounts.owe(route, cause);
                }
            }
        }
        keys.sort_unstable_by_key(|it| it.route);
        (keys, uncovered_a_route)
    }

    async fn remove(&self, keys: &[RoutedKey]) -> Result<(), Failure> {
        if self.outage.is_empty() {
            return self.candidate.reader.invalidate(keys).await;
        }
        let reached: Vec<_> =
            keys.iter().filter(|it| !self.outage.has_key(&it.key)).cloned().collect();
        self.candidate.reader.invalidate(&reached).await
    }

    async fn invalidate(&mut self, keys: &[RoutedKey]) -> Result<(), Setback> {
        self.remove(keys).await?;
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
        self.marked_slots = self.marks.write(&mark, &self.outage).await?;
        self.checkpoint += 1;
        if Some(feed.topology.era()) != self.era {
            return Err(Failure::Lost("it changed during a checkpoint".into()).into());
        }
        let ledger = Ledger {
            lineage: self.lineage.clone(),
            covers: self.accounts.covers(),
            marks: self.marked_slots.clone(),
            recovery: self.recovery.clone(),
        };
        let beat = Beat {
    ledger,
    lag_ms: health.lag.filter(|_| self.outage.is_empty()).map(|lag| lag.as_millis() as u64),
    retained_wal: health.retained_wal,
    durable: self.durable,
    server: Some(self.server.clone()),
    uncovered: Some(self.accounts.uncovered()),
    trouble: self.outage.cause().map(|cause| format!("{cause}; the other shards are still followed, and it catches up when it is back")),
};
        self.append(keys, &Head { beat: Some(beat), ..self.head() }).await?;
        self.accounts.heartbeats.send_replace(());
        Ok(())
    }

    /// Does again whatever Redis may have lost by going back in time.
    async fn repair(&mut self) -> Result<(), Setback> {
        let era = Some(self.candidate.feed.topology.era());
        let marks = self
            .marks
            .read(&self.marked_slots, &self.outage)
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
                let (keys, _) = self.sort(changes, "Redis may have lost its last purge");
                self.remove(&keys).await?;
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
            let earlier =
                std::mem::replace(&mut self.outage, Outage::now(&self.candidate.feed.topology));
            self.era.take_if(|_| self.outage.has_shrunk_since(&earlier));
            match attempt(self).await {
                Err(Setback::Redis(_)) if began.elapsed() < GRACE => {
                    tokio::time::sleep(RETRY).await
                }
                outcome => return outcome,
            }
        }
    }
}
