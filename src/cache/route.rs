//! What is known about one route while running.
//!
//! Invariant: a route that expects a feed starts out `Uncovered`, so nothing is trusted before
//! the feed has vouched for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::RwLock;

use super::filter::Filter;
use crate::config::{self, Changes};
use crate::postgres::Plan;

/// How long anything is kept that nobody can vouch for.
pub(super) const BRIEFLY: Duration = Duration::from_secs(1);

/// How far the feed vouches for a route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    /// No feed is expected. The route lives on TTLs and deletes.
    Unfollowed,
    /// Changes may pass unseen, for good.
    Uncovered,
    /// Changes will be seen, but late.
    Lagging,
    Live,
}

impl Coverage {
    const ALL: [Self; 4] = [Self::Unfollowed, Self::Uncovered, Self::Lagging, Self::Live];

    pub fn is_doubtful(self) -> bool {
        matches!(self, Self::Uncovered | Self::Lagging)
    }

    pub fn name(self) -> &'static str {
        ["unfollowed", "uncovered", "lagging", "live"][self as usize]
    }
}

pub struct RouteState {
    pub config: config::Route,
    pub(super) filter: Filter,
    /// Or why there is none yet.
    plan: RwLock<Result<Arc<Plan>, Arc<str>>>,
    coverage: AtomicU8,
}

impl RouteState {
    pub(super) fn new(config: &config::Route, postgres: Option<&config::Postgres>) -> Self {
        let has_feed = postgres.is_some_and(|postgres| postgres.changes != Changes::Off);
        let expects_feed = has_feed && !config.dependencies().is_empty();
        let coverage = if expects_feed { Coverage::Uncovered } else { Coverage::Unfollowed };
        Self {
            config: config.clone(),
            filter: Filter::default(),
            plan: RwLock::new(Err("Postgres has not been reached yet".into())),
            coverage: AtomicU8::new(coverage as u8),
        }
    }

    pub fn plan(&self) -> Result<Arc<Plan>, Arc<str>> {
        self.plan.read().clone()
    }

    #[inline]
    pub(super) fn with_plan<T>(&self, read: impl FnOnce(&Plan) -> T) -> Result<T, Arc<str>> {
        self.plan.read().as_deref().map(read).map_err(Arc::clone)
    }

    /// A failure does not replace a plan that has worked.
    pub fn set_plan(&self, plan: Result<Plan, Arc<str>>) {
        let mut current = self.plan.write();
        if plan.is_ok() || current.is_err() {
            *current = plan.map(Arc::new);
        }
    }

    #[inline]
    pub fn coverage(&self) -> Coverage {
        Coverage::ALL[usize::from(self.coverage.load(SeqCst))]
    }

    pub fn set_coverage(&self, coverage: Coverage) {
        self.coverage.store(coverage as u8, SeqCst);
    }

    pub(super) fn wants_filter(&self) -> bool {
        self.config.filter.unwrap_or(self.coverage() != Coverage::Unfollowed)
    }

    /// `off`, `building`, `ready` or `suspect`.
    pub fn filter_state(&self) -> &'static str {
        match self.filter.soundness() {
            _ if !self.wants_filter() => "off",
            None => "building",
            Some(true) if !self.coverage().is_doubtful() => "ready",
            Some(_) => "suspect",
        }
    }

    pub fn filter_bytes(&self) -> usize {
        self.filter.bytes()
    }
}
