//! Tracks which routes are covered, and the purges that the rest need first. It does no I/O and
//! reads no clock.
//!
//! Invariant: a route is covered only after a purge that began after the last reason for one. An
//! owed purge is stored as a missing epoch, so it survives the leader.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::{Route, RouteTable};
use crate::config::RouteId;
use crate::feed::leader::takeover::Takeover;
use crate::feed::stream::format::{Basis, KeysEpoch, RouteEpoch};

const LONGEST_REST: Duration = Duration::from_secs(1);
/// A route that is purged again and again for one cause is logged this often.
const LOG_EVERY: Duration = Duration::from_secs(60);

/// What the catalog says of one route.
pub struct RouteFacts {
    pub route: RouteId,
    /// None unless its changes are flowing.
    pub basis: Option<Basis>,
    /// An earlier basis, whose values are known to be still right.
    pub stands_since: Option<Basis>,
    /// Why its changes are not flowing.
    pub obstacle: Option<String>,
    pub tables: Vec<String>,
    pub lookups: usize,
}

/// What a purge must wait for.
#[derive(Clone)]
pub enum PurgeStart {
    After(Duration),
    /// The same, where its only reason is a changed row, so that Redis is as the leader has known it.
    ForRows(Duration),
    /// The route's settings or tables have changed. Until the heartbeat that says so has spread,
    /// sidecars fill it the old way; and transactions that are open on `tables` may not be in the
    /// feed.
    OnceSettled {
        tables: Vec<String>,
    },
}

enum RouteState {
    Unfollowed,
    /// With no `basis`, it has just stopped being followed.
    Uncovered {
        basis: Option<Basis>,
        purge: PurgeState,
    },
    Covered {
        basis: Basis,
        epoch: u32,
    },
}

enum PurgeState {
    Owed(PurgeStart),
    Running {
        began: Instant,
    },
    /// It is running, but a new reason has come up since it began.
    Outdated {
        began: Instant,
    },
    Done {
        took: Duration,
    },
}

struct TrackedRoute {
    route: Arc<Route>,
    state: RouteState,
    /// Why it was last purged, and when that was logged.
    cause: Option<(&'static str, Instant)>,
    obstacle: Option<String>,
    /// Whether every reason for the purge that it owes is a changed row.
    owes_only_for_rows: bool,
    /// An earlier epoch, if the purges since then cannot have hidden a new key from the filters.
    keys_epoch: Option<u32>,
    /// Whether some member stores its fills unjudged, so that a late one may stay.
    is_unguarded: bool,
}

pub struct PurgeTracker {
    routes: BTreeMap<RouteId, TrackedRoute>,
    /// Why a route that can be followed has no epoch.
    first_cause: &'static str,
}

impl PurgeTracker {
    /// Keeps the inherited epochs whose settings are ours, unless the takeover doubts them all.
    pub fn new(routes: &RouteTable, takeover: &Takeover) -> Self {
        let (inherited, doubt) = (&takeover.inherited, takeover.doubt());
        let state = |route: &Route| match inherited.as_ref().and_then(|state| state.epoch(route)) {
            Some(it) if doubt.is_none() => {
                RouteState::Covered { basis: it.basis.clone(), epoch: it.epoch }
            }
            _ => RouteState::Unfollowed,
        };
        let track = |route: &Arc<Route>| {
            let state = state(route);
            let keys_epoch = inherited.as_ref().and_then(|it| it.earlier_keys_epoch(route));
            (
                route.id,
                TrackedRoute {
                    route: route.clone(),
                    keys_epoch: keys_epoch.filter(|_| matches!(state, RouteState::Covered { .. })),
                    is_unguarded: inherited.iter().any(|it| it.unguarded.contains(&route.name)),
                    owes_only_for_rows: false,
                    state,
                    cause: None,
                    obstacle: None,
                },
            )
        };
        Self {
            routes: routes.iter().map(track).collect(),
            first_cause: doubt.unwrap_or("it is new, has other SQL, or was not followed"),
        }
    }

    pub fn reconcile(&mut self, catalog: Vec<RouteFacts>, now: Instant) {
        for facts in catalog {
            if let Some(tracked) = self.routes.get_mut(&facts.route) {
                tracked.reconcile(facts, self.first_cause, now);
            }
        }
        self.first_cause = "changes may have been missed while it was not followed";
    }

    /// Gives whether the route was covered until now.
    pub fn owe(&mut self, route: RouteId, cause: &'static str, now: Instant) -> bool {
        self.routes.get_mut(&route).is_some_and(|tracked| tracked.owe(cause, now))
    }

