//! One term as leader: carries out what `Leader` decides, against Redis and Postgres.
//!
//! Invariant: however the term ends, its purges are abandoned and the source is let go.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::action::{LeaderAction, LeaderEvent};
use super::catalog_poller::keep_polling_catalog;
use super::changed_keys::{Found, changed_keys};
use super::election::bid::is_outbid;
use super::election::candidate::{Candidate, Leadership};
use super::error::LeaderError;
use super::leader::Leader;
use super::lookups::Lookups;
use super::partial_changes::PartialChanges;
use super::purges::running::RunningPurges;
use super::purges::tracker::PurgeStart;
use super::replicas::watch::ReplicaWatch;
use super::route_facts::{route_facts, routes_left_standing};
use super::takeover::Takeover;
use crate::cache::RouteTable;
use crate::config::RouteId;
use crate::feed::namespace::ensure_same_database;
use crate::feed::stream::format::{Basis, Head};
use crate::postgres::{ChangeSource, Connection, Method, Survey, Watch};
use crate::redis::Outage;

const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(1);

struct Term<'a> {
    candidate: &'a Candidate,
    method: Method,
    routes: &'a Arc<RouteTable>,
    source: &'a mut ChangeSource,
    control: &'a mut Connection,
    survey: Survey,
    /// A later one, which the leader has yet to hear of.
    news: &'a Cell<Option<Survey>>,
    watches: Vec<Watch>,
    lookups: Lookups<'a>,
    partial_changes: PartialChanges,
    purges: RunningPurges,
    replicas: &'a ReplicaWatch<'a>,
    /// When Postgres last heard from it.
    kept_at: Instant,
}

/// Leads until told to stop, until other routes call for another term, or until it cannot.
pub async fn serve_term(
    candidate: &Candidate,
    Leadership { mut source, mut control, routes, derivations, survey }: Leadership,
) -> Result<(), LeaderError> {
    let Candidate { feed, database, invalidator, .. } = candidate;
    let (method, relations, news) = (survey.method, survey.relations(), &Cell::new(None));
    let purges = RunningPurges::new(invalidator, routes.clone(), database);
    let replicas = &ReplicaWatch::new(database, &routes);
    let term = Term {
        candidate,
        method,
        routes: &routes,
        source: &mut source,
        control: &mut control,
        survey,
        news,
        watches: Vec::new(),
        lookups: Lookups::new(&feed.cache, database),
        partial_changes: PartialChanges::new(),
        purges,
        replicas,
        kept_at: Instant::now(),
    };
    let outcome = tokio::select! {
        biased;
        outcome = term.serve() => outcome,
        never = replicas.keep_looking() => match never {},
        error = keep_polling_catalog(feed, &routes, database, (method, relations), derivations, news) => Err(error.into()),
    };
    control.close().await;
    if outcome.is_err() {
        candidate.note_failure(&source);
    }
    source.release().await;
    if !matches!(outcome, Err(LeaderError::Deposed | LeaderError::Redis(_))) {
        candidate.stream.append(None, &[], &Head { resigned: true, ..Head::default() }).await.ok();
    }
    outcome
}

