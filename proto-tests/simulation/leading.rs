//! Standing for the lead, and holding it. Invariant: it only carries out what the real `Leader`
//! and `PendingBatch` decide.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use snowshed::cache::{ChangeStep, RecordCall, Route, RoutedKey};
use snowshed::config::RouteId;
use snowshed::feed::{
    Appended, Basis, HEARTBEAT_SPREAD, Head, Leader, LeaderAction, LeaderError, LeaderEvent,
    PurgeStart, Repeats, RouteFacts, Schema, Takeover,
};
use snowshed::postgres::{Batch, Change, Error, Health, PendingBatch, SourceStart};
use snowshed::redis::{Failure, Outage};
use tokio::task::JoinHandle;
use tokio::time::{timeout, timeout_at};

use crate::clock::milliseconds;
use crate::faults::FaultPlan;
use crate::postgres_model::{PostgresModel, ROWS};
use crate::redis_model::{RedisModel, Strings};
use crate::replica_model;
use crate::sidecar::Sidecar;

const POLL_CATALOG_EVERY: Duration = Duration::from_secs(1);

pub async fn stand_for_election(sidecar: Rc<Sidecar>, faults: Rc<FaultPlan>) {
    let (feed, world) = (&sidecar.feed, &sidecar.world);
    while !sidecar.is_stopping.get() {
        let is_vacant =
            sidecar.wait(timeout(milliseconds(100..200), feed.vacancy.notified())).await.is_ok();
        let is_wanted = is_vacant || !feed.view.lock().is_beating(sidecar.now());
        if !is_wanted || sidecar.append(None, &[], Head::default()).await.is_err() {
            continue;
        }
        let Some(mut term) = Term::claim(&sidecar).await else { continue };
        world.counts.borrow_mut().terms += 1;
        sidecar.log(|| format!("leads from position {}", term.start.confirmed));
        let outcome = term.serve(&faults).await;
        sidecar.log(|| format!("resigns: {outcome:?}"));
        term.purges.values().for_each(JoinHandle::abort);
        term.as_holder(|postgres| postgres.slot_holder = None).await.ok();
        if !matches!(outcome, Err(LeaderError::Deposed | LeaderError::Redis(_))) {
            sidecar.append(None, &[], Head { resigned: true, ..Head::default() }).await.ok();
        }
    }
}

struct Term {
    sidecar: Rc<Sidecar>,
    number: u64,
    start: SourceStart,
    pending: PendingBatch,
    handed_over: u64,
    /// What the last look at the catalog found, until the leader has heard of it.
    catalog: Option<u64>,
    polled_at: Instant,
    purges: BTreeMap<RouteId, JoinHandle<()>>,
    repeats: Repeats,
}

impl Term {
    async fn claim(sidecar: &Rc<Sidecar>) -> Option<Self> {
        let (number, catalog) =
            (sidecar.world.issue(), sidecar.postgres(|postgres| postgres.catalog).await);
        let claim = |postgres: &mut PostgresModel| {
            // A new slot waits for the transactions that are open.
            let is_free = postgres.slot_holder.is_none()
                && !sidecar.is_dead.get()
                && (postgres.slot.is_some() || postgres.invisible.is_empty());
            is_free.then(|| {
                postgres.slot_holder = Some(number);
                postgres.ensure_slot(sidecar.now());
                sidecar.term.set(Some(number));
                SourceStart {
                    lineage: "1:1".into(),
                    confirmed: postgres.slot.unwrap(),
                    end: postgres.position(),
                    durable: true,
                }
            })
        };
        let start = sidecar.postgres(claim).await?;
        Some(Self {
            sidecar: sidecar.clone(),
            number,
            pending: PendingBatch::new(start.confirmed),
            handed_over: start.confirmed,
            start,
            catalog: Some(catalog),
            polled_at: sidecar.now(),
            purges: BTreeMap::new(),
            repeats: Repeats::default(),
        })
    }

