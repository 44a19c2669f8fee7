//! The leader's list of the keys in Redis for each route whose changes may not name them, so that
//! they are found with no scan. Redis reports every write, so it has those of any release or client.
//!
//! Invariant: a route's list is used only if tracking has been unbroken since a scan or a purge of
//! that route began, and nothing has been left out of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::key_list::KeyList;
use super::presence::Presence;
use super::scan::{KeyScanner, companion_of};
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::routes::coverage::Coverage;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::cache::routes::table::RouteTable;
use crate::config::RouteId;
use crate::key::PartialKey;
use crate::problems::Problem;
use crate::redis::{Failure, Outage, Tracked, Tracking};

/// For all routes together.
const MOST_BYTES: usize = 64 << 20;
/// Keys that have expired are looked for whenever a list has doubled, from this size on.
const SMALLEST_PRUNED: usize = 1 << 20;
const PRUNED_AT_ONCE: usize = 512;
/// More than this, of all a route's keys, are purged in the background and hold up no other route.
const MOST_AT_ONCE: usize = 2000;
const LOOK_EVERY: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);

pub struct KeyIndex {
    scanner: KeyScanner,
    presence: Presence,
    wanted: RefCell<BTreeSet<RouteId>>,
    wants_more: Notify,
    period: RefCell<Option<Rc<Period>>>,
}

/// One unbroken stretch of tracking.
struct Period {
    tracking: Tracking,
    era: u64,
    routes: BTreeSet<RouteId>,
    lists: Rc<RefCell<Lists>>,
}

#[derive(Default)]
struct Lists {
    by_route: BTreeMap<RouteId, Listed>,
    databases: BTreeSet<u32>,
    /// Only a purge gives these a list again.
    overflowed: BTreeSet<RouteId>,
    /// Of the keys that have been reported since the lists were last weighed.
    unweighed_bytes: usize,
}

struct Listed {
    keys: KeyList,
    state: ListState,
    bytes_when_pruned: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum ListState {
    /// A scan is adding the keys from before the tracking.
    Filling,
    /// A purge is removing the keys that it lacks, and the route is uncovered until that has ended.
    Purging,
    Complete,
}

impl KeyIndex {
    pub fn new(scanner: KeyScanner) -> Self {
        let (wanted, wants_more, period) = Default::default();
        Self { presence: Presence::new(&scanner.invalidator), scanner, wanted, wants_more, period }
    }

    pub fn want(&self, routes: BTreeSet<RouteId>) {
        if self.wanted.replace(routes) != *self.wanted.borrow() {
            self.wants_more.notify_one();
        }
    }

    pub fn is_wanted(&self, route: RouteId) -> bool {
        self.wanted.borrow().contains(&route)
    }

    pub fn is_ready(&self, route: RouteId) -> bool {
        self.unbroken_period()
            .and_then(|it| it.state(route))
            .is_some_and(|it| it != ListState::Filling)
    }

    /// Whether some of the route's keys in Redis may be the application's own.
    pub fn has_doubtful_keys(&self, route: RouteId) -> bool {
        self.unbroken_period().and_then(|it| it.with(route, |it| it.keys.has_doubtful_keys()))
            == Some(true)
    }

    /// The keys with these parts that Redis holds, or that are being made. None if it cannot tell at
    /// once. The caller must invalidate them, or else give up the index.
    pub async fn take(
        &self,
        route: &Arc<Route>,
        partials: &[PartialKey],
    ) -> Option<Vec<RoutedKey>> {
        let period = self.unbroken_period().filter(|_| self.is_ready(route.id))?;
        let take = async || {
            period.tracking.catch_up().await?;
            let Some(keys) = period.with(route.id, |it| it.take(partials)).flatten() else {
                return Ok(None);
            };
            self.presence.filter(route, keys).await.map(Some)
        };
        let taken: Result<_, Failure> = take().await;
        if taken.is_err() {
            period.lists.borrow_mut().by_route.remove(&route.id);
        }
        taken.ok()?.filter(|_| self.is_current(&period))
    }

