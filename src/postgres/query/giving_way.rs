//! Ends a long read that a migration is waiting for, since the application's own queries queue behind that.
//!
//! Invariant: a read that is soon over costs no other connection.

use std::time::Duration;

use crate::postgres::catalog::publication::LOCK_NOT_AVAILABLE;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::connect::session::Purpose;
use crate::postgres::error::Error;

const LOOK_EVERY: Duration = Duration::from_millis(150);

impl Database {
    /// The connection is to the primary, or else to this replica. It is dropped if it fails, which ends the read there too.
    pub async fn giving_way<T>(
        &self,
        replica: Option<usize>,
        mut connection: Connection,
        read: impl AsyncFnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<(T, Connection), Error> {
        let (process, is_pooled) = (
            connection.value::<u32>("pg_backend_pid()", &[]).await?.to_string(),
            connection.is_pooled(),
        );
        let watching = async {
            tokio::time::sleep(LOOK_EVERY).await;
            let watcher = match replica {
                Some(replica) => self.connect_to_replica(replica, Purpose::Load).await,
                None => self.connect(Purpose::Control).await,
            };
            let mut watcher = watcher.ok().filter(|_| !is_pooled)?;
            let is_in_the_way = "exists (select from pg_locks where not granted and $1::text::int = any (pg_blocking_pids(pid)))";
            while !watcher.value::<bool>(is_in_the_way, &[&process]).await.ok()? {
                tokio::time::sleep(LOOK_EVERY).await;
            }
            watcher.close().await;
            Some(())
        };
        let outcome = tokio::select! {
            outcome = read(&mut connection) => outcome,
            Some(()) = watching => Err(Error::said(LOCK_NOT_AVAILABLE, "a migration was waiting for the table, so the scan gave way")),
        };
        Ok((outcome?, connection))
    }
}
