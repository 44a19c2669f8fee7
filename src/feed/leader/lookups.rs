//! Runs the lookups of one batch after another, on one connection.
//!
//! Invariant: every route waits for them, so one that is slow gets only a small share of the time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::time::timeout_at;

use crate::cache::{Cache, Route};
use crate::config::RouteId;
use crate::postgres::{
    Cell, Connection, Database, Derivation, Error, LONGEST_IDLE, LookupQuery, Purpose, RowChange,
};
use crate::problems::Problem;

/// For all of a batch's lookups. Postgres takes the lead from one who is silent for five seconds.
const LONGEST_LOOKUPS: Duration = Duration::from_secs(2);
/// A lookup that takes this long to fail is given a rest.
const SLOW: Duration = Duration::from_millis(500);
const REST_AFTER_TIMEOUT: Duration = Duration::from_secs(5);
/// So is one that lacks an index and takes this long, for this many times as long.
const SLOW_SCAN: Duration = Duration::from_millis(100);
const REST_AFTER_SCAN: u32 = 20;

pub struct Lookups<'a> {
    cache: &'a Cache,
    database: &'a Database,
    /// With the time of its last use.
    connection: Option<(Connection, Instant)>,
    resting_until: BTreeMap<(RouteId, usize), Instant>,
    deadline: Instant,
}

impl<'a> Lookups<'a> {
    pub fn new(cache: &'a Cache, database: &'a Database) -> Self {
        Self {
            cache,
            database,
            connection: None,
            resting_until: BTreeMap::new(),
            deadline: Instant::now(),
        }
    }

    pub async fn begin_batch(&mut self) {
        if let Some((idle, _)) = self.connection.take_if(|(_, at)| at.elapsed() > LONGEST_IDLE) {
            idle.close().await;
        }
        self.deadline = Instant::now() + LONGEST_LOOKUPS;
    }

    /// As `Connection::look_up`, for rows whose columns are all known. None if it has failed.
    pub async fn run(
        &mut self,
        route: &Route,
        derivation: &Derivation,
        dependency: usize,
        rows: &[RowChange],
    ) -> Option<Vec<Vec<Option<String>>>> {
        let (lookup, began, id) =
            (derivation.lookups.get(&dependency)?, Instant::now(), (route.id, dependency));
        if self.resting_until.get(&id).is_some_and(|until| began < *until) {
            return None;
        }
        let (is_reused, deadline) = (self.connection.is_some(), self.deadline);
        let looking = async {
            match self.look_up(lookup, rows).await {
                // The connection may have been closed, or know a statement from before a migration.
                Err(error)
                    if is_reused && began.elapsed() < SLOW && !matches!(error, Error::Unfit(_)) =>
                {
                    self.look_up(lookup, rows).await
                }
                found => found,
            }
        };
        let too_long =
            |_| Err(Error::unfit("the lookups for one batch of changes took over 2 s together"));
        let (found, took) =
            (timeout_at(deadline.into(), looking).await.unwrap_or_else(too_long), began.elapsed());
        let (rest, cause) = match (&found, lookup.missing_indexes.first()) {
            (_, Some(index)) if took > SLOW_SCAN => {
                (took * REST_AFTER_SCAN, format!("it is slow; run CREATE INDEX ON {index}"))
            }
            (Ok(_), _) => return found.ok(),
            (Err(error), _) => {
                let rest = if took > SLOW { REST_AFTER_TIMEOUT } else { Duration::ZERO };
                (rest, format!("{error}; `snowshed check` finds a missing index or privilege"))
            }
        };
        self.resting_until.insert(id, Instant::now() + rest);
        let (name, table) = (&route.name, &derivation.dependencies[dependency].table);
        let text = format!(
            "route {name:?}: the lookup for {table} failed, so the route is purged instead: {cause}"
        );
        self.cache.metrics.problems.raise_briefly(Problem::Lookup, name, text);
        found.ok()
    }

    async fn look_up(
        &mut self,
        lookup: &LookupQuery,
        rows: &[RowChange],
    ) -> Result<Vec<Vec<Option<String>>>, Error> {
        let column = |at: usize| {
            let texts = rows.iter().map(|row| match &row.columns[at] {
                Cell::Text(text) => str::from_utf8(text).map(Some),
                _ => Ok(None),
            });
            texts.collect()
        };
        let columns = (0..rows.first().map_or(0, |it| it.columns.len())).map(column);
        let columns: Vec<Vec<_>> =
            columns.collect::<Result<_, _>>().map_err(|_| Error::unfit("a column is not UTF-8"))?;
        let mut connection = match self.connection.take() {
            Some((connection, _)) => connection,
            None => self.database.connect(Purpose::Lookup).await?,
        };
        let found = connection.look_up(lookup, &columns).await?;
        self.connection = Some((connection, Instant::now()));
        Ok(found)
    }
}
