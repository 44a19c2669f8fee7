//! What every thread shares about the routes. Invariant: nothing here does any I/O.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use super::RoutedKey;
use super::access::read_access::AcceptedLogins;
use super::client_loaded::owed_deletes::OwedDeletes;
use super::client_loaded::shared_look::SharedLook;
use super::client_loaded::suspects::Suspects;
use super::hot_keys::read_sample::ReadSample;
use super::hot_keys::top_keys::TopKeys;
use super::lease::waiters::LeaseWaiters;
use super::load::queue::LoadQueue;
use super::local::local_cache::LocalCache;
use super::read::answer::LoadResult;
use super::read::singleflight::Singleflight;
use super::read::slow_reads::SlowReads;
use super::routes::coverage::Coverage;
use super::routes::route::Route;
use super::routes::table::RouteTable;
use crate::config::Config;
use crate::key::PartialKey;
use crate::metrics::Metrics;
use crate::postgres::Database;
use crate::problems::Problem;
use crate::redis::{Failure, Keyspace};

pub struct Cache {
    routes: watch::Sender<Arc<RouteTable>>,
    pub keyspace: Keyspace,
    pub metrics: Arc<Metrics>,
    pub logins: AcceptedLogins,
    pub loads: LoadQueue,
    pub max_lag: Duration,
    pub singleflight: Arc<Singleflight<LoadResult>>,
    pub looks: Arc<Singleflight<SharedLook>>,
    pub owed_deletes: OwedDeletes,
    pub suspects: Suspects,
    pub local: LocalCache,
    pub top_keys: TopKeys,
    pub read_sample: ReadSample,
    pub slow_reads: SlowReads,
    pub lease_waiters: LeaseWaiters,
    /// Asks for the routes to be planned again, as the schema may have changed.
    pub replan: Notify,
}

impl Cache {
    pub fn new(config: &Config, database: Option<&Database>, metrics: Arc<Metrics>) -> Arc<Self> {
        let routes = RouteTable::new(&config.namespace, &config.routes, database);
        let slow_reads = SlowReads::default();
        slow_reads.set_threshold(config.slow_read);
        Arc::new(Self {
            routes: watch::Sender::new(Arc::new(routes)),
            keyspace: Keyspace::new(&config.namespace),
            logins: AcceptedLogins::default(),
            loads: LoadQueue::new(config),
            max_lag: config.postgres.as_ref().map_or(Duration::ZERO, |it| it.max_lag),
            singleflight: Arc::default(),
            looks: Arc::default(),
            owed_deletes: OwedDeletes::default(),
            suspects: Suspects::default(),
            local: LocalCache::new(config.memory),
            top_keys: TopKeys::default(),
            read_sample: ReadSample::default(),
            slow_reads,
            lease_waiters: LeaseWaiters::default(),
            replan: Notify::new(),
            metrics,
        })
    }

    /// The present table. A reload may replace it at any `await`.
    pub fn routes(&self) -> Arc<RouteTable> {
        self.routes.borrow().clone()
    }

    pub fn watch_routes(&self) -> watch::Receiver<Arc<RouteTable>> {
        self.routes.subscribe()
    }

    /// Returns once some route meets the condition.
    pub async fn wait_for_route(&self, is_wanted: impl Fn(&Route) -> bool) {
        self.watch_routes().wait_for(|table| table.iter().any(|it| is_wanted(it))).await.ok();
    }

    pub fn replace_routes(&self, table: Arc<RouteTable>) {
        if table.local_prefixes() != self.routes().local_prefixes() {
            self.local.restart_tracking(false);
        }
        let old = self.routes.send_replace(table.clone());
        old.iter().filter(|it| table.get(it.id).is_none()).for_each(|it| it.retire());
    }

    /// A key's row may have changed or appeared.
    pub fn forget(&self, route: &Arc<Route>, key: &[u8], now: Instant) {
        route.note_row(key);
        if route.config.kind.is_guarded() {
            if route.builds.changes.note(key, Duration::ZERO, now) {
                self.owed_deletes
                    .add(&RoutedKey { route: route.clone(), key: key.to_vec().into() });
            }
            route.builds.holds.note_change(key, now);
        }
        if route.config.client().is_some() {
            route.builds.rebuilds.note_change(Some(key), now);
        }
        route.filter.add(key);
        self.local.forget(route, key);
    }

    /// Any key with these parts may have changed, whether or not Redis had it.
    pub fn forget_partial(&self, route: &Route, partial: PartialKey, now: Instant) {
        if route.config.kind.is_guarded() {
            route.builds.changes.note_partial(partial, Duration::ZERO, now);
        }
        route.builds.rebuilds.note_change(None, now);
        route.forget_local_entries();
    }

    /// For a guarded route that has just heard a heartbeat.
    pub fn undo_overtaken_writes(&self, route: &Arc<Route>, now: Instant) {
        for key in route.builds.changes.take_overtaken(now) {
            self.owed_deletes.add(&RoutedKey { route: route.clone(), key: key.into() });
        }
    }

    /// The same for a key that a client wrote, which may have no row.
    pub fn forget_written(&self, route: &Route, key: &[u8]) {
        // If the feed is live it will name the key, should there be such a row.
        let is_needed_for_long =
            route.coverage() != Coverage::Live || route.config.kind.loading().filter_first;
        // An application that builds values stores them for missing rows too.
        if route.config.kind.is_sql() || route.coverage() == Coverage::Unfollowed {
            route.filter.add_written(key, is_needed_for_long);
        }
        self.local.forget(route, key);
    }

    /// Names the routes that have lately left a key alone, for a doubt about whose it is.
    pub fn report_keys_left(&self) {
        for route in self.routes().iter().filter(|it| it.evidence.take_key_left()) {
            let text = format!(
                "route {:?}: some keys that match it may be the application's own, as a part holds a separator or the value has another type, so they are left alone and can go stale; if they are the route's, allow them with `pattern` in `params` or with `type`, and if not, list them in `except`",
                route.name
            );
            self.metrics.problems.raise_briefly(Problem::Keys, &route.name, text);
        }
    }

    /// Reports that Redis refused one of our own commands. An outage is reported where it is
    /// noticed.
    pub fn report_refusal(&self, failure: &Failure) {
        let text = match failure {
            _ if failure.is_unavailable() || failure.is_split_slot() => return,
            Failure::Error(said) if said.starts_with("OOM") => {
                "Redis is full, so loaded keys are not stored; raise its maxmemory, or let it evict"
                    .into()
            }
            _ => format!(
                "one of snowshed's own commands failed, so keys may go unfilled: {failure}; run `snowshed check`"
            ),
        };
        self.metrics.problems.raise_briefly(Problem::Redis, "commands", text);
    }
}
