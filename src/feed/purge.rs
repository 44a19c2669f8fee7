//! A purge that runs beside the leader's loop. Invariant: it ends only when it has succeeded, and
//! is abandoned with the lead.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::cache::Reader;
use crate::postgres::{Database, Error, Purpose};
use crate::route::RouteId;

const RETRY: Duration = Duration::from_millis(500);
/// Time for the fleet to read a heartbeat.
const WORD_TO_SPREAD: Duration = Duration::from_millis(250);

/// What a purge must wait for.
pub enum Start {
    After(Duration),
    /// The route's settings or tables have changed. Until the next heartbeat has spread, sidecars
    /// fill it the old way; and transactions that are open on `tables` may not be in the feed.
    OnceSettled {
        heartbeats: watch::Receiver<()>,
        database: Arc<Database>,
        tables: Vec<String>,
    },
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
                Start::OnceSettled { mut heartbeats, database, tables } => {
                    heartbeats.changed().await.ok();
                    sleep(WORD_TO_SPREAD).await;
                    while outlast_writers(&reader, route, &database, &tables).await.is_err() {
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
    database: &Database,
    tables: &[String],
) -> Result<(), Error> {
    let tables: Vec<_> = tables.iter().map(String::as_str).collect();
    let mut connection = database.connect(Purpose::Control).await?;
    let mut writers = connection.writers(&tables).await?;
    writers = connection.lingering(&tables, writers).await?;
    if !writers.is_empty() {
        // What is stale already need not wait for them.
        persist(reader, route).await;
    }
    while !writers.is_empty() {
        sleep(RETRY).await;
        writers = connection.lingering(&tables, writers).await?;
    }
    connection.close().await;
    Ok(())
}

async fn persist(reader: &Reader, route: RouteId) {
    let (name, mut has_complained) = (reader.cache.routes[route].config.name(), false);
    while let Err(failure) = reader.purge(route).await {
        if !std::mem::replace(&mut has_complained, true) {
            tracing::warn!(
                route = name,
                "a purge failed, and will be tried until it succeeds: {failure}"
            );
        }
        sleep(RETRY).await;
    }
    tracing::debug!(route = name, "purged");
}
