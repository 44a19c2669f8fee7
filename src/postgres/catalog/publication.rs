//! Makes and removes the publication and the durable slot.
//!
//! Invariant: the application's writes wait behind our lock for `LOCK_TIMEOUT` at most.

use std::time::Duration;

use super::relations::{GUARDS_GENERATED_IDENTITY, TRIAL_COMMENT};

use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

const LOCK_TIMEOUT: &str = "150ms";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
const LOCK_RETRY_FOR: Duration = Duration::from_secs(35);
const MOMENT: Duration = Duration::from_millis(100);

pub fn create_publication(names: &Names) -> String {
    format!("create publication {};", identifier(&names.publication))
}

pub fn create_trial_publication(names: &Names) -> String {
    format!(
        "{} comment on publication {} is '{TRIAL_COMMENT}';",
        create_publication(names),
        identifier(&names.publication)
    )
}

/// Makes a trial's publication one that stays.
pub fn adopt_publication(names: &Names) -> String {
    format!("comment on publication {} is null;", identifier(&names.publication))
}

pub fn unpublish_table(names: &Names, table: &str) -> String {
    briefly_locking(
        &[table],
        &format!("alter publication {} drop table only {table};", identifier(&names.publication)),
    )
}

/// The lock waits out open transactions, whose rows would otherwise miss both scan and stream.
/// Partitions join one by one, so that a later one with no replica identity is not dragged in.
pub fn publish_table(names: &Names, table: &str) -> String {
    let publication = identifier(&names.publication);
    briefly_locking(
        &[table],
        &format!(
            "lock table only {table} in share mode; alter publication {publication} add table only {table};"
        ),
    )
}

/// The same for a partitioned table, with the partitions that it has now and later.
pub fn publish_partitioned_table(names: &Names, table: &str) -> String {
    let publication = identifier(&names.publication);
    briefly_locking(
        &[table],
        &format!(
            "lock table {table} in share mode; alter publication {publication} add table only {table};"
        ),
    )
}

/// The first lock holds up no reader or writer, and waits long enough for autovacuum to give way.
pub fn briefly_locking(tables: &[&str], statements: &str) -> String {
    let lock = |table| format!("lock table only {table} in share update exclusive mode; ");
    let first: String = tables.iter().map(lock).collect();
    format!(
        "begin; set local lock_timeout = '3s'; {first}set local lock_timeout = '{LOCK_TIMEOUT}'; {statements} commit;"
    )
}

impl Names {
    pub fn create_slot(&self) -> String {
        format!("select pg_create_logical_replication_slot('{}', 'pgoutput');", self.slot)
    }

    pub fn drop_slot(&self) -> String {
        format!("select pg_drop_replication_slot('{}');", self.slot)
    }

    pub fn drop_publication(&self) -> String {
        format!("drop publication if exists {};", identifier(&self.publication))
    }
}

impl Connection {
    pub async fn drop_publication(&mut self, names: &Names) -> Result<(), Error> {
        self.execute(&names.drop_publication()).await
    }

    /// The open transactions that may have written to any of `tables`.
    pub async fn writers(&mut self, tables: &[&str]) -> Result<Vec<String>, Error> {
        let holders = "array(select virtualtransaction from pg_locks
                             where granted and mode not in ('AccessShareLock', 'RowShareLock', 'ShareLock', 'ShareUpdateExclusiveLock')
                               and database = (select oid from pg_database where datname = current_database())
                               and relation in (select to_regclass(name) from json_array_elements_text($1::json) name))";
        self.value(holders, &[&serde_json::json!(tables).to_string()]).await
    }

    /// Those of `writers` that are still open after a moment.
    pub async fn lingering(
        &mut self,
        tables: &[&str],
        mut writers: Vec<String>,
    ) -> Result<Vec<String>, Error> {
        if !writers.is_empty() {
            tokio::time::sleep(MOMENT).await;
            let later = self.writers(tables).await?;
            writers.retain(|writer| later.contains(writer));
        }
        Ok(writers)
    }

    /// Asks for the lock only if it looks likely to be had, as writers queue behind the request.
    /// Autovacuum gives way after a second or so. That is waited for once, if `may_wait` is set.
    pub async fn try_between_writers(
        &mut self,
        table: &str,
        change: &str,
        may_wait: &mut bool,
    ) -> Result<bool, Error> {
        let is_autovacuum = "(select bool_and(usesysid is null) from pg_locks left join pg_stat_activity using (pid)
                          where granted and mode = 'ShareUpdateExclusiveLock' and relation = to_regclass($1)
                            and database = (select oid from pg_database where datname = current_database()))";
        if self
            .value::<Option<bool>>(is_autovacuum, &[table])
            .await?
            .is_some_and(|it| !(it && std::mem::take(may_wait)))
        {
            return Ok(false);
        }
        let writers = self.writers(&[table]).await?;
        Ok(self.lingering(&[table], writers).await?.is_empty() && self.try_change(change).await?)
    }

    /// The published tables whose replica identity is gone or unfit, so that their updates fail.
    pub async fn unfit_tables(&mut self, names: &Names) -> Result<Vec<String>, Error> {
        let version = GUARDS_GENERATED_IDENTITY.to_string();
        self.value(include_str!("sql/unfit.sql"), &[&names.publication, &version]).await
    }

    /// Runs one of this module's statements. It is no error that another sidecar got there first.
    /// Returns false if a table was too busy to lock.
    pub async fn try_change(&mut self, sql: &str) -> Result<bool, Error> {
        let Err(error) = self.execute(sql).await else { return Ok(true) };
        if sql.starts_with("begin;") && !matches!(error, Error::Unreachable(_)) {
            self.execute("rollback").await?;
        }
        match error {
            error if error.is(&[LOCK_NOT_AVAILABLE]) => Ok(false),
            error if error.is(&["42710", "23505"]) => Ok(true),
            error => Err(error),
        }
    }

    /// Tries until the lock is had, with pauses that let the application's writes through.
    pub async fn change(&mut self, sql: &str) -> Result<(), Error> {
        let began = std::time::Instant::now();
        while began.elapsed() < LOCK_RETRY_FOR {
            if self.try_change(sql).await? {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Err(Error::unfit(
            "an open transaction keeps a table locked; end it (see pg_stat_activity) and try again",
        ))
    }
}
