//! Keeps asking which server Postgres's address leads to, for as long as that matters.
//!
//! Invariant: a sidecar that has only eventual routes, and reaches the server that the leader
//! follows, leaves the asking to the leader.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::feed::Feed;
use crate::postgres::{Database, Error, Purpose, STRICT_AGE};

const TICK: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_secs(STRICT_AGE.as_secs() / 2);

pub async fn keep_watching_server(feed: Arc<Feed>, database: Arc<Database>) {
    let has_strict_routes = || feed.cache.routes().has_strict_routes;
    let (current_server, mut tried_at) = (&database.current_server, Instant::now());
    loop {
        tokio::time::sleep(TICK).await;
        let Some(ours) = current_server.latest() else { continue };
        let (leads, leaders) = {
            let view = feed.view.lock();
            (view.is_leader, view.server.clone().filter(|_| view.is_beating(Instant::now())))
        };
        let disagreement = leaders.as_ref().filter(|(id, _)| *id != ours.identity.id);
        if leaders.is_some() && disagreement.is_none() {
            current_server.is_superseded.store(false, SeqCst);
        }
        let looked_at = ours.at.max(tried_at);
        let is_due = looked_at.elapsed() >= LOOK_EVERY;
        let is_wanted = match disagreement {
            Some((_, since)) => is_due || tried_at < *since,
            None if !is_due => false,
            None => {
                leads
                    || (has_strict_routes() || leaders.is_none())
                        && current_server.is_in_use.swap(false, SeqCst)
            }
        };
        if is_wanted {
            tried_at = Instant::now();
            look(&feed, &database, disagreement.is_some()).await.ok();
        }
    }
}

/// Connecting is what records the server.
async fn look(feed: &Feed, database: &Database, compares_timelines: bool) -> Result<(), Error> {
    let mut connection = database.connect(Purpose::Control).await?;
    if compares_timelines {
        let ours = connection.timeline().await?;
        let leaders = feed.view.lock().timeline();
        database.current_server.is_superseded.store(ours.is_some() && ours < leaders, SeqCst);
        if leaders.is_some() && ours > leaders {
            feed.vacancy.notify_one();
        }
    }
    connection.close().await;
    Ok(())
}
