//! Lists a route's keys. Invariant: rows are streamed, so memory does not grow with the table.

use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use smallvec::SmallVec;
use sqlx::{AssertSqlSafe, Row as _};

use super::{Connection, Error, Names, Plan};
use crate::route::Template;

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
        while !self.try_lock(&lock).await? && began.elapsed() < LONGEST_QUEUE {
            let pause = Duration::from_millis(20).max(began.elapsed() / 20);
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    pub async fn count_keys(&mut self, plan: &Plan) -> Result<u64, Error> {
        self.value(&format!("(select count(*) from ({}) as counted)", plan.keys_sql()?), &[]).await
    }

    /// Hands `visit` every key. Rows with a NULL in a key column have none.
    pub async fn scan_keys(
        &mut self,
        plan: &Plan,
        template: &Template,
        mut visit: impl AsyncFnMut(&[u8]),
    ) -> Result<(), Error> {
        let mut rows = sqlx::query(AssertSqlSafe(plan.keys_sql()?)).fetch(&mut self.inner);
        let scanning = async {
            let (mut key, mut count) = (Vec::new(), 0_u64);
            while let Some(row) = rows.try_next().await? {
                let values = (0..row.len()).map(|at| row.try_get_raw(at).ok()?.as_bytes().ok());
                if let Some(values) = values.collect::<Option<SmallVec<[_; 4]>>>() {
                    key.clear();
                    template.render(values, &mut key);
                    visit(&key).await;
                }
                count += 1;
                if count % ROWS_BETWEEN_YIELDS == 0 {
                    tokio::task::yield_now().await;
                }
            }
            Ok(())
        };
        tokio::time::timeout(self.patience, scanning).await?
    }
}
