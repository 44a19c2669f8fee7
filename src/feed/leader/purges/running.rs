//! The purges that run beside the leader's loop. Invariant: each ends only when it has succeeded,
//! or is abandoned.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::shared_scan::SharedScan;
use super::tracker::PurgeStart;
use crate::cache::{
    Cache, Invalidator, KeyIndex, KeyScanner, Route, RouteTable, RoutedKey, ensure_keys_are_known,
};
use crate::config::RouteId;
use crate::key::PartialKey;
use crate::postgres::{Connection, Database, Error, Purpose};
use crate::problems::Problem;
use crate::redis::Failure;

const RETRY: Duration = Duration::from_millis(500);
/// Time for the fleet to read a heartbeat.
pub const HEARTBEAT_SPREAD: Duration = Duration::from_millis(250);

pub struct RunningPurges {
    purger: Rc<Purger>,
    database: Arc<Database>,
    tasks: BTreeMap<RouteId, JoinHandle<()>>,
    /// It lasts while any purge is waiting on it.
    writers: Weak<Writers>,
}

struct Purger {
    cache: Arc<Cache>,
    index: Rc<KeyIndex>,
    scan: SharedScan,
    database: Arc<Database>,
    has_sought_values: RefCell<BTreeSet<RouteId>>,
}

impl RunningPurges {
    pub fn new(
        invalidator: &Invalidator,
        table: Arc<RouteTable>,
        database: &Arc<Database>,
    ) -> Self {
        let index = Rc::new(KeyIndex::new(KeyScanner { invalidator: invalidator.clone(), table }));
        let (cache, scan) = (invalidator.cache.clone(), SharedScan::new(index.clone()));
        Self {
            purger: Rc::new(Purger {
                cache,
                index,
                scan,
                database: database.clone(),
                has_sought_values: RefCell::default(),
            }),
            database: database.clone(),
            tasks: BTreeMap::new(),
            writers: Weak::new(),
        }
    }

    /// Abandons any that is running for the route.
    pub fn start(&mut self, route: Arc<Route>, start: PurgeStart) {
        let new =
            || Rc::new(Writers { database: self.database.clone(), connection: Mutex::default() });
        let writers = self.writers.upgrade().unwrap_or_else(new);
        self.writers = Rc::downgrade(&writers);
        let (id, purger) = (route.id, self.purger.clone());
        let task = tokio::task::spawn_local(async move {
            let may_use_index = matches!(start, PurgeStart::ForRows(_));
            wait_to_start(&purger, &route, start, writers).await;
            purger.purge_until_done(&route, may_use_index).await;
        });
        if let Some(earlier) = self.tasks.insert(id, task) {
            earlier.abort();
        }
    }

    pub fn index(&self) -> &KeyIndex {
        &self.purger.index
    }

    /// As `KeyIndex::take`. None if the route must be purged instead.
    pub async fn keys_with(
        &self,
        route: &Arc<Route>,
        partials: &[PartialKey],
    ) -> Option<Vec<RoutedKey>> {
        let keys = self.purger.index.take(route, partials).await?;
        // The purge then scans, and so finds these too.
        (!self.purger.has_unsettled_keys(route)).then_some(keys)
    }

    pub fn take_finished(&mut self) -> Vec<RouteId> {
        self.tasks.extract_if(.., |_, task| task.is_finished()).map(|(route, _)| route).collect()
    }
}

impl Drop for RunningPurges {
    fn drop(&mut self) {
        self.tasks.values().for_each(JoinHandle::abort);
    }
}

/// Lists open transactions for any number of purges, over one connection.
struct Writers {
    database: Arc<Database>,
    connection: Mutex<Option<Connection>>,
}

impl Writers {
    async fn of(&self, tables: &[String]) -> Result<Vec<String>, Error> {
        // It is taken out while in use, so that one which fails or is abandoned is dropped.
        let mut kept = self.connection.lock().await;
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => self.database.connect(Purpose::Control).await?,
        };
        let writers =
            connection.writers(&tables.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        *kept = Some(connection);
        Ok(writers)
    }
}

