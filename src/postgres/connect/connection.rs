//! One connection. Invariant: no call waits without a limit, and after an error that is not
//! Postgres's own word the connection must be dropped.

use std::any::Any;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, Connection as _, PgConnection, Row as _};
use tokio::time::timeout;

use super::bridge::Bridge;
use super::server_identity::{IDENTITY, ServerIdentity};
pub use crate::analysis::quoted as identifier;
use crate::postgres::error::Error;

/// Something on the way may forget an idle connection, so one is closed after this long.
pub const LONGEST_IDLE: Duration = Duration::from_secs(10);

const SUBJECTS_PER_QUERY: usize = 64;

/// What is at the other end. It is decided once, as the connection is opened.
#[derive(Clone)]
pub enum SessionMode {
    /// The server has taken the settings, and keeps them.
    Direct,
    /// A pooler may run each transaction in another session, so `begin` brings the settings to it.
    Pooled { begin: String },
}

impl SessionMode {
    /// What must come before a statement.
    pub fn prelude(&self) -> &str {
        if let Self::Pooled { begin } = self { begin } else { "" }
    }
}

pub struct Connection {
    pub(in crate::postgres) inner: PgConnection,
    pub(in crate::postgres) bridge: Bridge,
    pub(in crate::postgres) timeout_limit: Duration,
    pub(in crate::postgres) mode: SessionMode,
    /// Behind a pooler, that of the server which ran the last query.
    pub identity: ServerIdentity,
    pub(in crate::postgres) version: u32,
    /// Whether the server made it so, as it does on a standby or a primary that has been fenced.
    pub(in crate::postgres) is_read_only: bool,
    /// Whether it was meant for a replica.
    pub(in crate::postgres) may_be_standby: bool,
    pub is_in_utc: bool,
    /// That of `CurrentServer` when it was made.
    pub generation: u64,
    /// What it has read of the catalog since `forget_catalog`, by kind and name.
    pub(in crate::postgres) remembered: HashMap<(&'static str, String), Arc<dyn Any + Send + Sync>>,
}

impl Connection {
    pub fn is_pooled(&self) -> bool {
        matches!(self.mode, SessionMode::Pooled { .. })
    }

    /// A pooler can move to a standby at any time.
    pub(in crate::postgres) fn ensure_meant_server(&self) -> Result<(), Error> {
        if self.may_be_standby { Ok(()) } else { self.identity.ensure_primary() }
    }

    /// Runs statements that take no parameters.
    pub(in crate::postgres) async fn execute(&mut self, sql: &str) -> Result<(), Error> {
        timeout(self.timeout_limit, sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.inner))
            .await??;
        Ok(())
    }