    /// Purges the routes by a scan, and lists from then on the keys of those that are wanted.
    pub async fn purge_by_scan(&self, routes: &[Arc<Route>]) -> Result<(), Failure> {
        let indexed: Vec<_> = routes.iter().filter(|it| self.is_wanted(it.id)).collect();
        let period = if indexed.is_empty() { None } else { self.begin_period().await };
        period.iter().for_each(|it| {
            indexed.iter().for_each(|route| it.begin_list(route, ListState::Purging))
        });
        self.scanner.purge_by_scan(routes).await?;
        period.iter().for_each(|it| indexed.iter().for_each(|route| it.complete(route.id)));
        Ok(())
    }

    /// False if the index cannot be trusted, and the route must be scanned.
    pub async fn purge(&self, route: &Arc<Route>) -> Result<bool, Failure> {
        let Some(period) = self.unbroken_period() else { return Ok(false) };
        period.tracking.catch_up().await?;
        let take_all = |it: &mut Listed| {
            let was_complete =
                std::mem::replace(&mut it.state, ListState::Purging) == ListState::Complete;
            (was_complete || route.config.kind.is_observed())
                .then(|| it.keys.take(PartialKey::EVERY_KEY))
        };
        let Some(keys) = period.with(route.id, take_all).flatten() else { return Ok(false) };
        for together in keys.chunks(MOST_AT_ONCE) {
            let present = self.presence.filter(route, together.to_vec()).await?;
            self.scanner.invalidator.invalidate(&present).await?;
        }
        period.complete(route.id);
        Ok(self.is_current(&period))
    }

    /// Keeps the tracking alive, gives each route a list, and prunes the lists. It never returns.
    pub async fn keep_up(&self) {
        loop {
            let Some(period) = self.begin_period().await else {
                timeout(RETRY, self.wants_more.notified()).await.ok();
                continue;
            };
            tokio::select! {
                _ = period.tracking.keep_alive() => drop(self.period.take()),
                () = self.wants_more.notified() => {}
                outcome = self.tend(&period) => sleep(if outcome.is_ok() { Duration::ZERO } else { RETRY }).await,
            }
        }
    }