    /// The same, for rows whose keys are unknown. If `keys_stand`, no key has appeared with them.
    pub fn owe_for_rows(&mut self, route: RouteId, keys_stand: bool, now: Instant) -> bool {
        let Some(tracked) = self.routes.get_mut(&route) else { return false };
        let (owed_only_for_rows, keys_epoch) = match tracked.state {
            RouteState::Covered { epoch, .. } => (true, tracked.keys_epoch.or(Some(epoch))),
            _ => (tracked.owes_only_for_rows, tracked.keys_epoch),
        };
        let was_covered =
            tracked.owe("a change touched every key, or one that cannot be told", now);
        tracked.owes_only_for_rows = owed_only_for_rows;
        tracked.keys_epoch = keys_epoch.filter(|_| keys_stand);
        was_covered
    }

    /// Owes a purge of each route that is no longer among these. Gives whether any was covered.
    pub fn note_unguarded(&mut self, names: &BTreeSet<String>, now: Instant) -> bool {
        let mut was_covered = false;
        for tracked in self.routes.values_mut() {
            let is_unguarded = names.contains(&tracked.route.name);
            if std::mem::replace(&mut tracked.is_unguarded, is_unguarded) && !is_unguarded {
                was_covered |= tracked.owe("every sidecar now guards its fills", now);
            }
        }
        was_covered
    }

    pub fn unguarded(&self) -> BTreeSet<String> {
        self.routes.values().filter(|it| it.is_unguarded).map(|it| it.route.name.clone()).collect()
    }

    pub fn owe_everything(&mut self, cause: &'static str, now: Instant) {
        for tracked in self.routes.values_mut() {
            tracked.owe(cause, now);
        }
    }

    /// Marks running and finished purges to be repeated.
    pub fn doubt_purges(&mut self) {
        for tracked in self.routes.values_mut() {
            if let RouteState::Uncovered { purge, .. } = &mut tracked.state {
                purge.outdate();
                tracked.owes_only_for_rows = false;
            }
        }
    }

    /// The purges to start. Each replaces any that is still running for its route.
    pub fn start_purges(&mut self, now: Instant) -> Vec<(Arc<Route>, PurgeStart)> {
        let start = |tracked: &mut TrackedRoute| {
            let RouteState::Uncovered { purge, .. } = &mut tracked.state else { return None };
            let PurgeState::Owed(start) = purge else { return None };
            let order = match start.clone() {
                PurgeStart::After(rest) if tracked.owes_only_for_rows => PurgeStart::ForRows(rest),
                start => start,
            };
            let order = (tracked.route.clone(), order);
            *purge = PurgeState::Running { began: now };
            Some(order)
        };
        self.routes.values_mut().filter_map(start).collect()
    }

    pub fn note_purged(&mut self, route: RouteId, now: Instant) {
        let Some(TrackedRoute { state: RouteState::Uncovered { purge, .. }, .. }) =
            self.routes.get_mut(&route)
        else {
            return;
        };
        *purge = match *purge {
            PurgeState::Running { began } => PurgeState::Done { took: now - began },
            PurgeState::Outdated { began } => PurgeState::again(now - began),
            PurgeState::Owed(_) | PurgeState::Done { .. } => return,
        };
    }

    /// Covers the routes whose purges are done, and gives them.
    pub fn cover_purged(&mut self) -> Vec<RouteId> {
        let cover = |tracked: &mut TrackedRoute| {
            let RouteState::Uncovered { basis, purge: PurgeState::Done { .. } } =
                &mut tracked.state
            else {
                return None;
            };
            tracked.state = basis.take().map_or(RouteState::Unfollowed, RouteState::new_epoch);
            matches!(tracked.state, RouteState::Covered { .. }).then_some(tracked.route.id)
        };
        self.routes.values_mut().filter_map(cover).collect()
    }

    pub fn epochs(&self) -> BTreeMap<String, RouteEpoch> {
        let epoch = |TrackedRoute { route, state, .. }: &TrackedRoute| {
            let RouteState::Covered { basis, epoch } = state else { return None };
            Some((
                route.name.clone(),
                RouteEpoch {
                    fingerprint: route.fingerprint().into(),
                    shadowed_by: route.shadowed_by.clone(),
                    ownership: Some(route.ownership_fingerprint.clone()),
                    basis: basis.clone(),
                    epoch: *epoch,
                },
            ))
        };
        self.routes.values().filter_map(epoch).collect()
    }