    async fn serve(&mut self, faults: &FaultPlan) -> Result<(), LeaderError> {
        let sidecar = self.sidecar.clone();
        let term = self.number.to_string();
        let era = sidecar.topology.era();
        let inherited = sidecar.redis(|redis, _| redis.claim(&term)).await?;
        let marks = sidecar.redis(|redis, _| vec![redis.read_mark()]).await?;
        let is_overdue = inherited.as_ref().is_some_and(|it| !it.overdue_replicas.is_empty());
        self.note_purges(sidecar.routes().map(|it| it.id), is_overdue);
        let (outage, start, server) = (Outage::default(), self.start.clone(), String::new());
        let takeover = Takeover {
            lookups: 0,
            term,
            era,
            inherited,
            marks,
            outage,
            start,
            server,
            recovery: None,
            database: None,
        };
        let mut leader =
            Leader::new(sidecar.cache.routes(), sidecar.topology.clone(), takeover, sidecar.now());
        let (mut event, mut appends) = (LeaderEvent::Done, 0);
        loop {
            for (route, _) in self.purges.extract_if(.., |_, task| task.is_finished()) {
                leader.note_purged(route, sidecar.now());
            }
            if sidecar.is_stopping.get() {
                leader.stop();
            }
            match event {
                LeaderEvent::Batch { .. } | LeaderEvent::Failed(_) => appends = 0,
                LeaderEvent::Appended(Appended::Yes(_)) => appends += 1,
                _ => {}
            }
            sidecar.world.ensure(appends < 20, || "the leader has stopped reading changes".into());
            let action = leader.handle(event, sidecar.now());
            let is_heartbeat =
                matches!(&action, LeaderAction::Append(_, _, head) if head.beat.is_some());
            if is_heartbeat
                || matches!(action, LeaderAction::ReplaceMarks(..) | LeaderAction::Confirm { .. })
            {
                faults.interrupt_checkpoint(&sidecar).await;
            }
            event = match action {
                LeaderAction::Resign(outcome) => return outcome,
                action => {
                    self.perform(action, &mut leader).await.unwrap_or_else(LeaderEvent::Failed)
                }
            };
        }
    }

    async fn perform(
        &mut self,
        action: LeaderAction,
        leader: &mut Leader,
    ) -> Result<LeaderEvent, LeaderError> {
        let sidecar = self.sidecar.clone();
        match action {
            LeaderAction::ReadBatch { deadline } => {
                self.poll_catalog(leader).await;
                let mut batch = self.next_batch(deadline).await?;
                self.exchange(&mut batch);
                return Ok(LeaderEvent::Batch { batch, awaits_confirmation: false });
            }
            LeaderAction::CheckHealth => {
                let oldest = self
                    .as_holder(|postgres| {
                        postgres.log.get(self.handed_over as usize).map(|it| it.at)
                    })
                    .await?;
                let lag = Some(oldest.map_or(Duration::ZERO, |at| sidecar.now() - at));
                return Ok(LeaderEvent::Health(Health { lag, retained_wal: 0 }));
            }
            LeaderAction::ReadTerm => {
                return Ok(LeaderEvent::Term(sidecar.redis(|redis, _| redis.term.clone()).await?));
            }
            LeaderAction::ReadMarks(_) => {
                return Ok(LeaderEvent::Marks(
                    sidecar.redis(|redis, _| vec![redis.read_mark()]).await?,
                ));
            }
            LeaderAction::Append(author, keys, mut head) => {
                if let Some(beat) =
                    head.beat.as_mut().filter(|_| self.repeats.is_overdue(sidecar.now()))
                {
                    beat.state.overdue_replicas.insert(replica_model::NAME.into());
                }
                return Ok(LeaderEvent::Appended(
                    sidecar.append(Some(&author), &keys, *head).await?,
                ));
            }
            LeaderAction::Invalidate(keys) => invalidate(&sidecar, &keys).await?,
            LeaderAction::ClaimTerm(term) => {
                drop(sidecar.redis(|redis, _| redis.claim(&term)).await?)
            }
            LeaderAction::ReplaceMarks(old, new) => {
                let replace = |redis: &mut RedisModel, _| {
                    let was_replaced = redis.replace_mark(&old[0], &new);
                    if sidecar.world.evicts_marks.get() {
                        redis.mark.clear();
                    }
                    was_replaced
                };
                let was_replaced = sidecar.redis(replace).await?;
                sidecar.log(|| {
                    format!("marks {} at {}: {was_replaced}", new.checkpoint, new.position)
                });
                was_replaced.then_some(()).ok_or(Failure::Lost("the mark changed".into()))?;
            }
            LeaderAction::Confirm { purges } => {
                let migrated =
                    purges.iter().filter(|it| matches!(it.1, PurgeStart::OnceSettled { .. }));
                self.note_purges(migrated.map(|(route, _)| route.id), false);
                for (route, start) in purges {
                    let earlier = self.purges.insert(
                        route.id,
                        sidecar.world.spawn(purge(sidecar.clone(), route, start)),
                    );
                    earlier.inspect(JoinHandle::abort);
                }
                self.as_holder(|postgres| postgres.slot = Some(self.handed_over)).await?;
            }
            LeaderAction::Sleep(pause) => sidecar.sleep(pause).await,
            LeaderAction::Resign(outcome) => outcome?,
        }
        Ok(LeaderEvent::Done)
    }

