//! Turns the leader's heartbeats into each route's coverage, and into the reason when it lacks one.
//!
//! Invariant: a route is `Live` only while recent heartbeats list it with our own fingerprint,
//! and what was known of it is dropped before it is trusted under a new epoch.

use std::time::{Duration, Instant};

use super::journal::Cover;
use super::shared::View;
use super::{Feed, State};
use crate::cache::Coverage;
use crate::postgres::Database;
use crate::problems::Problem;
use crate::route::RouteId;

/// A start or a purge is no problem until it has taken this long.
const USUAL_DOUBT: Duration = Duration::from_secs(3);
const ELSEWHERE: &str = "the leader follows another Postgres server than this sidecar's `url` leads to; \
                         point every sidecar at the primary, and stop the old one";
const SILENT: &str =
    "the feed is behind or silent; filters and memory are not trusted until it is back";

/// What the heartbeats so far have said of one route.
#[derive(Clone, Default)]
pub struct Record {
    epoch: Option<u32>,
    last_cover: Option<Cover>,
    /// Whether a client has swapped its database since its last purge.
    pub was_swapped: bool,
}

impl Feed {
    /// Sets each route's coverage from the last heartbeat and its age.
    pub(super) fn reassess(&self) {
        let Some(database) = self.database.as_ref().filter(|_| self.method.is_some()) else {
            return;
        };
        let mut view = self.view.lock();
        let is_recent = view.lag().is_some_and(|lag| lag <= database.settings.max_lag);
        let is_elsewhere = view.is_beating()
            && (view.server.as_ref().zip(database.whereabouts.latest()))
                .is_some_and(|((id, since), ours)| ours.identity.id != *id && ours.at > *since);
        let (mut doubt, mut foreign, mut has_lost_one) = (None, Vec::new(), false);
        for (route, state) in self.cache.routes.iter().enumerate() {
            let cover =
                self.cover(&view, route).filter(|_| is_recent || view.followable[route]).cloned();
            let coverage = match cover {
                Some(_) if is_elsewhere => Coverage::Uncovered,
                Some(_) if is_recent => Coverage::Live,
                Some(_) => Coverage::Lagging,
                None if view.followable[route] => Coverage::Uncovered,
                None => Coverage::Unfollowed,
            };
            self.adopt(&mut view.records[route], route, cover, database);
            state.set_coverage(coverage);
            has_lost_one |=
                coverage == Coverage::Unfollowed && view.records[route].last_cover.is_some();
            let (name, listed) = (
                &self.identities[route].0,
                view.beat.as_ref().and_then(|it| it.uncovered.as_ref()),
            );
            match listed.map(|listed| listed.get(name)) {
                _ if !coverage.is_doubtful() => {}
                _ if is_elsewhere => doubt = Some(ELSEWHERE.to_owned()),
                Some(Some(why)) if is_recent => doubt = Some(format!("route {name:?} is not covered, because {why}")),
                Some(None) if is_recent => foreign.push(format!(
                    "the leader lacks the route {name:?} or has other SQL for it, so its values last a second; finish the rollout, or undo it"
                )),
                _ => doubt = Some(view.trouble().unwrap_or(SILENT.into())),
            }
        }
        let is_live = !foreign.is_empty()
            || self.cache.routes.iter().any(|it| it.coverage() == Coverage::Live);
        let state = match view.state {
            State::Off | State::Starting if doubt.is_some() => State::Starting,
            _ if doubt.is_some() || has_lost_one => State::Stale,
            _ if is_live => State::Live,
            _ => State::Off,
        };
        match (std::mem::replace(&mut view.state, state), state) {
            (State::Live, State::Stale) if !is_recent => {
                view.doubted_since = Instant::now().checked_sub(USUAL_DOUBT)
            }
            (State::Starting, State::Live) => tracing::info!("the feed is live"),
            (State::Stale, State::Live) if view.has_long_doubted() => {
                tracing::info!("the feed is live again")
            }
            _ => {}
        }
        view.doubted_since =
            doubt.as_ref().map(|_| view.doubted_since.unwrap_or_else(Instant::now));
        let problems = &self.cache.metrics.problems;
        problems.replace(Problem::Feed, doubt.filter(|_| view.has_long_doubted()).as_slice());
        problems.replace(Problem::Rollout, &foreign);
    }

    fn adopt(
        &self,
        record: &mut Record,
        route: RouteId,
        cover: Option<Cover>,
        database: &Database,
    ) {
        let epoch = cover.as_ref().map(|cover| cover.epoch);
        if std::mem::replace(&mut record.epoch, epoch) != epoch {
            self.cache.forget_route(route);
            self.cache.replan.notify_one();
            record.was_swapped &= epoch.is_none();
        }
        let Some(cover) = cover else { return };
        // A role's settings reach only new sessions, and a function may keep plans in an old one.
        if record.last_cover.as_ref().is_some_and(|last| last.basis.differs_from(&cover.basis)) {
            database.whereabouts.renew_connections();
        }
        record.last_cover = Some(cover);
    }

    fn cover<'a>(&self, view: &'a View, route: RouteId) -> Option<&'a Cover> {
        let (name, fingerprint) = &self.identities[route];
        view.beat.as_ref()?.ledger.covers.get(name).filter(|cover| cover.route == *fingerprint)
    }
}

impl View {
    fn has_long_doubted(&self) -> bool {
        self.doubted_since.is_some_and(|since| since.elapsed() >= USUAL_DOUBT)
    }
}