    /// Runs statements of which one gives a JSON value. Nothing is prepared.
    pub(in crate::postgres) async fn simple_value<T: DeserializeOwned>(
        &mut self,
        sql: &str,
    ) -> Result<T, Error> {
        let asking = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.inner);
        let rows = timeout(self.timeout_limit, asking).await??;
        parsed(rows.last().map(|row| row.try_get_unchecked(0)).transpose()?.unwrap_or_default())
    }

    /// Runs `query` under the session's settings, on one server.
    pub(in crate::postgres) async fn in_session<T>(
        &mut self,
        query: impl AsyncFnOnce(&mut PgConnection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mode, timeout_limit) = (self.mode.clone(), self.timeout_limit);
        let outcome = async {
            if let SessionMode::Pooled { begin } = mode {
                self.identity = self.simple_value(&format!("{begin} select {IDENTITY}")).await?;
            }
            timeout(timeout_limit, query(&mut self.inner)).await?
        };
        let outcome = outcome.await;
        if self.is_pooled() && !matches!(outcome, Err(Error::Unreachable(_))) {
            self.execute("rollback").await?;
        }
        outcome
    }

    /// A query's rows, by column name. Parameters are text.
    pub(in crate::postgres) async fn rows<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<T>, Error> {
        let sql = format!("select coalesce(json_agg(found), '[]')::text from ({sql}) found");
        let query = parameters
            .iter()
            .fold(sqlx::query_scalar(AssertSqlSafe(sql)), |query, each| query.bind(*each));
        let json: String = self.in_session(async |inner| Ok(query.fetch_one(inner).await?)).await?;
        parsed(&json)
    }

    /// The rows of `sql` for each JSON `subject`, in few round trips. `parameters` are `$2` and on.
    /// It fails only if Postgres does not answer.
    pub(in crate::postgres) async fn rows_for_each<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        subjects: &[serde_json::Value],
        parameters: &[&str],
    ) -> Result<Vec<Result<Vec<T>, Error>>, Error> {
        let lists = format!(
            "array(select (select coalesce(json_agg(own), '[]') from ({sql}) own)
                   from json_array_elements($1::json) with ordinality subjects (subject, place) order by place)"
        );
        let (mut all, mut rest, mut size) = (Vec::new(), subjects, SUBJECTS_PER_QUERY);
        while !rest.is_empty() {
            let together = &rest[..size.min(rest.len())];
            let listed = serde_json::json!(together).to_string();
            match self.value::<Vec<Vec<T>>>(&lists, &[&[&*listed], parameters].concat()).await {
                Ok(found) => all.extend(found.into_iter().map(Ok)),
                Err(error @ Error::Unreachable(_)) => return Err(error),
                Err(error) if together.len() == 1 => all.push(Err(error)),
                // One subject must not fail the others.
                Err(_) => {
                    size = together.len() / 2;
                    continue;
                }
            }
            (rest, size) = (&rest[together.len()..], SUBJECTS_PER_QUERY.min(size * 2));
        }
        Ok(all)
    }

    pub(in crate::postgres) async fn row<T: DeserializeOwned>(
        &mut self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<T, Error> {
        self.rows(sql, parameters)
            .await?
            .pop()
            .ok_or_else(|| Error::unfit("Postgres gave no row where one was due"))
    }

    pub(in crate::postgres) async fn value<T: DeserializeOwned>(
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

    /// Nothing if the server lacks what `expression` needs, or forbids it, as hosted ones may.
    pub(in crate::postgres) async fn optional_value<T: DeserializeOwned>(
        &mut self,
        expression: &str,
    ) -> Result<Option<T>, Error> {
        match self.value(expression, &[]).await {
            Err(Error::Said { .. }) => Ok(None),
            outcome => outcome,
        }
    }

    /// Asks only once for each name, so that many routes on one table cost no more than one.
    pub(in crate::postgres) async fn remembering<T: Any + Send + Sync>(
        &mut self,
        kind: &'static str,
        name: &str,
        ask: impl AsyncFnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<Arc<T>, Error> {
        let key = (kind, name.to_owned());
        if let Some(known) = self.remembered.get(&key).and_then(|it| it.clone().downcast().ok()) {
            return Ok(known);
        }
        let answer = Arc::new(ask(self).await?);
        self.remembered.insert(key, answer.clone());
        Ok(answer)
    }

    /// The schema may have changed since it was last read.
    pub fn forget_catalog(&mut self) {
        self.remembered.clear();
    }

    /// The same goes for the statements that it has prepared.
    pub async fn forget_statements(&mut self) -> Result<(), Error> {
        Ok(timeout(self.timeout_limit, self.inner.clear_cached_statements()).await??)
    }

    /// Takes a lock that lasts as long as the connection, unless someone else has it.
    pub(in crate::postgres) async fn try_lock(&mut self, name: &str) -> Result<bool, Error> {
        self.value("pg_try_advisory_lock(hashtextextended($1, 0))", &[name]).await
    }

    /// Says goodbye, which keeps a complaint out of the server's log.
    pub async fn close(self) {
        let closing = async {
            self.inner.close().await.ok();
            self.bridge.closed().await;
        };
        timeout(Duration::from_millis(200), closing).await.ok();
    }
}

fn parsed<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_json::from_str(json)
        .map_err(|error| Error::unfit(format!("an unexpected answer from Postgres: {error}")))
}

pub fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text).trim_start().to_owned()
}