    /// This and `exchange` are as in `ReplicaWatch`.
    fn note_purges(&mut self, routes: impl Iterator<Item = RouteId>, is_overdue: bool) {
        let position = self.sidecar.world.postgres.borrow().position();
        let changes = routes.map(Change::EveryValue).filter(|it| is_owed(&self.sidecar, it));
        self.repeats.owe(changes, position, !is_overdue, self.sidecar.now());
    }

    fn exchange(&mut self, batch: &mut Batch) {
        let (sidecar, now) = (&self.sidecar, self.sidecar.now());
        let Some(replica) = &sidecar.world.replica else { return };
        let replayed = replica.borrow().replayed;
        let owed =
            batch.changes.iter().filter(|it| replayed < batch.position && is_owed(sidecar, it));
        self.repeats.owe(owed.cloned(), batch.position, false, now);
        let due = self.repeats.take_due(replayed, now);
        sidecar.world.counts.borrow_mut().repeats += due.len() as u64;
        batch.changes.extend(due);
    }

    /// Fails if the slot has been taken away.
    async fn as_holder<T>(&self, query: impl FnOnce(&mut PostgresModel) -> T) -> Result<T, Error> {
        let answer = self
            .sidecar
            .postgres(|postgres| {
                (postgres.slot_holder == Some(self.number)).then(|| query(postgres))
            })
            .await;
        answer.ok_or(Error::Unreachable("simulated".into()))
    }

    async fn poll_catalog(&mut self, leader: &mut Leader) {
        let sidecar = &self.sidecar;
        if sidecar.now() > self.polled_at + POLL_CATALOG_EVERY {
            (self.catalog, self.polled_at) =
                (Some(sidecar.postgres(|postgres| postgres.catalog).await), sidecar.now());
        }
        let Some(catalog) = self.catalog.take() else { return };
        let basis = Basis {
            whole: Schema { catalog: catalog.to_string(), definitions: None },
            ..Basis::default()
        };
        let facts = |route: &Arc<Route>| RouteFacts {
            lookups: 0,
            stands_since: None,
            route: route.id,
            basis: Some(basis.clone()),
            obstacle: None,
            tables: Vec::new(),
        };
        leader.note_catalog(sidecar.routes().map(facts).collect(), sidecar.now());
    }

    async fn next_batch(&mut self, deadline: Instant) -> Result<Batch, Error> {
        let (sidecar, streamed) = (self.sidecar.clone(), self.pending.position);
        if self.pending.is_visible() {
            if sidecar.world.postgres.borrow().position() == streamed {
                sidecar
                    .wait(timeout_at(deadline.into(), sidecar.world.logged.notified()))
                    .await
                    .ok();
            }
            let end = self.as_holder(|postgres| postgres.position()).await?;
            (streamed..end.min(streamed + fastrand::u64(1..20))).for_each(|xid| self.absorb(xid));
        }
        loop {
            if let Some(batch) = self.pending.take() {
                self.handed_over = batch.position;
                return Ok(batch);
            }
            let snapshot = sidecar.postgres(|postgres| postgres.snapshot()).await;
            self.pending.note_snapshot(&snapshot);
            if !self.pending.is_visible() && sidecar.now() >= deadline {
                return Ok(Batch { position: self.handed_over, ..Batch::default() });
            }
        }
    }

