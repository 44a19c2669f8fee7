//! One route while it runs: its settings, SQL, filter, coverage and counters.
//!
//! Invariant: a route that expects a feed starts out `Uncovered`, so nothing is trusted before
//! the feed has vouched for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};
use std::time::Instant;

use bytes::Bytes;
use parking_lot::RwLock;
use strum::VariantArray;

use super::coverage::{Coverage, Standing};
use super::fingerprint::{
    fingerprint, keys_fingerprint, listing_fingerprint, ownership_fingerprint,
};
use super::ownership::{KeyEvidence, Ownership};
use crate::cache::client_loaded::recent_changes::Recency;
use crate::cache::client_loaded::route_builds::RouteBuilds;
use crate::cache::client_loaded::write::KeyHistory;
use crate::cache::filter::bloom::Filter;
use crate::config::{Changes, RouteConfig, RouteId};
use crate::metrics::RouteMetrics;
use crate::postgres::{Database, Plan};

pub struct Route {
    pub id: RouteId,
    /// What the fleet calls it.
    pub name: String,
    /// In a database with another time zone than UTC, and in one with that.
    fingerprints: [String; 2],
    is_in_utc: AtomicBool,
    /// The same on the sidecars whose filters would also be built from the same tables.
    pub keys_fingerprint: String,
    /// The same on those whose purges would remove the same keys.
    pub ownership_fingerprint: String,
    /// The same on those whose filters need the same changes followed.
    pub listing_fingerprint: String,
    pub config: RouteConfig,
    /// The earlier routes that may take some of its keys.
    pub shadowed_by: Vec<String>,
    wants_feed: bool,
    /// False once its SQL has been seen to read no table that is not ignored.
    pub reads_tables: AtomicBool,
    standing: AtomicU8,
    /// Whether it has been without fault, here or elsewhere in the fleet.
    pub is_admitted: AtomicBool,
    /// Whether it can list its keys, and each that joins them would be named by some change.
    pub can_have_filter: AtomicBool,
    /// Whether the leader follows other `keys` than its own, or none.
    leader_lists_other_keys: AtomicBool,
    /// Whether the feed has stopped for it, while Postgres may be taking writes.
    is_neglected: AtomicBool,
    pub metrics: RouteMetrics,
    pub filter: Filter,
    pub builds: RouteBuilds,
    pub evidence: KeyEvidence,
    /// Or why there is none yet.
    plan: RwLock<Result<Arc<Plan>, Arc<str>>>,
    coverage: AtomicU8,
    /// The local cache's entries count only in the generation that they were made in.
    generation: AtomicU64,
    /// Entries from this generation on can still stand in for a failed load.
    oldest_usable_generation: AtomicU64,
}

/// A key, and the route that it belongs to.
#[derive(Clone)]
pub struct RoutedKey {
    pub route: Arc<Route>,
    pub key: Bytes,
}

impl Route {
    pub fn new(
        id: RouteId,
        config: &RouteConfig,
        shadowed_by: Vec<String>,
        database: Option<&Database>,
    ) -> Self {
        let wants_feed =
            config.wants_feed() && database.is_some_and(|it| it.settings.changes != Changes::Off);
        let coverage = if wants_feed { Coverage::Uncovered } else { Coverage::Unfollowed };
        Self {
            id,
            name: config.name(),
            fingerprints: [false, true].map(|is_in_utc| fingerprint(config, database, is_in_utc)),
            is_in_utc: AtomicBool::new(true),
            keys_fingerprint: keys_fingerprint(config),
            ownership_fingerprint: ownership_fingerprint(config),
            listing_fingerprint: listing_fingerprint(config),
            evidence: KeyEvidence::new(config),
            config: config.clone(),
            shadowed_by,
            wants_feed,
            reads_tables: AtomicBool::new(true),
            standing: AtomicU8::new(Standing::Sound as u8),
            is_admitted: AtomicBool::new(false),
            can_have_filter: AtomicBool::new(config.can_list_keys()),
            leader_lists_other_keys: AtomicBool::new(false),
            is_neglected: AtomicBool::new(false),
            metrics: RouteMetrics::default(),
            filter: Filter::default(),
            builds: RouteBuilds::new(config),
            plan: RwLock::new(Err("Postgres has not been reached yet".into())),
            coverage: AtomicU8::new(coverage as u8),
            generation: AtomicU64::new(0),
            oldest_usable_generation: AtomicU64::new(0),
        }
    }

