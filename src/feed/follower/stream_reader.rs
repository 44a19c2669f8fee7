//! Carries out what `Follower` decides, against Redis. Invariant: it never gives up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::follower::{Follower, FollowerAction, FollowerEvent};
use super::read_back::read_back;
use crate::feed::feed::Feed;
use crate::feed::stream::change_stream::ChangeStream;
use crate::feed::strict::strict_reads::UNPROBED_PACE;
use crate::problems::Problem;
use crate::redis::Client;

const LONGEST_BLOCK: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(50);

/// Finds the stream's tail, if Redis is there, and then reads on in the background.
pub async fn start_reading_stream(feed: &Arc<Feed>) {
    // A client of its own, because reading blocks the connection.
    let stream = ChangeStream::new(&feed.cache, &Client::new(feed.topology.clone()));
    let tail = stream.tail().await.ok();
    read_back(&stream, &feed.cache.routes(), tail.unwrap_or_default()).await;
    let follower = Follower::new(tail);
    tokio::task::spawn_local(keep_reading(follower, stream, feed.clone()));
}

async fn keep_reading(mut follower: Follower, stream: ChangeStream, feed: Arc<Feed>) {
    let (mut event, block) =
        (FollowerEvent::Restart, LONGEST_BLOCK.min(feed.topology.settings.timeout / 3));
    loop {
        let is_idle = matches!(&event, FollowerEvent::Page(page) if page.has_only_positions());
        let action = follower.handle(event, &feed, Instant::now());
        // Other sidecars' strict reads must not cost this one a read for each commit.
        if is_idle && !feed.strict_reads.has_probed_lately(Instant::now()) {
            tokio::time::sleep(UNPROBED_PACE).await;
        }
        let outcome = match action {
            FollowerAction::ReadTail => stream.tail().await.map(FollowerEvent::Tail),
            FollowerAction::ReadAfter(cursor) => {
                stream.read(cursor, block).await.map(FollowerEvent::Page)
            }
        };
        event = match outcome {
            Ok(event) => event,
            Err(failure) => {
                if !failure.is_unavailable() {
                    let text = format!(
                        "cannot read the stream of changes: {failure}; run `snowshed check`"
                    );
                    feed.cache.metrics.problems.raise_briefly(Problem::Redis, "stream", text);
                }
                tokio::time::sleep(RETRY).await;
                FollowerEvent::Restart
            }
        };
    }
}