    fn absorb(&mut self, xid: u64) {
        let world = &self.sidecar.world;
        let commit = &world.postgres.borrow().log[xid as usize];
        for route in self.sidecar.routes() {
            self.pending.changes.extend(commit.rows.iter().map(|row| match commit.hides_rows {
                true => Change::Everything(route.id),
                false => Change::Key(route.id, world.settings.key(route, *row).clone()),
            }));
        }
        self.pending.note_transaction(xid as u32);
        self.pending.position = xid + 1;
    }
}

fn is_owed(sidecar: &Sidecar, change: &Change) -> bool {
    sidecar.world.replica.is_some()
        && sidecar.table.get(change.route()).is_some_and(|it| it.config.kind.is_guarded())
}

/// As `Invalidator` does it: the leases, then the values, then the keys with build records.
async fn invalidate(sidecar: &Sidecar, keys: &[RoutedKey]) -> Result<(), Failure> {
    if keys.is_empty() {
        return Ok(());
    }
    let (built, loaded): (Vec<_>, Vec<_>) =
        keys.iter().partition(|it| it.route.config.kind.is_guarded());
    let remove =
        |strings: &mut Strings| loaded.iter().for_each(|it| drop(strings.0.remove(&it.key)));
    sidecar.redis(|redis, _| remove(&mut redis.leases)).await?;
    sidecar.redis(|redis, _| remove(&mut redis.values)).await?;
    let change = |redis: &mut RedisModel, now| {
        for RoutedKey { route, key } in &built {
            sidecar.world.scripts.run(
                redis,
                now,
                route,
                key,
                &RecordCall::change(ChangeStep::DeleteKey),
            );
        }
    };
    sidecar.redis(change).await?;
    sidecar.log(|| format!("has removed {:?}", keys.iter().map(|it| &it.key).collect::<Vec<_>>()));
    Ok(())
}

async fn purge(sidecar: Rc<Sidecar>, route: Arc<Route>, start: PurgeStart) {
    sidecar
        .sleep(if let PurgeStart::After(rest) | PurgeStart::ForRows(rest) = start {
            rest
        } else {
            HEARTBEAT_SPREAD
        })
        .await;
    let (settings, neighbours) =
        (&sidecar.world.settings, sidecar.world.settings.neighbours(&route));
    let scanned = (0..ROWS).map(|row| settings.key(&route, row)).chain(&neighbours);
    let keys: Vec<_> = scanned
        .filter(|key| sidecar.table.leads_to(&route, key) && route.owns_stored(key))
        .collect();
    for key in keys.iter().filter(|key| neighbours.contains(key)) {
        sidecar.world.ensure(false, || format!("a purge removes the application's {key:?}"));
    }
    let scan = async |strings: fn(&mut RedisModel) -> &mut Strings| {
        for page in keys.chunks(4) {
            sidecar
                .redis(|redis, _| page.iter().for_each(|key| drop(strings(redis).0.remove(*key))))
                .await?;
        }
        Ok::<_, Failure>(())
    };
    sidecar.log(|| format!("begins to purge {}", route.name));
    let change_records = async || {
        for page in keys.chunks(4).filter(|_| route.config.kind.is_guarded()) {
            let change = |redis: &mut RedisModel, now| {
                for key in page {
                    if redis.records.get(key, now).is_some() {
                        sidecar.world.scripts.run(
                            redis,
                            now,
                            &route,
                            key,
                            &RecordCall::change(ChangeStep::LeaveKey),
                        );
                    }
                }
            };
            sidecar.redis(change).await?;
        }
        Ok::<_, Failure>(())
    };
    while scan(|redis| &mut redis.leases).await.is_err()
        || change_records().await.is_err()
        || scan(|redis| &mut redis.values).await.is_err()
    {
        sidecar.sleep(Duration::from_millis(500)).await;
    }
    sidecar.log(|| format!("has purged {}", route.name));
    sidecar.world.counts.borrow_mut().purges += 1;
}