impl Term<'_> {
    async fn serve(mut self) -> Result<(), LeaderError> {
        let (feed, takeover) = (&self.candidate.feed, self.take_over().await?);
        let mut leader =
            Leader::new(self.routes.clone(), feed.topology.clone(), takeover, Instant::now());
        self.follow_survey(&mut leader, BTreeMap::new());
        let mut event = LeaderEvent::Done;
        loop {
            let now = Instant::now();
            self.purges
                .take_finished()
                .into_iter()
                .for_each(|route| leader.note_purged(route, now));
            let probes = &feed.strict_reads;
            leader.pace.is_unprobed =
                probes.other_probers() == Some(0) && !probes.has_probed_lately(now);
            if *self.candidate.stop.borrow()
                || is_outbid(&feed.view.lock(), self.routes, now)
                || !Arc::ptr_eq(self.routes, &feed.cache.routes())
            {
                leader.stop();
            }
            event = match leader.handle(event, now) {
                LeaderAction::Resign(outcome) => return outcome,
                action => {
                    self.perform(action, &mut leader).await.unwrap_or_else(LeaderEvent::Failed)
                }
            };
        }
    }

    async fn take_over(&mut self) -> Result<Takeover, LeaderError> {
        let Candidate { feed, stream, marks, .. } = self.candidate;
        let (term, era) = (format!("{:016x}", RandomState::new().hash_one(0)), feed.topology.era());
        let inherited = stream.claim(&term).await?;
        let database =
            ensure_same_database(inherited.as_ref(), self.control, &self.candidate.database)
                .await?;
        // The last leader may have owed a replica any change.
        let overdue = inherited.as_ref().map(|it| it.overdue_replicas.clone()).unwrap_or_default();
        self.replicas
            .note_purges(
                &Vec::from_iter(self.routes.iter().map(|it| it.id)),
                &overdue,
                self.control,
            )
            .await?;
        let (outage, recovery) = (Outage::now(&feed.topology), self.control.last_recovery().await?);
        let marks = marks.read(&Takeover::marked_slots(inherited.as_ref(), &outage)).await?;
        let (start, server) = (self.source.start.clone(), self.control.identity.id.clone());
        let lookups =
            self.survey.routes.values().map(|it| it.derivation.lookups.len()).max().unwrap_or(0);
        Ok(Takeover {
            term,
            era,
            lookups,
            inherited,
            marks,
            outage,
            start,
            server,
            database,
            recovery,
        })
    }

    async fn perform(
        &mut self,
        action: LeaderAction,
        leader: &mut Leader,
    ) -> Result<LeaderEvent, LeaderError> {
        let Candidate { feed, database, stream, marks, invalidator, announcer, .. } =
            self.candidate;
        match action {
            LeaderAction::ReadBatch { deadline } => {
                self.pass_on_news(leader).await?;
                let rows = self.source.next(self.control, &self.watches, deadline).await?;
                let Found { mut batch, has_looked_up } =
                    changed_keys(rows, self.routes, &self.survey, &mut self.lookups).await;
                if has_looked_up && self.method == Method::Logical {
                    leader.note_lookup(self.reachable_flush_point().await?);
                }
                let position = (self.method == Method::Logical).then_some(batch.position);
                self.replicas.exchange(&mut batch.changes, position, self.control).await?;
                let resolving = self.partial_changes.resolve(
                    &mut batch.changes,
                    self.routes,
                    &self.purges,
                    feed,
                );
                keeping_source(self.source, self.control, &mut self.kept_at, resolving).await?;
                return Ok(LeaderEvent::Batch {
                    batch,
                    awaits_confirmation: self.source.awaits_confirmation(),
                });
            }
            LeaderAction::CheckHealth => {
                if database
                    .current_server
                    .latest()
                    .is_some_and(|it| it.identity.id != self.control.identity.id)
                {
                    return Err(LeaderError::Moved);
                }
                self.replicas.sample_primary(self.control).await?;
                return Ok(LeaderEvent::Health(self.source.health(self.control).await?));
            }
            LeaderAction::ReadTerm => return Ok(LeaderEvent::Term(stream.latest_term().await?)),
            LeaderAction::ReadMarks(slots) => {
                return Ok(LeaderEvent::Marks(marks.read(&slots).await?));
            }
            LeaderAction::Append(author, keys, mut head) => {
                head.beat.iter_mut().for_each(|beat| self.replicas.add_to(beat));
                stream.may_abridge.set(feed.view.lock().reads_abridged);
                let appended = self.keeping_source(stream.append(Some(&author), &keys, &head));
                return Ok(LeaderEvent::Appended(appended.await??));
            }
            LeaderAction::Invalidate(keys) => {
                self.keeping_source(invalidator.invalidate(&keys)).await??;
                // The application may build from a replica that is not listed.
                let built = keys.iter().filter(|it| it.route.config.kind.is_guarded()).cloned();
                let owed = self
                    .keeping_source(announcer.schedule_second_deletes(&built.collect::<Vec<_>>()))
                    .await?;
                owed.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
            }
            LeaderAction::ClaimTerm(term) => drop(stream.claim(&term).await?),
            LeaderAction::ReplaceMarks(old, new) => marks.replace(&old, &new).await?,
            LeaderAction::Confirm { purges } => {
                let migrated = purges
                    .iter()
                    .filter(|(_, start)| matches!(start, PurgeStart::OnceSettled { .. }));
                let migrated: Vec<_> = migrated.map(|(route, _)| route.id).collect();
                self.replicas.note_purges(&migrated, &BTreeSet::new(), self.control).await?;
                purges.into_iter().for_each(|(route, start)| self.purges.start(route, start));
                self.source.confirm(self.control).await?;
                self.kept_at = Instant::now();
            }
            LeaderAction::Sleep(pause) => tokio::time::sleep(pause).await,
            LeaderAction::Resign(outcome) => outcome?,
        }
        Ok(LeaderEvent::Done)
    }

    async fn keeping_source<T>(&mut self, work: impl Future<Output = T>) -> Result<T, LeaderError> {
        keeping_source(self.source, self.control, &mut self.kept_at, work).await
    }

    async fn reachable_flush_point(&mut self) -> Result<u64, LeaderError> {
        let position = self.control.flushed_position().await?;
        // The role needs the privilege for this only if a route is strict.
        self.control.move_flush_point(position, &self.candidate.database.names).await.ok();
        Ok(position)
    }

    /// `standing` has the last basis of each route whose values are still right.
    fn follow_survey(&mut self, leader: &mut Leader, mut standing: BTreeMap<RouteId, Basis>) {
        let survey = &self.survey;
        // What does arrive for a route that is not wholly followed is still worth acting on.
        self.watches = survey.routes.values().flat_map(|it| it.watches_in_use()).cloned().collect();
        let indexed =
            self.routes.configs().filter(|(id, it)| survey.routes[id].needs_key_index(it));
        let indexed: BTreeSet<_> = indexed.map(|(id, _)| id).collect();
        self.candidate.feed.view.lock().has_key_index = !indexed.is_empty();
        self.purges.index().want(indexed);
        leader.note_catalog(
            self.routes
                .iter()
                .map(|route| route_facts(survey, route, standing.remove(&route.id)))
                .collect(),
            Instant::now(),
        );
    }

    async fn pass_on_news(&mut self, leader: &mut Leader) -> Result<(), LeaderError> {
        // No change is read meanwhile, so a new partition is watched from the moment that it is found empty.
        if let Some(later) = self.news.take() {
            let standing =
                routes_left_standing(self.routes, &self.survey, &later, self.control).await?;
            self.survey = later;
            self.follow_survey(leader, standing);
        }
        let now = Instant::now();
        let asked = self.candidate.feed.coverage.lock().take_asked_purges();
        asked.into_iter().for_each(|(route, cause)| leader.owe_purge(route, cause, now));
        if let Some(names) = &self.candidate.feed.view.lock().unguarded {
            leader.note_unguarded(names, now);
        }
        Ok(())
    }
}

/// `kept_at` is when Postgres last heard from the leader.
async fn keeping_source<T>(
    source: &mut ChangeSource,
    control: &mut Connection,
    kept_at: &mut Instant,
    work: impl Future<Output = T>,
) -> Result<T, LeaderError> {
    let mut work = pin!(work);
    loop {
        if let Ok(outcome) =
            tokio::time::timeout_at((*kept_at + KEEP_ALIVE_EVERY).into(), &mut work).await
        {
            return Ok(outcome);
        }
        source.keep_alive(control).await?;
        *kept_at = Instant::now();
    }
}