    async fn tend(&self, period: &Rc<Period>) -> Result<(), Failure> {
        while self.is_current(period) {
            let mut routes: Vec<_> = self.routes(&period.routes).cloned().collect();
            for route in &routes {
                self.prune(period, route).await?;
            }
            // An uncovered route is about to get its list from a purge.
            routes.retain(|it| {
                period.state(it.id).is_none_or(|state| state == ListState::Filling)
                    && it.coverage() != Coverage::Uncovered
                    && !period.lists.borrow().overflowed.contains(&it.id)
            });
            routes.iter().for_each(|route| period.begin_list(route, ListState::Filling));
            let add = |found: RoutedKey| period.lists.borrow_mut().add(found.route.id, &found.key);
            self.scanner.list_by_scan(&routes, add).await?;
            routes
                .iter()
                .filter(|it| period.state(it.id) == Some(ListState::Filling))
                .for_each(|it| period.complete(it.id));
            sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    async fn prune(&self, period: &Period, route: &Arc<Route>) -> Result<(), Failure> {
        let due = |it: &mut Listed| {
            (it.keys.bytes() > SMALLEST_PRUNED.max(it.bytes_when_pruned * 2))
                .then(|| it.keys.snapshot())
        };
        let Some((keys, as_of)) = period.with(route.id, due).flatten() else { return Ok(()) };
        for together in keys.chunks(PRUNED_AT_ONCE) {
            let began = std::time::Instant::now();
            let present = self.presence.filter(route, together.to_vec()).await?;
            let present: BTreeSet<_> = present.into_iter().map(|it| it.key).collect();
            let gone = together.iter().filter(|key| !present.contains(*key));
            period.with(route.id, |it| gone.for_each(|key| it.keys.note_gone(key, as_of)));
            sleep(began.elapsed() * 4).await;
        }
        period.with(route.id, |it| it.bytes_when_pruned = it.keys.bytes());
        Ok(())
    }

    fn routes<'a>(&'a self, ids: &'a BTreeSet<RouteId>) -> impl Iterator<Item = &'a Arc<Route>> {
        ids.iter().filter_map(|id| self.scanner.table.get(*id))
    }

    fn is_current(&self, period: &Rc<Period>) -> bool {
        self.unbroken_period().is_some_and(|it| Rc::ptr_eq(&it, period))
    }

    fn unbroken_period(&self) -> Option<Rc<Period>> {
        let (topology, mut period) =
            (&self.scanner.invalidator.redis.topology, self.period.borrow_mut());
        period.take_if(|it| {
            !it.tracking.is_unbroken()
                || it.era != topology.era()
                || !Outage::now(topology).is_empty()
                || it.routes != *self.wanted.borrow()
        });
        period.clone()
    }

    async fn begin_period(&self) -> Option<Rc<Period>> {
        let routes = self.wanted.borrow().clone();
        if self.unbroken_period().is_some() || routes.is_empty() {
            return self.unbroken_period();
        }
        let Invalidator { cache, redis, .. } = &self.scanner.invalidator;
        let companions: Vec<_> =
            self.routes(&routes).map(|it| cache.keyspace.prefix(companion_of(it))).collect();
        let prefixes = self.routes(&routes).map(|route| route.config.key.prefix());
        let prefixes = prefixes.chain(companions.iter().map(Vec::as_slice)).collect();
        let databases = self.routes(&routes).map(|it| it.config.db).collect();
        let (lists, era) =
            (Rc::new(RefCell::new(Lists { databases, ..Lists::default() })), redis.topology.era());
        let hearer = (cache.clone(), self.scanner.table.clone(), lists.clone());
        let hear =
            move |tracked: Tracked<'_>| hearer.2.borrow_mut().hear(&hearer.0, &hearer.1, tracked);
        match Tracking::open(&redis.topology, prefixes, hear).await {
            Ok(tracking) => {
                _ = self.period.replace(Some(Rc::new(Period { tracking, era, routes, lists })))
            }
            // Nobody can mend the second in a hosted Redis.
            Err(failure) if failure.is_outage() || failure.is_unknown_command() => {}
            Err(failure) => {
                let text = format!(
                    "a change that names no key has all of Redis scanned, because {failure}; allow CLIENT TRACKING for snowshed's user"
                );
                cache.metrics.problems.raise_briefly(Problem::Redis, "index", text);
            }
        }
        self.unbroken_period()
    }
}

impl Period {
    fn with<T>(&self, route: RouteId, work: impl FnOnce(&mut Listed) -> T) -> Option<T> {
        self.lists.borrow_mut().by_route.get_mut(&route).map(work)
    }

    fn state(&self, route: RouteId) -> Option<ListState> {
        self.with(route, |it| it.state)
    }

    fn begin_list(&self, route: &Arc<Route>, state: ListState) {
        let listed = Listed { keys: KeyList::new(route), state, bytes_when_pruned: 0 };
        self.lists.borrow_mut().by_route.insert(route.id, listed);
    }

    fn complete(&self, route: RouteId) {
        self.with(route, |it| it.state = ListState::Complete);
    }
}

impl Lists {
    fn hear(&mut self, cache: &Cache, table: &RouteTable, tracked: Tracked<'_>) {
        let Tracked::Key(name) = tracked else { return };
        let key =
            cache.keyspace.key_of(name).filter(|_| cache.keyspace.is_own(name)).unwrap_or(name);
        // Redis does not say in which database.
        let routes: Vec<_> = self.databases.iter().filter_map(|db| table.find(*db, key)).collect();
        routes.into_iter().for_each(|route| self.add(route.id, key));
    }

    fn add(&mut self, route: RouteId, key: &[u8]) {
        let Some(listed) = self.by_route.get_mut(&route) else { return };
        listed.keys.add(key);
        self.unweighed_bytes += key.len() + 1;
        if self.unweighed_bytes < SMALLEST_PRUNED / 16 {
            return;
        }
        self.unweighed_bytes = 0;
        let sizes = self.by_route.iter().map(|(route, it)| (it.keys.bytes(), *route));
        if sizes.clone().map(|(bytes, _)| bytes).sum::<usize>() > MOST_BYTES
            && let Some((_, largest)) = sizes.max()
        {
            self.by_route.remove(&largest);
            self.overflowed.insert(largest);
        }
    }
}

impl Listed {
    fn take(&mut self, partials: &[PartialKey]) -> Option<Vec<Bytes>> {
        let is_bulk = partials.contains(&PartialKey::EVERY_KEY) && self.keys.len() > MOST_AT_ONCE;
        (!is_bulk).then(|| partials.iter().flat_map(|it| self.keys.take(*it)).collect())
    }
}
