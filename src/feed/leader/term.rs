//! One term as leader: carries out what `Leader` decides, against Redis and Postgres.
//!
//! Invariant: however the term ends, its purges are abandoned and the source is let go.

use std::cell::Cell;
use std::collections::BTreeSet;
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
use super::purges::tracker::RouteFacts;
use super::takeover::Takeover;
use crate::cache::{Route, RouteTable, Standing};
use crate::feed::namespace::ensure_same_database;
use crate::feed::stream::format::{Basis, Head, Schema};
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
    /// When Postgres last heard from it.
    kept_at: Instant,
}

/// Leads until told to stop, until other routes call for another term, or until it cannot.
pub async fn serve_term(
    candidate: &Candidate,
    Leadership { mut source, mut control, routes, derivations, survey }: Leadership,
) -> Result<(), LeaderError> {
    let Candidate { feed, database, invalidator, .. } = candidate;
    let (method, news) = (survey.method, &Cell::new(None));
    let purges = RunningPurges::new(invalidator, routes.clone(), database);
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
        kept_at: Instant::now(),
    };
    let outcome = tokio::select! {
        biased;
        outcome = term.serve() => outcome,
        error = keep_polling_catalog(feed, &routes, database, method, derivations, news) => Err(error.into()),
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
        self.follow_survey(&mut leader);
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
                self.pass_on_news(leader);
                let rows = self.source.next(self.control, &self.watches, deadline).await?;
                let Found { mut batch, has_looked_up } =
                    changed_keys(rows, self.routes, &self.survey, &mut self.lookups).await;
                if has_looked_up && self.method == Method::Logical {
                    leader.note_lookup(self.reachable_flush_point().await?);
                }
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
                return Ok(LeaderEvent::Health(self.source.health(self.control).await?));
            }
            LeaderAction::ReadTerm => return Ok(LeaderEvent::Term(stream.latest_term().await?)),
            LeaderAction::ReadMarks(slots) => {
                return Ok(LeaderEvent::Marks(marks.read(&slots).await?));
            }
            LeaderAction::Append(author, keys, head) => {
                stream.may_abridge.set(feed.view.lock().reads_abridged);
                let appended = self.keeping_source(stream.append(Some(&author), &keys, &head));
                return Ok(LeaderEvent::Appended(appended.await??));
            }
            LeaderAction::Invalidate(keys) => {
                self.keeping_source(invalidator.invalidate(&keys)).await??;
                // The application may build from a replica, whereas loads go to the primary.
                let built = keys.iter().filter(|it| it.route.config.kind.is_guarded()).cloned();
                let owed = self
                    .keeping_source(announcer.schedule_second_deletes(&built.collect::<Vec<_>>()))
                    .await?;
                owed.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
            }
            LeaderAction::ClaimTerm(term) => drop(stream.claim(&term).await?),
            LeaderAction::ReplaceMarks(old, new) => marks.replace(&old, &new).await?,
            LeaderAction::Confirm { purges } => {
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

    fn follow_survey(&mut self, leader: &mut Leader) {
        let survey = &self.survey;
        // What does arrive for a route that is not wholly followed is still worth acting on.
        self.watches = survey.routes.values().flat_map(|it| it.watches_in_use()).cloned().collect();
        let indexed =
            self.routes.configs().filter(|(id, it)| survey.routes[id].needs_key_index(it));
        let indexed: BTreeSet<_> = indexed.map(|(id, _)| id).collect();
        self.candidate.feed.view.lock().has_key_index = !indexed.is_empty();
        self.purges.index().want(indexed);
        leader.note_catalog(
            self.routes.iter().map(|route| route_facts(survey, route)).collect(),
            Instant::now(),
        );
    }

    fn pass_on_news(&mut self, leader: &mut Leader) {
        let now = Instant::now();
        if let Some(survey) = self.news.take() {
            self.survey = survey;
            self.follow_survey(leader);
        }
        let swapped = self.candidate.feed.coverage.lock().take_swapped();
        swapped.into_iter().for_each(|route| leader.note_swap(route, now));
        if let Some(names) = &self.candidate.feed.view.lock().unguarded {
            leader.note_unguarded(names, now);
        }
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

fn route_facts(survey: &Survey, route: &Route) -> RouteFacts {
    let found = &survey.routes[&route.id];
    let [whole, read] = [0, 1].map(|at| Schema {
        catalog: found.fingerprints[at].clone(),
        definitions: found.definitions.as_ref().map(|both| both[at].clone()),
    });
    let is_unsound = route.standing() == Standing::Unsound;
    let unpublished = |table| {
        format!("{table} cannot be published until the transactions that have written to it end")
    };
    RouteFacts {
        route: route.id,
        basis: (survey.is_following(route.id) && !is_unsound).then(|| Basis {
            whole,
            read: Some(read),
            listing: Some(if found.follows_listing() {
                route.listing_fingerprint.clone()
            } else {
                String::new()
            }),
        }),
        obstacle: found
            .own_obstacles()
            .into_iter()
            .next()
            .or_else(|| found.unpublished.first().map(unpublished))
            .or(is_unsound.then(|| "it cannot be kept right; run `snowshed check`".into())),
        lookups: found.derivation.lookups.len(),
        tables: found
            .families
            .iter()
            .flat_map(|it| it.iter())
            .map(|table| table.name.clone())
            .collect(),
    }
}
