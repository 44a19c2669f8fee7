//! A purge that runs beside the leader's loop. Invariant: it ends only when it has succeeded, and
//! is abandoned with the lead.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::cache::Reader;
use crate::postgres::{Connection, Database, Error, Purpose};
use crate::problems::Problem;
use crate::route::RouteId;

const RETRY: Duration = Duration::from_millis(500);
/// Time for the fleet to read a heartbeat.
pub const WORD_TO_SPREAD: Duration = Duration::from_millis(250);

/// What a purge must wait for.
pub enum Start {
    After(Duration),
    /// The route's settings or tables have changed. Until the next heartbeat has spread, sidecars
    /// fill it the old way; and transactions that are open on `tables` may not be in the feed.
    OnceSettled {
        heartbeats: watch::Receiver<()>,
        writers: Rc<Writers>,
        tables: Vec<String>,
    },
}

/// Lists open transactions for any number of purges, over one connection.
pub struct Writers {
    database: Arc<Database>,
    connection: Mutex<Option<Connection>>,
}

impl Writers {
    pub fn new(database: &Arc<Database>) -> Rc<Self> {
        Rc::new(Self { database: database.clone(), connection: Mutex::default() })
    }

    async fn of(&self, tables: &[String]) -> Result<Vec<String>, Error> {
        // It is taken out while in use, so that one which fails or is abandoned is dropped.
        let mut kept = self.connection.lock().await;
        let mut connection = match kept.take() {
            Some(connection) => connection,
            None => self.database.connect(Purpose::Control).await?,
        };
        let writers =
            connection.writers(&tables.iter().map(String::as_str).collect::<Vec<_>>()).await?;
        *kept = Some(connection);
        Ok(writers)
    }
}

pub struct Purge {
    task: JoinHandle<()>,
    pub began: Instant,
}

impl Purge {
    pub fn spawn(reader: Rc<Reader>, route: RouteId, start: Start) -> Self {
        let task = tokio::task::spawn_local(async move {
            match start {
                Start::After(rest) => sleep(rest).await,
                Start::OnceSettled { mut heartbeats, writers, tables } => {
                    heartbeats.changed().await.ok();
                    sleep(WORD_TO_SPREAD).await;
                    while let Err(error) = outlast_writers(&reader, route, &writers, &tables).await
                    {
                        if error.is_permanent() {
                            let text = format!(
                                "a purge cannot wait for open transactions, whose changes may be missed: {error}; let the role read pg_locks"
                            );
                            reader.cache.metrics.problems.raise_briefly(
                                Problem::Catalog,
                                "locks",
                                text,
                            );
                            break;
                        }
                        sleep(RETRY).await;
                    }
                }
            }
            persist(&reader, route).await;
        });
        Self { task, began: Instant::now() }
    }

    pub fn is_done(&self) -> bool {
        self.task.is_finished()
    }
}

impl Drop for Purge {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn outlast_writers(
    reader: &Reader,
    route: RouteId,
    writers: &Writers,
    tables: &[String],
) -> Result<(), Error> {
    let mut open = writers.of(tables).await?;
    for look in 0_u64.. {
        if open.is_empty() {
            break;
        }
        if look == 1 {
            // What is stale already need not wait for them.
            persist(reader, route).await;
        }
        sleep(if look == 0 { RETRY / 5 } else { RETRY }).await;
        let later = writers.of(tables).await?;
        open.retain(|writer| later.contains(writer));
    }
    Ok(())
}

async fn persist(reader: &Reader, route: RouteId) {
    let name = reader.cache.routes[route].config.name();
    while let Err(failure) = reader.purge(route).await {
        if !failure.is_outage() {
            let text = format!(
                "route {name:?}: a purge failed, and will be tried until it succeeds: {failure}; run `snowshed check`"
            );
            reader.cache.metrics.problems.raise_briefly(Problem::Redis, &name, text);
        }
        sleep(RETRY).await;
    }
    tracing::debug!(route = name, "purged");
}
