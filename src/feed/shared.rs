//! What this sidecar knows of the feed, and what it therefore trusts.
//!
//! Invariant: a route is `Live` only while recent heartbeats list it with our own fingerprint,
//! and what was known of it is dropped before it is trusted under a new epoch.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinHandle, spawn_local};

use super::barrier::Barrier;
use super::journal::Beat;
use super::{Announcer, Journal, election, follower, planner};
use crate::cache::{Cache, Coverage, Reader};
use crate::config::{Route, Source};
use crate::postgres::{Database, Method};
use crate::redis::{Client, Topology};
use crate::route::RouteId;

const REASSESS_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Off,
    Starting,
    Live,
    Stale,
}

impl State {
    pub const ALL: [(Self, &str); 4] = [
        (Self::Off, "off"),
        (Self::Starting, "starting"),
        (Self::Live, "live"),
        (Self::Stale, "stale"),
    ];

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

#[derive(Clone)]
pub struct Standing {
    pub state: State,
    pub leader: bool,
    pub lag: Option<Duration>,
    pub retained_wal: Option<u64>,
    pub durable: Option<bool>,
    /// Why this sidecar last failed to lead.
    pub trouble: Option<String>,
    /// What the last look at the catalog found wrong.
    pub warnings: Vec<String>,
}

pub struct Feed {
    pub cache: Arc<Cache>,
    pub topology: Arc<Topology>,
    pub database: Option<Arc<Database>>,
    pub method: Option<Method>,
    pub(super) barrier: Barrier,
    /// Each route's name and fingerprint.
    pub(super) identities: Vec<(String, String)>,
    pub(super) view: Mutex<View>,
    pub(super) replan: Notify,
    pub(super) vacancy: Notify,
}

pub(super) struct View {
    pub beat: Option<Beat>,
    pub beat_at: Option<Instant>,
    pub leader: bool,
    pub trouble: Option<String>,
    /// By this sidecar's own look at the catalog.
    pub followable: Vec<bool>,
    pub retained_wal: Option<u64>,
    pub warned_of: Vec<String>,
    epochs: Vec<Option<u32>>,
    state: State,
}

impl Feed {
    pub fn new(
        cache: Arc<Cache>,
        topology: Arc<Topology>,
        database: Option<Arc<Database>>,
    ) -> Arc<Self> {
        let followable: Vec<_> =
            cache.routes.iter().map(|route| route.coverage() != Coverage::Unfollowed).collect();
        let state = if followable.contains(&true) { State::Starting } else { State::Off };
        let epochs = vec![None; followable.len()];
        Arc::new(Self {
            method: database.as_ref().and_then(|database| Method::of(database.settings.changes)),
            identities: cache
                .routes
                .iter()
                .map(|route| (route.config.name(), fingerprint(&route.config)))
                .collect(),
            view: Mutex::new(View {
                beat: None,
                beat_at: None,
                leader: false,
                trouble: None,
                followable,
                retained_wal: None,
                warned_of: Vec::new(),
                epochs,
                state,
            }),
            barrier: Barrier::new(),
            replan: Notify::new(),
            vacancy: Notify::new(),
            cache,
            topology,
            database,
        })
    }

    /// Follows the journal on this thread, without ever leading.
    pub async fn follow(self: &Arc<Self>) {
        follower::start(self).await;
        if let Some(database) = &self.database {
            spawn_local(super::barrier::keep_probing(self.clone(), database.clone()));
        }
        let feed = self.clone();
        spawn_local(async move {
            loop {
                tokio::time::sleep(REASSESS_EVERY).await;
                feed.reassess();
            }
        });
    }

