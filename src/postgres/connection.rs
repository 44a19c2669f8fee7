//! One connection. Invariant: no call waits without a limit, and after an error that is not
//! Postgres's own word the connection must be dropped.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, Connection as _, PgConnection};
use tokio::time::timeout;

use super::Error;

pub struct Connection {
    pub(super) inner: PgConnection,
    pub(super) patience: Duration,
    /// What opens each load's transaction, behind a pooler.
    pub(super) begin: Option<String>,
}

impl Connection {
    /// Runs statements that take no parameters.
    pub async fn execute(&mut self, sql: &str) -> Result<(), Error> {
        timeout(self.patience, sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.inner))
            .await??;
        Ok(())
    }

    /// A query's rows, by column name. Parameters are text.
    pub(super) async fn rows<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<T>, Error> {
        let sql = format!("select coalesce(json_agg(found), '[]')::text from ({sql}) found");
        let query = parameters
            .iter()
            .fold(sqlx::query_scalar(AssertSqlSafe(sql)), |query, each| query.bind(*each));
        let json: String = timeout(self.patience, query.fetch_one(&mut self.inner)).await??;
        serde_json::from_str(&json)
            .map_err(|error| Error::unfit(format!("an unexpected answer from Postgres: {error}")))
    }

    pub(super) async fn row<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<T, Error> {
        self.rows(sql, parameters)
            .await?
            .pop()
            .ok_or_else(|| Error::unfit("Postgres gave no row where one was due"))
    }

    pub(super) async fn value<T: DeserializeOwned>(
        &mut self,
        expression: &str,
        parameters: &[&str],
    ) -> Result<T, Error> {
        #[derive(Deserialize)]
        struct Cell<T> {
            value: T,
        }
        Ok(self.row::<Cell<T>>(&format!("select {expression} as value"), parameters).await?.value)
    }

    /// With no prepared statement, so that it works through a pooler.
    pub(super) async fn is_standby(&mut self) -> Result<bool, Error> {
        let asking = sqlx::raw_sql("select 1 where pg_is_in_recovery()").execute(&mut self.inner);
        Ok(timeout(self.patience, asking).await??.rows_affected() > 0)
    }

    /// Takes a lock that lasts as long as the connection, unless someone else has it.
    pub(super) async fn try_lock(&mut self, name: &str) -> Result<bool, Error> {
        self.value("pg_try_advisory_lock(hashtextextended($1, 0))", &[name]).await
    }

    /// Says goodbye, which keeps a complaint out of the server's log.
    pub async fn close(self) {
        timeout(Duration::from_millis(200), self.inner.close()).await.ok();
    }
}

pub(super) fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

pub(super) fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text).trim_start().to_owned()
}
