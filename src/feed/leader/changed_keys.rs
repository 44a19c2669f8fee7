//! Turns a batch of changed rows into the keys that they touch.
//!
//! Invariant: it never fails. Where a row's keys cannot be found in time, its route has changed
//! as a whole.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::time::timeout_at;

use crate::cache::{Cache, Route, RouteTable};
use crate::config::{Reach, RouteId};
use crate::postgres::{
    Batch, Change, Connection, Database, Error, LONGEST_IDLE, MOST_KEYS_PER_BATCH, Purpose,
    RowChange, Watch,
};
use crate::problems::Problem;

/// For all of a batch's lookups. Postgres takes the lead from one who is silent for five seconds.
const LONGEST_LOOKUPS: Duration = Duration::from_secs(2);
/// A lookup that takes this long to fail is given a rest, since every route waits for it.
const SLOW: Duration = Duration::from_millis(500);
const REST_AFTER_TIMEOUT: Duration = Duration::from_secs(5);

type Row = Vec<Option<Vec<u8>>>;

pub struct ChangedKeys<'a> {
    cache: &'a Cache,
    routes: &'a RouteTable,
    database: &'a Database,
    /// With the time of its last use.
    connection: Option<(Connection, Instant)>,
    timed_out_at: BTreeMap<(RouteId, usize), Instant>,
}

pub struct Found {
    pub batch: Batch,
    pub has_looked_up: bool,
}

impl<'a> ChangedKeys<'a> {
    pub fn new(cache: &'a Cache, routes: &'a RouteTable, database: &'a Database) -> Self {
        Self { cache, routes, database, connection: None, timed_out_at: BTreeMap::new() }
    }

    pub async fn find(&mut self, rows: Batch<RowChange>, watches: &[Watch]) -> Found {
        if let Some((idle, _)) = self.connection.take_if(|(_, at)| at.elapsed() > LONGEST_IDLE) {
            idle.close().await;
        }
        let mut tables: BTreeMap<_, Vec<Option<Row>>> = BTreeMap::new();
        for RowChange { route, dependency, columns } in rows.changes {
            tables.entry((route, dependency)).or_default().push(columns);
        }
        let (mut changes, mut has_looked_up) = (HashSet::new(), false);
        let deadline = Instant::now() + LONGEST_LOOKUPS;
        for ((id, dependency), rows) in tables {
            let Some(route) = self.routes.get(id) else { continue };
            let reach = route.config.dependencies().swap_remove(dependency).reach;
            let watch = watches.iter().find(|it| (it.route, it.dependency) == (id, dependency));
            let keys = match (rows.into_iter().collect::<Option<Vec<_>>>(), reach) {
                (None, _) | (_, Reach::EveryKey) => None,
                (Some(rows), Reach::Placeholders(held)) => {
                    held_keys(route, &held, &rows, watch.is_some_and(|it| it.spells_key))
                }
                (Some(rows), Reach::Lookup(_)) => {
                    has_looked_up = true;
                    self.joined_keys(route, dependency, &rows, deadline).await
                }
            };
            match keys {
                Some(keys) => changes.extend(keys.into_iter().map(|key| Change::Key(id, key))),
                None => {
                    let keys_stand = (route.plan().ok().zip(watch))
                        .is_some_and(|(plan, watch)| !plan.keys_may_read(&watch.relations));
                    changes.insert(if keys_stand {
                        Change::EveryValue(id)
                    } else {
                        Change::Everything(id)
                    });
                }
            }
        }
        Found { batch: Batch { changes, position: rows.position }, has_looked_up }
    }

    async fn joined_keys(
        &mut self,
        route: &Route,
        dependency: usize,
        rows: &[Row],
        deadline: Instant,
    ) -> Option<Vec<Bytes>> {
        let lookup = (route.id, dependency);
        if self.timed_out_at.get(&lookup).is_some_and(|at| at.elapsed() < REST_AFTER_TIMEOUT) {
            return None;
        }
        let (began, is_reused) = (Instant::now(), self.connection.is_some());
        let looking = async {
            match self.look_up(route, dependency, rows).await {
                // The connection may have been closed, or know a statement from before a migration.
                Err(error)
                    if is_reused && began.elapsed() < SLOW && !matches!(error, Error::Unfit(_)) =>
                {
                    self.look_up(route, dependency, rows).await
                }
                keys => keys,
            }
        };
        let error = match timeout_at(deadline.into(), looking).await {
            Ok(Ok(keys)) => return Some(keys),
            Ok(Err(error)) => error,
            Err(_) => Error::unfit("the lookups for one batch of changes took over 2 s together"),
        };
        if began.elapsed() > SLOW {
            self.timed_out_at.insert(lookup, Instant::now());
        }
        let table = route.config.dependencies().swap_remove(dependency).table;
        let text = format!(
            "route {:?}: the lookup for {table} failed, so the route is purged instead: {error}; `snowshed check` finds a missing index or privilege",
            route.name
        );
        self.cache.metrics.problems.raise_briefly(Problem::Lookup, &route.name, text);
        None
    }

    async fn look_up(
        &mut self,
        route: &Route,
        dependency: usize,
        rows: &[Row],
    ) -> Result<Vec<Bytes>, Error> {
        let plan = route.plan().map_err(|why| Error::unfit(&*why))?;
        let lookup = plan.lookups.get(&dependency).ok_or_else(|| Error::unfit("it has no plan"))?;
        let column = |at: usize| {
            rows.iter().map(|row| row[at].as_deref().map(str::from_utf8).transpose()).collect()
        };
        let columns = (0..rows.first().map_or(0, Vec::len)).map(column);
        let columns: Vec<Vec<_>> =
            columns.collect::<Result<_, _>>().map_err(|_| Error::unfit("a column is not UTF-8"))?;
        let mut connection = match self.connection.take() {
            Some((connection, _)) => connection,
            None => self.database.connect(Purpose::Lookup).await?,
        };
        let keys = connection.look_up(lookup, &plan.codec, &columns).await?;
        self.connection = Some((connection, Instant::now()));
        Ok(keys)
    }
}

/// The keys of rows whose columns hold the placeholders at the positions `held`.
fn held_keys(route: &Route, held: &[usize], rows: &[Row], spells_key: bool) -> Option<Vec<Bytes>> {
    let mut keys = Vec::with_capacity(rows.len());
    // A row with a NULL in one of them has no key.
    let rows =
        rows.iter().filter_map(|row| row.iter().map(Option::as_deref).collect::<Option<Vec<_>>>());
    let Ok(plan) = route.plan() else {
        let spelt = |row: Vec<&[u8]>| {
            let mut key = Vec::new();
            route.config.key.render(&row, &mut key);
            key.into()
        };
        return spells_key.then(|| rows.map(spelt).collect());
    };
    let mut placeholders = vec![None; route.config.rules.len()];
    for row in rows {
        held.iter().zip(row).for_each(|(at, value)| placeholders[*at] = Some(value));
        plan.codec.keys_of(&placeholders, |key| keys.push(Bytes::copy_from_slice(key))).ok()?;
        if keys.len() > MOST_KEYS_PER_BATCH {
            return None;
        }
    }
    Some(keys)
}