    pub fn keys_epochs(&self) -> BTreeMap<String, KeysEpoch> {
        let epoch = |TrackedRoute { route, keys_epoch, .. }: &TrackedRoute| {
            let keys = route.keys_fingerprint.clone();
            Some((route.name.clone(), KeysEpoch { keys, epoch: (*keys_epoch)? }))
        };
        self.routes.values().filter_map(epoch).collect()
    }

    pub fn purged_for_rows(&self) -> BTreeSet<String> {
        let routes = self
            .routes
            .values()
            .filter(|it| it.owes_only_for_rows && matches!(it.state, RouteState::Uncovered { .. }));
        routes.map(|it| it.route.name.clone()).collect()
    }

    /// Why each route that could be covered is not.
    pub fn uncovered(&self) -> BTreeMap<String, String> {
        let reason = |tracked: &TrackedRoute| match (&tracked.state, &tracked.obstacle) {
            (RouteState::Covered { .. }, _) => None,
            (_, Some(obstacle)) => Some(obstacle.clone()),
            (_, None) => Some(format!(
                "it is being purged, once the transactions open on its tables have ended: {}",
                tracked.cause?.0
            )),
        };
        self.routes.values().filter_map(|it| Some((it.route.name.clone(), reason(it)?))).collect()
    }
}

impl TrackedRoute {
    fn reconcile(
        &mut self,
        RouteFacts { basis, stands_since, obstacle, tables, .. }: RouteFacts,
        first_cause: &'static str,
        now: Instant,
    ) {
        self.obstacle = obstacle;
        let cause = match (&mut self.state, &basis) {
            (RouteState::Unfollowed | RouteState::Uncovered { basis: None, .. }, None) => return,
            (_, None) => "its changes can no longer be followed",
            (
                RouteState::Covered { basis: known, .. }
                | RouteState::Uncovered { basis: Some(known), .. },
                Some(basis),
            ) => {
                if [Some(basis), stands_since.as_ref()]
                    .into_iter()
                    .flatten()
                    .any(|it| !known.differs_from(it))
                {
                    return known.update(basis);
                }
                if !known.has_other_tables(basis) {
                    "a function, view, type or setting that it uses has changed"
                } else {
                    "one of its tables was altered, rewritten or truncated"
                }
            }
            (RouteState::Unfollowed | RouteState::Uncovered { basis: None, .. }, Some(_)) => {
                first_cause
            }
        };
        self.note_cause(cause, now);
        self.state = RouteState::Uncovered {
            basis,
            purge: PurgeState::Owed(PurgeStart::OnceSettled { tables }),
        };
    }

    fn owe(&mut self, cause: &'static str, now: Instant) -> bool {
        let was_covered = matches!(self.state, RouteState::Covered { .. });
        match &mut self.state {
            RouteState::Unfollowed => return false,
            RouteState::Uncovered { purge, .. } => purge.outdate(),
            RouteState::Covered { basis, .. } => {
                self.state = RouteState::Uncovered {
                    basis: Some(basis.clone()),
                    purge: PurgeState::again(Duration::ZERO),
                };
            }
        }
        self.note_cause(cause, now);
        was_covered
    }

    fn note_cause(&mut self, cause: &'static str, now: Instant) {
        (self.owes_only_for_rows, self.keys_epoch) = (false, None);
        if self.cause.is_none_or(|(last, at)| last != cause || now - at > LOG_EVERY) {
            match self.route.config.kind.is_observed() {
                true => tracing::info!(
                    route = self.route.name,
                    "the route only observes, so it is not purged, though {cause}"
                ),
                false => {
                    tracing::info!(route = self.route.name, "purging the route, because {cause}")
                }
            }
            self.cause = Some((cause, now));
        }
    }
}

impl RouteState {
    fn new_epoch(basis: Basis) -> Self {
        Self::Covered { basis, epoch: fastrand::u32(..) }
    }
}

impl PurgeState {
    /// It rests first, so that a route that changes all the time does not keep Redis scanning.
    fn again(last_took: Duration) -> Self {
        Self::Owed(PurgeStart::After(last_took.min(LONGEST_REST)))
    }

    fn outdate(&mut self) {
        match *self {
            Self::Running { began } => *self = Self::Outdated { began },
            Self::Done { took } => *self = Self::again(took),
            Self::Owed(_) | Self::Outdated { .. } => {}
        }
    }
}
