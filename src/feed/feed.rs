//! What every thread shares about the feed. Invariant: nothing here does any I/O.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::coverage_tracker::CoverageTracker;
use super::status::FeedStatus;
use super::strict::barrier::BarrierResult;
use super::strict::strict_reads::StrictReads;
use super::view::FeedView;
use crate::cache::{Cache, Coverage, Heard, Route};
use crate::config::Changes;
use crate::postgres::Database;
use crate::redis::Topology;

pub struct Feed {
    pub(super) cache: Arc<Cache>,
    pub(super) topology: Arc<Topology>,
    pub(super) database: Option<Arc<Database>>,
    pub strict_reads: StrictReads,
    pub view: Mutex<FeedView>,
    /// Locked after `view`, if both are.
    pub coverage: Mutex<CoverageTracker>,
    /// Says that there may be no leader.
    pub vacancy: Notify,
    /// Says that a sidecar has asked for a filter.
    pub filter_wanted: Notify,
}

impl Feed {
    pub fn new(
        cache: Arc<Cache>,
        topology: Arc<Topology>,
        database: Option<Arc<Database>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            coverage: Mutex::new(CoverageTracker::new(&cache.routes())),
            view: Mutex::default(),
            strict_reads: StrictReads::default(),
            vacancy: Notify::new(),
            filter_wanted: Notify::new(),
            cache,
            topology,
            database,
        })
    }

    /// None with `changes = "off"`.
    pub fn followed_database(&self) -> Option<&Arc<Database>> {
        self.database.as_ref().filter(|it| it.settings.changes != Changes::Off)
    }

    pub fn status(&self) -> FeedStatus {
        FeedStatus::new(&self.view.lock(), self.coverage.lock().state, Instant::now())
    }

    /// Sets each route's coverage from the last heartbeat and its age.
    pub fn reassess(&self, now: Instant) {
        if let Some(database) = self.followed_database() {
            let view = self.view.lock();
            self.coverage.lock().reassess(&view, &self.cache, database, now);
        }
    }

    /// The present era of Redis, if what it holds for the route reflects every applied position.
    #[inline]
    pub fn vouched_era(&self, route: &Route) -> Option<u64> {
        let era = self.topology.era();
        (route.coverage() == Coverage::Live && self.strict_reads.holds_in(era)).then_some(era)
    }

    /// Whether a strict read that passed the barrier in `era` may still believe Redis.
    #[inline]
    pub fn is_trusted(&self, route: &Route, era: Option<u64>) -> bool {
        era.is_some() && self.vouched_era(route) == era
    }

    /// For a read that has had this outcome at the barrier, if it has been there.
    pub fn heard(&self, route: &Route, barrier: Option<BarrierResult>) -> Heard {
        match barrier {
            // Just after a start, the barrier is about to hold.
            None if route.coverage() == Coverage::Live
                && (self.vouched_era(route).is_some() || self.topology.check().is_ok()) =>
            {
                Heard::NotAsked
            }
            Some(result) if self.is_trusted(route, result.era) => Heard::Everything,
            _ => Heard::Unknown,
        }
    }

    pub fn set_leader(&self, is_leader: bool) {
        let mut view = self.view.lock();
        (view.is_leader, view.trouble, view.unguarded) = (is_leader, None, None);
        (view.reads_abridged, view.has_key_index, view.reads_partial_keys) = (false, false, None);
    }

    pub fn report_trouble(&self, trouble: String) {
        let mut view = self.view.lock();
        if view.trouble.as_ref() != Some(&trouble) {
            tracing::warn!("the feed: {trouble}");
            view.trouble = Some(trouble);
        }
    }

    /// A candidate's trouble stands until someone leads.
    pub fn clear_leaders_trouble(&self) {
        let mut view = self.view.lock();
        if view.is_leader {
            view.trouble = None;
        }
    }
}
