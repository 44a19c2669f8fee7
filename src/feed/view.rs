//! What this sidecar has heard of the feed, and seen for itself in the catalog.
//!
//! Invariant: a heartbeat that was read from a backlog does not count as a sign of life.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::stream::format::{EntryId, Heartbeat, RouteEpoch};
use crate::cache::Route;

/// After this long with no heartbeat, there may be no leader.
pub const SILENCE: Duration = Duration::from_secs(1);
const MOST_WANTED_FILTERS: usize = 1024;

#[derive(Default)]
pub struct FeedView {
    pub beat: Option<Heartbeat>,
    beat_at: Option<Instant>,
    /// The Postgres server that the heartbeats name, and since when they have.
    pub server: Option<(String, Instant)>,
    pub is_leader: bool,
    /// Why this sidecar last failed to lead.
    pub trouble: Option<String>,
    /// The last entry that has been applied.
    pub cursor: Option<EntryId>,
    /// The latest request for the lead, and when it was heard.
    pub bid: Option<(BTreeMap<String, String>, Instant)>,
    /// The filters that have lately been asked for, and when.
    pub wanted_filters: BTreeMap<String, Instant>,
    /// The guarded routes that some member does not guard, once this leader has looked.
    pub unguarded: Option<BTreeSet<String>>,
    /// Whether this leader has seen that every member can read an abridged heartbeat.
    pub reads_abridged: bool,
    /// Whether this leader has a use for partial keys, and whether it has seen that every member reads them.
    pub has_key_index: bool,
    pub reads_partial_keys: Option<bool>,
    pub retained_wal: Option<u64>,
    /// What the last look at the catalog found wrong.
    pub warnings: Vec<String>,
}

impl FeedView {
    /// `is_recent` is false for one that was read from a backlog.
    pub fn hear(&mut self, beat: Heartbeat, is_recent: bool, now: Instant) {
        if self.server.as_ref().map(|(id, _)| id) != beat.server.as_ref() {
            self.server = beat.server.clone().map(|id| (id, now));
        }
        if is_recent {
            self.beat_at = Some(now);
            // Someone leads, so why this sidecar could not no longer matters.
            self.trouble.take_if(|_| !self.is_leader && beat.lag_ms.is_some());
        }
        self.beat = Some(beat);
    }

    pub fn hear_filter_request(&mut self, name: String, now: Instant) {
        self.wanted_filters.retain(|_, at| now - *at < SILENCE * 5);
        if self.wanted_filters.len() < MOST_WANTED_FILTERS && name.len() <= 64 {
            self.wanted_filters.insert(name, now);
        }
    }

    pub fn is_beating(&self, now: Instant) -> bool {
        self.beat_at.is_some_and(|at| now - at <= SILENCE)
    }

    /// The leader's if it has any, or else our own.
    pub fn trouble(&self, now: Instant) -> Option<String> {
        let leaders = self
            .beat
            .as_ref()
            .filter(|_| self.is_beating(now))
            .and_then(|beat| beat.trouble.clone());
        leaders.or(self.trouble.clone())
    }

    pub fn timeline(&self) -> Option<u32> {
        self.beat.as_ref()?.state.timeline()
    }

    /// Whether the leader's positions are those of this server.
    pub fn follows(&self, server: &str) -> bool {
        self.server.as_ref().is_some_and(|(id, _)| id == server)
    }

    pub fn lag(&self, now: Instant) -> Option<Duration> {
        Some(Duration::from_millis(self.beat.as_ref()?.lag_ms?).saturating_add(now - self.beat_at?))
    }

    /// The route's epoch in the last heartbeat, if the leader has the same SQL for it.
    pub fn epoch(&self, route: &Route) -> Option<&RouteEpoch> {
        self.beat.as_ref()?.state.epoch(route)
    }
}