    /// Runs everything. The task that it gives ends once `stop` is set and the lead handed over.
    pub async fn start(
        self: &Arc<Self>,
        reader: &Rc<Reader>,
        redis: &Client,
        stop: watch::Receiver<bool>,
    ) -> Option<JoinHandle<()>> {
        self.follow().await;
        spawn_local(Announcer::new(reader, redis).keep_deleting_again());
        let database = self.database.clone()?;
        spawn_local(planner::keep_planning(
            self.clone(),
            database.clone(),
            Journal::new(&self.cache, redis),
        ));
        let candidate = election::Candidate {
            feed: self.clone(),
            database,
            method: self.method?,
            reader: reader.clone(),
            redis: redis.clone(),
            stop,
        };
        Some(spawn_local(candidate.stand()))
    }

    pub fn standing(&self) -> Standing {
        let view = self.view.lock();
        let beat = view.beat.as_ref();
        Standing {
            state: view.state,
            leader: view.leader,
            lag: view.lag(),
            retained_wal: beat
                .filter(|_| view.state == State::Live)
                .map(|beat| beat.retained_wal)
                .or(view.retained_wal),
            durable: beat.map(|beat| beat.durable),
            warnings: view.warned_of.clone(),
            trouble: view.trouble.clone().filter(|_| view.state != State::Live),
        }
    }

    /// Sets each route's coverage from the last heartbeat and its age.
    pub(super) fn reassess(&self) {
        let Some(database) = self.database.as_ref().filter(|_| self.method.is_some()) else {
            return;
        };
        let mut view = self.view.lock();
        let is_recent = view.lag().is_some_and(|lag| lag <= database.settings.max_lag);
        for (route, state) in self.cache.routes.iter().enumerate() {
            let epoch = self.epoch(&view, route).filter(|_| is_recent || view.followable[route]);
            let coverage = match epoch {
                Some(_) if is_recent => Coverage::Live,
                Some(_) => Coverage::Lagging,
                None if view.followable[route] => Coverage::Uncovered,
                None => Coverage::Unfollowed,
            };
            if std::mem::replace(&mut view.epochs[route], epoch) != epoch {
                self.cache.forget_route(route);
                self.replan.notify_one();
            }
            state.set_coverage(coverage);
        }
        let any = |wanted: fn(Coverage) -> bool| {
            self.cache.routes.iter().any(|route| wanted(route.coverage()))
        };
        let state = match view.state {
            State::Off | State::Starting if any(Coverage::is_doubtful) => State::Starting,
            _ if any(Coverage::is_doubtful) => State::Stale,
            _ if any(|coverage| coverage == Coverage::Live) => State::Live,
            _ => State::Off,
        };
        match (std::mem::replace(&mut view.state, state), state) {
            (State::Live, State::Stale) if !is_recent => tracing::warn!(
                "the feed is behind or silent; filters and memory are not trusted until it is back"
            ),
            (State::Starting, State::Live) => tracing::info!("the feed is live"),
            _ => {}
        }
    }

    fn epoch(&self, view: &View, route: RouteId) -> Option<u32> {
        let (name, fingerprint) = &self.identities[route];
        let cover = view.beat.as_ref()?.ledger.covers.get(name)?;
        (cover.route == *fingerprint).then_some(cover.epoch)
    }
}

impl View {
    fn lag(&self) -> Option<Duration> {
        Some(
            Duration::from_millis(self.beat.as_ref()?.lag_ms?)
                .saturating_add(self.beat_at?.elapsed()),
        )
    }
}

/// Covers what decides a key's value, and nothing else. It is stored, so it must not change.
fn fingerprint(route: &Route) -> String {
    let sql = match &route.source {
        Source::Table { table, value, condition } => serde_json::json!([table, value, condition]),
        Source::Query { query, depends_on, .. } => {
            serde_json::json!([
                query,
                depends_on.iter().map(|it| (&it.table, &it.columns)).collect::<Vec<_>>()
            ])
        }
        Source::Client { .. } => serde_json::Value::Null,
    };
    sha1_smol::Sha1::from(sql.to_string()).hexdigest()[..16].to_owned()
}
