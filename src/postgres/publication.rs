//! Makes and removes the publication and the durable slot.
//!
//! Invariant: the application's writes wait behind our lock for `LOCK_TIMEOUT` at most.

use std::time::Duration;

use super::connection::identifier;
use super::{Connection, Error, Names};

const LOCK_TIMEOUT: &str = "150ms";
pub(super) const LOCK_NOT_AVAILABLE: &str = "55P03";
const LOCK_TRIES: u32 = 30;

pub fn create_publication(names: &Names) -> String {
    format!("create publication {};", identifier(&names.publication))
}

/// The lock waits out open transactions, whose rows would otherwise miss both scan and stream.
/// Partitions join one by one, so that a later one with no replica identity is not dragged in.
pub fn publish_table(names: &Names, table: &str) -> String {
    let publication = identifier(&names.publication);
    briefly_locking(&format!(
        "lock table only {table} in share mode; alter publication {publication} add table only {table};"
    ))
}

pub(super) fn briefly_locking(statements: &str) -> String {
    format!("begin; set local lock_timeout = '{LOCK_TIMEOUT}'; {statements} commit;")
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
    /// Runs one of this module's statements. It is no error that another sidecar got there first.
    /// Returns false if a table was too busy to lock.
    pub async fn try_change(&mut self, sql: &str) -> Result<bool, Error> {
        let Err(error) = self.execute(sql).await else { return Ok(true) };
        if sql.starts_with("begin;") && matches!(error, Error::Said { .. }) {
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
        for _ in 0..LOCK_TRIES {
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
