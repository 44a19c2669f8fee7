//! Turns the leader's heartbeats into each route's coverage, and into the reason when it lacks one.
//!
//! Invariant: a route is `Live` only while recent heartbeats list it with our own fingerprint,
//! and what was known of it is dropped before it is trusted under a new epoch.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::status::FeedState;
use super::stream::format::{Basis, RouteEpoch};
use super::view::FeedView;
use crate::cache::{Cache, Coverage, Route, RouteTable, Standing};
use crate::config::RouteId;
use crate::postgres::{Database, Replica};
use crate::problems::Problem;

/// A start, a reload or a purge is no problem until it has taken this long.
const USUAL_DOUBT: Duration = Duration::from_secs(3);
const REACHED_LATELY: Duration = Duration::from_secs(5);
const ELSEWHERE: &str = "the leader follows another Postgres server than this sidecar's `url` leads to; \
                         point every sidecar at the primary and stop the old one, or if this is another application, give it its own `namespace`";
const UNGUARDED: &str =
    "or has other settings for it, so every read of it gets nil; finish the rollout, or undo it";
const UNKNOWN: &str =
    "or has other SQL for it, so its values last a second; finish the rollout, or undo it";

const SILENT: &str =
    "the feed is behind or silent; filters and memory are not trusted until it is back";

/// What the heartbeats so far have said of one route.
#[derive(Default)]
struct Record {
    epoch: Option<u32>,
    keys_epoch: Option<u32>,
    /// The last that it had, even if it is not covered now.
    basis: Option<Basis>,
    /// Why it needs a purge that the feed knows nothing of.
    purge_cause: Option<&'static str>,
    doubtful_since: Option<Instant>,
}

pub struct CoverageTracker {
    records: BTreeMap<RouteId, Record>,
    doubted_since: Option<Instant>,
    /// Since when the leader has had other routes than this sidecar.
    differs_since: Option<Instant>,
    pub state: FeedState,
}

impl CoverageTracker {
    pub fn new(routes: &RouteTable) -> Self {
        let state = if routes.iter().any(|it| it.expects_feed()) {
            FeedState::Starting
        } else {
            FeedState::Off
        };
        Self { records: BTreeMap::new(), doubted_since: None, differs_since: None, state }
    }

    pub fn ask_for_purge(&mut self, route: RouteId, cause: &'static str) {
        self.records.entry(route).or_default().purge_cause = Some(cause);
    }

    /// For the leader, who must make them.
    pub fn take_asked_purges(&mut self) -> Vec<(RouteId, &'static str)> {
        self.records
            .iter_mut()
            .filter_map(|(route, record)| Some((*route, record.purge_cause.take()?)))
            .collect()
    }

