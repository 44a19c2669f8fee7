//! Lists a route's keys. Invariant: rows are streamed, so memory does not grow with the table.

use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use smallvec::SmallVec;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, Row as _};

use super::plan::Plan;
use crate::key::Template;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// A scan goes ahead out of turn after this long, in case the one before it has frozen.
const LONGEST_QUEUE: Duration = Duration::from_secs(120);
const ROWS_BETWEEN_YIELDS: u64 = 2048;

impl Plan {
    fn keys_sql(&self) -> Result<&str, Error> {
        self.keys
            .as_deref()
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
        self.value(&format!("(select count(*) from ({}) as counted)", plan.keys_sql()?), &[]).await
    }

    /// Hands `visit` every key, as fast as Postgres sends them.
    pub async fn scan_keys(
        &mut self,
        plan: &Plan,
        template: &Template,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), Error> {
        let query = sqlx::query(AssertSqlSafe(plan.keys_sql()?));
        let scanning = async |inner: &mut sqlx::PgConnection| {
            let mut rows = query.fetch(inner);
            let (mut key, mut count) = (Vec::new(), 0_u64);
            while let Some(row) = rows.try_next().await? {
                if render(&row, template, &mut key) {
                    visit(&key);
                }
                count += 1;
                if count % ROWS_BETWEEN_YIELDS == 0 {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        };
        self.in_session(scanning).await?;
        self.identity.ensure_primary()
    }

    /// For a slow reader: Postgres sets the keys aside, and so holds no lock or snapshot.
    pub async fn open_keys(&mut self, plan: &Plan) -> Result<(), Error> {
        let declare = format!("declare keys no scroll cursor with hold for {}", plan.keys_sql()?);
        // Only an open transaction keeps a pooler on one server.
        self.execute(&(self.begin.clone().unwrap_or_default() + &declare)).await
    }

    /// Whether the role may run the query that lists the keys.
    pub async fn try_keys(&mut self, plan: &Plan) -> Result<(), Error> {
        let Some(keys) = &plan.keys else { return Ok(()) };
        self.value::<bool>(&format!("exists (select from ({keys}) as listed limit 0)"), &[])
            .await
            .map(drop)
    }

    /// The next of the opened keys, or nothing at their end.
    pub async fn next_keys(&mut self, template: &Template) -> Result<Option<Vec<Vec<u8>>>, Error> {
        let rows = tokio::time::timeout(
            self.timeout_limit,
            sqlx::raw_sql("fetch 4096 from keys").fetch_all(&mut self.inner),
        )
        .await??;
        let key = |row: &PgRow| {
            let mut key = Vec::new();
            render(row, template, &mut key).then_some(key)
        };
        Ok((!rows.is_empty()).then(|| rows.iter().filter_map(key).collect()))
    }
}

/// False for a row with a NULL in a key column, which has no key.
fn render(row: &PgRow, template: &Template, key: &mut Vec<u8>) -> bool {
    let values = (0..row.len()).map(|at| row.try_get_raw(at).ok()?.as_bytes().ok());
    key.clear();
    values
        .collect::<Option<SmallVec<[_; 4]>>>()
        .map(|values| template.render(values, key))
        .is_some()
}
