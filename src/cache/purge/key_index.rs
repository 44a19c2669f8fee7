//! The leader's list of the keys in Redis for each route that ordinary writes purge, so that such
//! a purge needs no scan. Redis reports every write, so it has those of any release or client.
//!
//! Invariant: a route's list is used only if tracking has been unbroken since a purge of that
//! route began, and nothing has been left out of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::scan::{KeyScanner, companion_of};
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::cache::routes::table::RouteTable;
use crate::config::RouteId;
use crate::problems::Problem;
use crate::redis::{CALLS_AT_ONCE, Companion, Failure, Outage, Tracked, Tracking};

/// For each route. Past this, a scan is not much dearer than the deletes.
const MOST_BYTES: usize = 8 << 20;
const KEY_OVERHEAD: usize = 64;

pub struct KeyIndex {
    scanner: KeyScanner,
    period: RefCell<Option<Rc<Period>>>,
}

/// One unbroken stretch of tracking.
struct Period {
    tracking: Tracking,
    era: u64,
    lists: Rc<Lists>,
}

/// A route has none until a purge has begun, or once it has overflowed.
type Lists = RefCell<BTreeMap<RouteId, Written>>;

/// The keys that Redis has reported since the route's last purge began.
#[derive(Default)]
struct Written {
    values: HashSet<Bytes>,
    /// Those whose lease or build record it was.
    companions: HashSet<Bytes>,
    bytes: usize,
    /// Whether that purge has ended, so that Redis has no other key of the route's.
    is_complete: bool,
}

impl KeyIndex {
    pub fn new(scanner: KeyScanner) -> Self {
        Self { scanner, period: RefCell::default() }
    }

    /// Purges the routes by a scan, and lists from then on the keys of those that have an index.
    pub async fn purge_by_scan(&self, routes: &[Arc<Route>]) -> Result<(), Failure> {
        let indexed = || routes.iter().filter(|route| route.config.is_purged_by_writes());
        let period = if indexed().next().is_some() { self.begin_period().await } else { None };
        for (period, route) in period.iter().cycle().zip(indexed()) {
            period.lists.borrow_mut().insert(route.id, Written::default());
        }
        self.scanner.purge_by_scan(routes).await?;
        period.iter().cycle().zip(indexed()).for_each(|(period, route)| period.complete(route));
        Ok(())
    }

    /// False if the index cannot be trusted, and the route must be scanned.
    pub async fn purge(&self, route: &Arc<Route>) -> Result<bool, Failure> {
        let (scanner, routes) = (&self.scanner, std::slice::from_ref(route));
        let Some(period) = self.unbroken_period() else { return Ok(false) };
        period.tracking.catch_up().await?;
        let earlier = period.lists.borrow_mut().insert(route.id, Written::default());
        let Some(Written { mut values, companions, .. }) = earlier.filter(|it| it.is_complete)
        else {
            return Ok(false);
        };
        let open = companions.into_iter().filter_map(|key| scanner.routed(routes, key));
        scanner.invalidator.end_fills(self.still_open(open.collect()).await?).await?;
        // A fill may have landed before its lease was taken away.
        period.tracking.catch_up().await?;
        match period.lists.borrow_mut().get_mut(&route.id) {
            Some(later) => values.extend(later.values.drain()),
            None => return Ok(false),
        }
        scanner.invalidator.remove_values(&scanner.values_among(routes, values)).await?;
        period.complete(route);
        Ok(self.unbroken_period().is_some_and(|now| Rc::ptr_eq(&now, &period)))
    }

    /// Ending a build writes its record, so one that has expired would be listed for ever.
    async fn still_open(&self, keys: Vec<RoutedKey>) -> Result<Vec<RoutedKey>, Failure> {
        let Invalidator { cache, redis, .. } = &self.scanner.invalidator;
        let is_open = async |it: &RoutedKey| {
            let record = cache.keyspace.beside(Companion::BuildRecord, &it.key);
            let exists = redis.in_db(it.route.config.db).call(&[b"EXISTS", &record]).await?;
            Ok::<_, Failure>((exists.integer() == Some(1)).then(|| it.clone()))
        };
        let (built, mut open): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|it| it.route.config.kind.is_guarded());
        for together in built.chunks(CALLS_AT_ONCE) {
            open.extend(try_join_all(together.iter().map(is_open)).await?.into_iter().flatten());
        }
        Ok(open)
    }

    fn unbroken_period(&self) -> Option<Rc<Period>> {
        let (topology, mut period) =
            (&self.scanner.invalidator.redis.topology, self.period.borrow_mut());
        period.take_if(|it| {
            !it.tracking.is_unbroken()
                || it.era != topology.era()
                || !Outage::now(topology).is_empty()
        });
        period.clone()
    }

    async fn begin_period(&self) -> Option<Rc<Period>> {
        if let Some(period) = self.unbroken_period() {
            return Some(period);
        }
        let Invalidator { cache, redis, .. } = &self.scanner.invalidator;
        let indexed =
            || self.scanner.table.iter().filter(|route| route.config.is_purged_by_writes());
        let companions: Vec<_> =
            indexed().map(|it| cache.keyspace.prefix(companion_of(it))).collect();
        let prefixes = indexed().map(|route| route.config.key.prefix());
        let prefixes = prefixes.chain(companions.iter().map(Vec::as_slice)).collect();
        let (lists, era) = (Rc::<Lists>::default(), redis.topology.era());
        let hearer = (cache.clone(), self.scanner.table.clone(), lists.clone());
        let hear = move |tracked: Tracked<'_>| note(&hearer.0, &hearer.1, &hearer.2, tracked);
        match Tracking::open(&redis.topology, prefixes, hear).await {
            Ok(tracking) => {
                self.period.replace(Some(Rc::new(Period { tracking, era, lists })));
            }
            Err(failure) if failure.is_outage() => {}
            // Nobody can mend that in a hosted Redis.
            Err(failure) if failure.is_unknown_command() => {}
            Err(failure) => {
                let text = format!(
                    "each purge scans all of Redis, because {failure}; allow CLIENT TRACKING for snowshed's user"
                );
                cache.metrics.problems.raise_briefly(Problem::Redis, "index", text);
            }
        }
        self.unbroken_period()
    }

    /// An idle connection may be closed by Redis, or forgotten on the way.
    pub async fn keep_alive(&self) {
        if let Some(period) = self.unbroken_period() {
            period.tracking.keep_alive().await.ok();
            self.period.borrow_mut().take_if(|it| Rc::ptr_eq(it, &period));
        }
    }
}

impl Period {
    fn complete(&self, route: &Route) {
        if let Some(written) = self.lists.borrow_mut().get_mut(&route.id) {
            written.is_complete = true;
        }
    }
}

fn note(cache: &Cache, table: &RouteTable, lists: &Lists, tracked: Tracked<'_>) {
    let Tracked::Key(name) = tracked else { return };
    let beside = cache.keyspace.key_of(name).filter(|_| cache.keyspace.is_own(name));
    let key = beside.unwrap_or(name);
    lists.borrow_mut().retain(|route, written| {
        let keys = if beside.is_some() { &mut written.companions } else { &mut written.values };
        if table.get(*route).is_some_and(|it| it.config.key.matches(key)) && !keys.contains(key) {
            keys.insert(Bytes::copy_from_slice(key));
            written.bytes += key.len() + KEY_OVERHEAD;
        }
        written.bytes <= MOST_BYTES
    });
}