    /// The same on every sidecar that would load the same values.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprints[usize::from(self.is_in_utc.load(SeqCst))]
    }

    /// Whether it has this one in any time zone of the database's.
    pub fn may_have_fingerprint(&self, fingerprint: &str) -> bool {
        self.fingerprints.iter().any(|it| it == fingerprint)
    }

    pub fn note_time_zone(&self, is_utc: bool) {
        self.is_in_utc.store(is_utc, SeqCst);
    }

    pub fn plan(&self) -> Result<Arc<Plan>, Arc<str>> {
        self.plan.read().clone()
    }

    #[inline]
    pub fn with_plan<T>(&self, read: impl FnOnce(&Plan) -> T) -> Result<T, Arc<str>> {
        self.plan.read().as_deref().map(read).map_err(Arc::clone)
    }

    /// A failure does not replace a plan that has worked.
    pub fn set_plan(&self, plan: Result<Plan, Arc<str>>) {
        if let Ok(plan) = &plan {
            self.evidence.remember_kinds(&self.config, &plan.derivation.kinds);
            self.builds.changes.expect_partial_keys(plan.derivation.may_give_partial_keys);
        }
        let mut current = self.plan.write();
        if plan.is_ok() || current.is_err() {
            *current = plan.map(Arc::new);
        }
    }

    /// For a plan that works, and must not be used.
    pub fn withdraw_plan(&self, why: Arc<str>) {
        *self.plan.write() = Err(why);
    }

    #[inline]
    pub fn coverage(&self) -> Coverage {
        Coverage::VARIANTS[usize::from(self.coverage.load(SeqCst))]
    }

    #[inline]
    pub fn expects_feed(&self) -> bool {
        self.wants_feed && self.reads_tables.load(SeqCst)
    }

    pub fn is_followable(&self) -> bool {
        self.expects_feed() && self.standing() == Standing::Sound
    }

    pub fn standing(&self) -> Standing {
        Standing::VARIANTS[usize::from(self.standing.load(SeqCst))]
    }

    pub fn set_standing(&self, standing: Standing) {
        self.standing.store(standing as u8, SeqCst);
    }

    #[inline]
    pub fn is_neglected(&self) -> bool {
        self.is_neglected.load(SeqCst)
    }

    pub fn set_neglected(&self, is_neglected: bool) {
        self.is_neglected.store(is_neglected, SeqCst);
    }

    /// A reload has dropped it, so it hears of no more changes. Requests under way may still use it.
    pub fn retire(&self) {
        self.set_coverage(Coverage::Uncovered);
        self.forget_local_entries();
        self.filter.doubt();
        self.filter.discard();
    }

    pub fn set_coverage(&self, coverage: Coverage) {
        self.coverage.store(coverage as u8, SeqCst);
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    pub fn oldest_usable_generation(&self) -> u64 {
        self.oldest_usable_generation.load(SeqCst)
    }

    /// Drops all its entries from the local cache.
    pub fn forget_local_entries(&self) {
        self.oldest_usable_generation.fetch_max(self.generation.fetch_add(1, SeqCst) + 1, SeqCst);
    }

    /// Changes may have been missed. Local entries remain only to stand in for a failed load.
    pub fn doubt(&self) {
        self.filter.doubt();
        self.generation.fetch_add(1, SeqCst);
    }

    /// Whether a fill that arrives now may have been built before a change that we know of.
    pub fn history(&self, key: &[u8], now: Instant) -> KeyHistory {
        match self.recency(key, now) {
            Recency::Changed(_) => KeyHistory::Changed,
            Recency::Settling | Recency::Settled => KeyHistory::Unchanged,
        }
    }

    #[inline]
    pub fn recency(&self, key: &[u8], now: Instant) -> Recency {
        match self.coverage() {
            Coverage::Unfollowed => Recency::Settled,
            Coverage::Live | Coverage::Lagging => self.builds.changes.recency(key, now),
            Coverage::Uncovered => Recency::Changed(self.builds.build_timeout),
        }
    }

    #[inline]
    pub fn ownership(&self, key: &[u8]) -> Ownership {
        let judged = self.with_plan(|plan| self.evidence.judge(&plan.codec, key));
        judged.unwrap_or_else(|_| self.evidence.judge_without_plan(key))
    }

    /// Whether snowshed may delete, shorten or hold a key that matches the route.
    #[inline]
    pub fn owns(&self, key: &[u8]) -> bool {
        self.ownership(key) == Ownership::Owned
    }

    /// The same, for a key that holds a value. One in doubt may go stale, which is reported.
    #[inline]
    pub fn owns_stored(&self, key: &[u8]) -> bool {
        let ownership = self.ownership(key);
        if ownership == Ownership::Doubtful && self.expects_feed() {
            self.evidence.note_key_left();
        }
        ownership == Ownership::Owned
    }

    /// A row has this key, so it is the route's even if it holds a separator.
    pub fn note_row(&self, key: &[u8]) {
        let note = |plan: &Plan| {
            if !plan.text_columns.is_empty()
                && self.evidence.judge(&plan.codec, key) == Ownership::Doubtful
            {
                let in_a_column = |at| plan.text_columns.iter().any(|it| it.placeholder == at);
                self.evidence.note_row(&plan.codec, key, in_a_column);
            }
        };
        self.with_plan(note).ok();
    }

    /// Whether its keys have so many spellings, as by case, that applications must be using several.
    pub fn needs_normalizing(&self) -> bool {
        !self.config.kind.is_observed()
            && self.with_plan(|plan| plan.codec.needs_normalizing()).unwrap_or(false)
    }

    /// Whether a placeholder that ignores case has a capital letter in this key.
    pub fn has_ignored_capital(&self, key: &[u8]) -> bool {
        let texts = self.config.key.capture(key).into_iter().flatten();
        texts.zip(&self.config.rules).any(|(text, rule)| {
            rule.ignores_case && String::from_utf8_lossy(text).contains(char::is_uppercase)
        })
    }

    /// Whether "no such row" must allow for every commit made before the read.
    pub fn confirms_absence(&self) -> bool {
        self.coverage() != Coverage::Unfollowed && !self.config.kind.loading().filter_first
    }

    /// `listing` is the fingerprint of what the leader follows for the filter, if it says.
    pub fn note_leaders_listing(&self, listing: Option<&str>) {
        let is_other = listing.is_some_and(|it| it != self.listing_fingerprint);
        if !self.leader_lists_other_keys.swap(is_other, SeqCst) && is_other {
            self.filter.doubt();
        }
    }

    /// The tables behind it, as far as they are known.
    pub fn tables(&self) -> Vec<String> {
        let derived =
            self.with_plan(|plan| plan.derivation.tables().into_iter().map(From::from).collect());
        derived.unwrap_or_else(|_| self.config.declared().into_iter().map(|it| it.table).collect())
    }

    pub fn wants_filter(&self) -> bool {
        self.config.filter.unwrap_or(self.coverage() != Coverage::Unfollowed)
            && self.can_have_filter.load(SeqCst)
            && !self.leader_lists_other_keys.load(SeqCst)
    }

    /// It is scanned only while no change can be missed, so that each key is either in the scan
    /// or added after the new filter was begun.
    pub fn needs_filter_built(&self, is_old: bool) -> bool {
        (is_old || self.filter.soundness() != Some(true) || self.filter.is_overfull())
            && !self.coverage().is_doubtful()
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
}