async fn wait_to_start(
    purger: &Purger,
    route: &Arc<Route>,
    start: PurgeStart,
    writers: Rc<Writers>,
) {
    let tables = match start {
        PurgeStart::After(rest) | PurgeStart::ForRows(rest) => return sleep(rest).await,
        PurgeStart::OnceSettled { tables } => tables,
    };
    sleep(HEARTBEAT_SPREAD).await;
    while let Err(error) = outlast_writers(purger, route, &writers, &tables).await {
        if error.is_permanent() {
            let text = format!(
                "a purge cannot wait for open transactions, whose changes may be missed: {error}; let the role read pg_locks"
            );
            return purger.cache.metrics.problems.raise_briefly(Problem::Catalog, "locks", text);
        }
        sleep(RETRY).await;
    }
}

async fn outlast_writers(
    purger: &Purger,
    route: &Arc<Route>,
    writers: &Writers,
    tables: &[String],
) -> Result<(), Error> {
    let mut open = writers.of(tables).await?;
    for look in 0_u64.. {
        if open.is_empty() {
            break;
        }
        if look == 1 {
            // What is stale already need not wait for them.
            purger.purge_until_done(route, false).await;
        }
        sleep(if look == 0 { RETRY / 5 } else { RETRY }).await;
        let later = writers.of(tables).await?;
        open.retain(|writer| later.contains(writer));
    }
    Ok(())
}

impl Purger {
    async fn purge_until_done(&self, route: &Arc<Route>, may_use_index: bool) {
        let name = &route.name;
        while let Err(failure) = self.purge(route, may_use_index).await {
            if !failure.is_outage() {
                let text = format!(
                    "route {name:?}: a purge failed, and will be tried until it succeeds: {failure}; run `snowshed check`"
                );
                self.cache.metrics.problems.raise_briefly(Problem::Redis, name, text);
            }
            sleep(RETRY).await;
        }
        tracing::debug!(route = name, "purged");
    }

    async fn purge(&self, route: &Arc<Route>, may_use_index: bool) -> Result<(), Failure> {
        if route.config.kind.is_observed() {
            // Its keys are only noted, to count those that outlive the change.
            if may_use_index && self.index.is_ready(route.id) {
                self.index.purge(route).await?;
            }
            return Ok(());
        }
        ensure_keys_are_known(route)?;
        if !(may_use_index && !self.has_unsettled_keys(route) && self.index.purge(route).await?) {
            let (left, is_unsettled) = (route.evidence.keys_left(), self.has_unsettled_keys(route));
            self.scan.purge(route).await?;
            if (is_unsettled || route.evidence.keys_left() != left)
                && self.find_separated_values(route).await.unwrap_or(false)
            {
                self.scan.purge(route).await?;
            }
        }
        route.metrics.purges.add(1);
        Ok(())
    }

    /// The keys that a purge has left in doubt may have rows. Gives whether it found any new ones.
    async fn find_separated_values(&self, route: &Route) -> Result<bool, Error> {
        let (Ok(plan), mut has_found) = (route.plan(), false) else { return Ok(false) };
        self.has_sought_values.borrow_mut().insert(route.id);
        for column in &plan.text_columns {
            let connection = self.database.connect(Purpose::Scan).await?;
            let (values, connection) = self
                .database
                .giving_way(None, connection, async |it| it.scan_separated_values(column).await)
                .await?;
            connection.close().await;
            has_found |= route.evidence.note_values(&plan.codec, column.placeholder, &values);
        }

        Ok(has_found)
    }

    /// Whether the index has keys in doubt, and Postgres has yet to be asked if they have rows.
    fn has_unsettled_keys(&self, route: &Route) -> bool {
        if !self.index.has_doubtful_keys(route.id) {
            return false;
        }
        route.evidence.note_key_left();
        route.with_plan(|plan| !plan.text_columns.is_empty()) == Ok(true)
            && !self.has_sought_values.borrow().contains(&route.id)
    }
}