    /// Sets each route's coverage from the last heartbeat and its age.
    pub fn reassess(&mut self, view: &FeedView, cache: &Cache, database: &Database, now: Instant) {
        let max_lag = database.settings.max_lag;
        let is_recent = view.lag(now).is_some_and(|lag| lag <= max_lag);
        // With no leader, each candidate keeps connecting.
        let may_take_writes = view.is_beating(now)
            || database.current_server.latest().is_some_and(|it| now - it.at < REACHED_LATELY);
        let is_elsewhere = view.is_beating(now)
            && (view.server.as_ref().zip(database.current_server.latest()))
                .is_some_and(|((id, since), ours)| ours.identity.id != *id && ours.at > *since);
        let (mut doubt, mut foreign, mut has_lost_one) = (None, Vec::new(), false);
        let (routes, mut is_purging) = (cache.routes(), false);
        self.records.retain(|id, _| routes.get(*id).is_some());
        for route in routes.iter() {
            let (is_followable, is_unsound) =
                (route.is_followable(), route.standing() == Standing::Unsound);
            // With no feed, it would be served as if its TTL were enough.
            let is_at_fault = (is_unsound || route.expects_feed() && !is_followable)
                && !route.config.kind.is_observed()
                && !route.config.lives_on_ttl;
            // With no leader, a route that has lost its feed is soon purged, and only once.
            let is_led = is_followable || is_recent && view.is_beating(now);
            let epoch = view.epoch(route).filter(|_| is_led && !is_unsound && route.expects_feed());
            let is_unguarded = route.config.kind.serving().strict
                && view.beat.as_ref().is_some_and(|it| it.state.unguarded.contains(&route.name));
            let coverage = match epoch {
                Some(_) if is_elsewhere || is_unguarded => Coverage::Uncovered,
                Some(_) if is_recent => Coverage::Live,
                Some(_) => Coverage::Lagging,
                None if is_followable || is_at_fault => Coverage::Uncovered,
                None => Coverage::Unfollowed,
            };
            let record = self.records.entry(route.id).or_default();
            let state =
                view.beat.as_ref().filter(|_| coverage != Coverage::Unfollowed).map(|it| &it.state);
            if record.epoch != epoch.map(|it| it.epoch) {
                route.builds.rebuilds.note_change(None, now);
            }
            record.adopt(epoch, state.and_then(|it| it.keys_epoch(route)), route, cache, database);
            route.set_coverage(coverage);
            has_lost_one |= is_at_fault && coverage.is_doubtful()
                || coverage == Coverage::Unfollowed && record.basis.is_some();
            let other_routes = foreign.len();
            let (name, listed) =
                (&route.name, view.beat.as_ref().and_then(|it| it.uncovered.as_ref()));
            match listed.map(|listed| listed.get(name)) {
                // The planner has named the fault.
                _ if !coverage.is_doubtful() || is_at_fault => {}
                _ if is_unguarded && is_recent && epoch.is_some() => {
                    foreign.push(format!("a sidecar lacks the strict route {name:?} {UNGUARDED}"))
                }
                _ if is_elsewhere => doubt = Some(ELSEWHERE.to_owned()),
                // That is ordinary work, and the feed has missed nothing.
                _ if is_recent
                    && view.beat.as_ref().is_some_and(|it| it.purged_for_rows.contains(name)) =>
                {
                    is_purging = true
                }
                Some(Some(why)) if is_recent => {
                    doubt = Some(format!("route {name:?} is not covered, because {why}"))
                }
                Some(None) if is_recent => {
                    foreign.push(format!("the leader lacks the route {name:?} {UNKNOWN}"))
                }
                _ => doubt = Some(view.trouble(now).unwrap_or(SILENT.into())),
            }
            // In a rollout, Redis's values may be those of other SQL.
            let is_doubtful = coverage.is_doubtful() && foreign.len() == other_routes;
            record.doubtful_since = is_doubtful.then(|| record.doubtful_since.unwrap_or(now));
            let is_overdue = record
                .doubtful_since
                .is_some_and(|since| coverage == Coverage::Lagging || now - since >= max_lag);
            route.set_neglected(is_overdue && may_take_writes && !route.config.kind.is_observed());
        }
        let is_live = is_purging
            || !foreign.is_empty()
            || routes.iter().any(|it| it.coverage() == Coverage::Live);
        let state = match self.state {
            FeedState::Off | FeedState::Starting if doubt.is_some() => FeedState::Starting,
            _ if doubt.is_some() || has_lost_one => FeedState::Stale,
            _ if is_live => FeedState::Live,
            _ => FeedState::Off,
        };
        match (std::mem::replace(&mut self.state, state), state) {
            (FeedState::Live, FeedState::Stale) if !is_recent => {
                self.doubted_since = now.checked_sub(USUAL_DOUBT)
            }
            (FeedState::Starting, FeedState::Live) => tracing::info!("the feed is live"),
            (FeedState::Stale, FeedState::Live) if self.has_long_doubted(now) => {
                tracing::info!("the feed is live again")
            }
            _ => {}
        }
        self.doubted_since = doubt.as_ref().map(|_| self.doubted_since.unwrap_or(now));
        let problems = &cache.metrics.problems;
        problems.replace(Problem::Feed, doubt.filter(|_| self.has_long_doubted(now)).as_slice());
        self.differs_since = (!foreign.is_empty()).then(|| self.differs_since.unwrap_or(now));
        foreign.retain(|_| self.differs_since.is_some_and(|since| now - since >= USUAL_DOUBT));
        foreign.extend(view.unguarded.iter().flatten().map(|name| format!(
            "a sidecar lacks the route {name:?} or has other settings for it, so its fills are not guarded there and can be stale; finish the rollout, which purges the route, or undo it"
        )));
        problems.replace(Problem::Rollout, &foreign);
        let trouble = |it: &Replica| {
            Some(format!(
                "the replica {} takes no loads: {}; mend it, or remove it from `replicas`",
                it.name,
                it.health(now).trouble?
            ))
        };
        problems.replace(
            Problem::Replica,
            &Vec::from_iter(database.replicas.iter().filter_map(trouble)),
        );
    }

    fn has_long_doubted(&self, now: Instant) -> bool {
        self.doubted_since.is_some_and(|since| now - since >= USUAL_DOUBT)
    }
}

impl Record {
    fn adopt(
        &mut self,
        listed: Option<&RouteEpoch>,
        keys_epoch: Option<u32>,
        route: &Route,
        cache: &Cache,
        database: &Database,
    ) {
        let epoch = listed.map(|it| it.epoch);
        if listed.is_some() || keys_epoch.is_none() {
            route.note_leaders_listing(listed.and_then(|it| it.basis.listing.as_deref()));
        }
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            route.forget_local_entries();
            self.purge_cause.take_if(|_| epoch.is_some());
        }
        if std::mem::replace(&mut self.keys_epoch, keys_epoch) != keys_epoch {
            route.filter.doubt();
            cache.replan.notify_one();
        }
        let Some(basis) =
            listed.map(|it| &it.basis).filter(|basis| self.basis.as_ref() != Some(basis))
        else {
            return;
        };
        // A role's settings reach only new sessions, and a function may keep plans in an old one.
        if self.basis.replace(basis.clone()).is_some_and(|last| last.differs_from(basis)) {
            database.current_server.renew_connections();
        }
    }
}
