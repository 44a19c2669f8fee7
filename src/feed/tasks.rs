//! Starts the tasks that keep a `Feed` up to date. Invariant: they all run on the calling thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use super::feed::Feed;
use super::follower::stream_reader::start_reading_stream;
use super::leader::election::candidate::Candidate;
use super::leader::election::election::stand_for_election;
use super::server_watch::keep_watching_server;
use super::stream::announcer::Announcer;
use super::strict::position_prober::keep_probing;
use crate::cache::Invalidator;
use crate::redis::{Client, start_address_watch};

const REASSESS_EVERY: Duration = Duration::from_millis(100);

/// Follows the stream, without ever leading.
pub async fn follow_feed(feed: &Arc<Feed>) {
    let stream = feed
        .followed_database()
        .map(|_| String::from_utf8_lossy(&feed.cache.keyspace.feed("stream")).into());
    start_address_watch(&feed.topology, stream);
    start_reading_stream(feed).await;
    if let Some(database) = &feed.database {
        spawn_local(keep_probing(feed.clone(), database.clone()));
        spawn_local(keep_watching_server(feed.clone(), database.clone()));
    }
    let feed = feed.clone();
    spawn_local(async move {
        loop {
            tokio::time::sleep(REASSESS_EVERY).await;
            feed.reassess(Instant::now());
            feed.cache.report_keys_left();
        }
    });
}

/// Follows, and makes the deletes that a sidecar owes.
pub async fn start_feed(feed: &Arc<Feed>, redis: &Client) {
    follow_feed(feed).await;
    let announcer = Announcer::new(&feed.cache, redis);
    spawn_local(announcer.clone().keep_deleting_again());
    spawn_local(announcer.keep_announcing_stale_values());
    spawn_local(Invalidator::new(&feed.cache, redis).keep_making_owed_deletes());
}

/// For routes that have been admitted. The task that it gives ends once `stop` is set and the lead
/// has been handed over.
pub fn stand_for_lead(
    feed: &Arc<Feed>,
    redis: &Client,
    stop: watch::Receiver<bool>,
) -> Option<JoinHandle<()>> {
    let candidate = Candidate::new(feed, feed.followed_database()?.clone(), redis, stop);
    Some(spawn_local(stand_for_election(candidate)))
}
