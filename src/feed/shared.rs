//! What this sidecar knows of the feed, and the tasks that keep it up to date.
//!
//! Invariant: a route's fingerprint is the same on every sidecar that would load the same values.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::{JoinHandle, spawn_local};

use super::barrier::Barrier;
use super::coverage::Record;
use super::journal::Beat;
use super::{Announcer, Journal, election, follower, locator, planner};
use crate::cache::{Cache, Coverage, Reader};
use crate::config::{Route, Source};
use crate::postgres::{DATE_STYLE, Database, Method, UTC};
use crate::redis::{Client, Topology, keep_witness};

/// After this long with no heartbeat, there may be no leader.
pub(super) const SILENCE: Duration = Duration::from_secs(1);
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
    /// The Postgres server that the heartbeats name, and since when they have.
    pub server: Option<(String, Instant)>,
    pub records: Vec<Record>,
    pub doubted_since: Option<Instant>,
    pub state: State,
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
        let records = vec![Record::default(); followable.len()];
        Arc::new(Self {
            method: database.as_ref().and_then(|database| Method::of(database.settings.changes)),
            identities: cache
                .routes
                .iter()
                .map(|route| (route.config.name(), fingerprint(&route.config, database.as_deref())))
                .collect(),
            view: Mutex::new(View {
                beat: None,
                beat_at: None,
                leader: false,
                trouble: None,
                followable,
                retained_wal: None,
                warned_of: Vec::new(),
                server: None,
                records,
                doubted_since: None,
                state,
            }),
            barrier: Barrier::new(),
            vacancy: Notify::new(),
            cache,
            topology,
            database,
        })
    }

    /// Follows the journal on this thread, without ever leading.
    pub async fn follow(self: &Arc<Self>) {
        let stream = self
            .method
            .map(|_| String::from_utf8_lossy(&self.cache.keyspace.feed("stream")).into());
        keep_witness(&self.topology, stream);
        follower::start(self).await;
        if let Some(database) = &self.database {
            spawn_local(super::barrier::keep_probing(self.clone(), database.clone()));
            spawn_local(locator::keep_locating(self.clone(), database.clone()));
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
            breaks: Default::default(),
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
            trouble: view.trouble().filter(|_| view.state != State::Live),
        }
    }
}

impl View {
    /// `is_recent` is false for one that was read from a backlog.
    pub fn hear(&mut self, beat: Beat, is_recent: bool) {
        if self.server.as_ref().map(|(id, _)| id) != beat.server.as_ref() {
            self.server = beat.server.clone().map(|id| (id, Instant::now()));
        }
        if is_recent {
            self.beat_at = Some(Instant::now());
            // Someone leads, so why this sidecar could not is past.
            self.trouble.take_if(|_| !self.leader && beat.lag_ms.is_some());
        }
        self.beat = Some(beat);
    }

    pub fn is_beating(&self) -> bool {
        self.beat_at.is_some_and(|at| at.elapsed() <= SILENCE)
    }

    pub fn trouble(&self) -> Option<String> {
        let leaders =
            self.beat.as_ref().filter(|_| self.is_beating()).and_then(|beat| beat.trouble.clone());
        leaders.or(self.trouble.clone())
    }

    pub fn timeline(&self) -> Option<u32> {
        self.beat.as_ref()?.ledger.timeline()
    }

    pub fn lag(&self) -> Option<Duration> {
        Some(
            Duration::from_millis(self.beat.as_ref()?.lag_ms?)
                .saturating_add(self.beat_at?.elapsed()),
        )
    }
}

/// Covers what decides a key's value, and nothing else. It is stored, so it must not change.
fn fingerprint(route: &Route, database: Option<&Database>) -> String {
    let mut sql = match &route.source {
        Source::Table { table, value, condition } => serde_json::json!([table, value, condition]),
        Source::Query { query, depends_on, .. } => {
            serde_json::json!([
                query,
                depends_on.iter().map(|it| (&it.table, &it.columns)).collect::<Vec<_>>()
            ])
        }
        Source::Client { .. } => serde_json::Value::Null,
    };
    if let Some(session) = database.map(|it| &it.session)
        && (session.time_zone.as_deref() != Some(UTC) || session.date_style != DATE_STYLE)
    {
        sql = serde_json::json!([sql, session.time_zone, session.date_style]);
    }
    sha1_smol::Sha1::from(sql.to_string()).hexdigest()[..16].to_owned()
}
