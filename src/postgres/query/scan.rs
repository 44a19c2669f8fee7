//! Lists a route's keys. Invariant: rows are streamed, so memory does not grow with the table.

use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use sqlx::AssertSqlSafe;

use super::key_rows::visit_keys;
use super::plan::Plan;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// A scan goes ahead out of turn after this long, in case the one before it has frozen.
const LONGEST_QUEUE: Duration = Duration::from_secs(120);
const KEYS_BETWEEN_YIELDS: u64 = 2048;
const KEYS_PER_FETCH: u64 = 4096;

impl Plan {
    fn keys_per_row(&self) -> u64 {
        self.keys.as_ref().map_or(1, |keys| keys.columns.keys_per_row)
    }

    fn keys_sql(&self) -> Result<&str, Error> {
        self.keys
            .as_ref()
            .map(|keys| &*keys.sql)
            .ok_or_else(|| Error::unfit("the route cannot list its keys; give it `keys`"))
    }
}

impl Connection {
    /// Waits until no other sidecar is scanning. The turn lasts as long as the connection.
    pub async fn wait_for_turn(&mut self, names: &Names) -> Result<(), Error> {
        let (lock, began) = (format!("{} scan", names.slot), Instant::now());
        while !self.is_pooled() && !self.try_lock(&lock).await? && began.elapsed() < LONGEST_QUEUE {
            let pause = Duration::from_millis(20).max(began.elapsed() / 20);
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    pub async fn count_keys(&mut self, plan: &Plan) -> Result<u64, Error> {
        let count = format!("(select count(*) from ({}) as counted)", plan.keys_sql()?);
        Ok(self.value::<u64>(&count, &[]).await? * plan.keys_per_row())
    }

    /// Hands `visit` every key, as fast as Postgres sends them.
    pub async fn scan_keys(
        &mut self,
        plan: &Plan,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        let query = sqlx::query(AssertSqlSafe(plan.keys_sql()?));
        let keys_per_row = plan.keys_per_row();
        let scanning = async |inner: &mut sqlx::PgConnection| {
            let mut rows = query.fetch(inner);
            let mut count = 0_u64;
            while let Some(row) = rows.try_next().await? {
                let before = count / KEYS_BETWEEN_YIELDS;
                // A row that no key can spell is one that no client can ask for.
                visit_keys(&row, &plan.codec, &mut visit).ok();
                count += keys_per_row;
                if count / KEYS_BETWEEN_YIELDS > before {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        };
        self.in_session(scanning).await?;
        self.ensure_meant_server()
    }

    /// For a slow reader: Postgres sets the keys aside, and so holds no lock or snapshot.
    pub async fn open_keys(&mut self, plan: &Plan) -> Result<(), Error> {
        let declare = format!("declare keys no scroll cursor with hold for {}", plan.keys_sql()?);
        // Only an open transaction keeps a pooler on one server.
        self.execute(&format!("{}{declare}", self.mode.prelude())).await
    }

    /// Whether the role may run the query that lists the keys.
    pub async fn try_keys(&mut self, plan: &Plan) -> Result<(), Error> {
        let Ok(keys) = plan.keys_sql() else { return Ok(()) };
        self.value::<bool>(&format!("exists (select from ({keys}) as listed limit 0)"), &[])
            .await
            .map(drop)
    }

    /// The next of the opened keys, or nothing at their end.
    pub async fn next_keys(&mut self, plan: &Plan) -> Result<Option<Vec<Vec<u8>>>, Error> {
        let fetch = format!("fetch {} from keys", KEYS_PER_FETCH / plan.keys_per_row());
        let fetching = sqlx::raw_sql(AssertSqlSafe(fetch)).fetch_all(&mut self.inner);
        let (rows, mut keys) =
            (tokio::time::timeout(self.timeout_limit, fetching).await??, Vec::new());
        for row in &rows {
            visit_keys(row, &plan.codec, |key| keys.push(key.to_vec())).ok();
        }
        Ok((!rows.is_empty()).then_some(keys))
    }
}
