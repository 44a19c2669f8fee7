//! The time between leaders while a new slot waits for a transaction, which can be hours.
//!
//! Invariant: changes made meanwhile will never be streamed, so the fleet is told that no route
//! is covered, and what Redis holds is purged.

use std::time::Duration;

use super::candidate::Candidate;
use crate::feed::feed::Feed;
use crate::feed::leader::error::LeaderError;
use crate::feed::leader::purges::running::{HEARTBEAT_SPREAD, RunningPurges};
use crate::feed::leader::purges::tracker::PurgeStart;
use crate::feed::stream::format::{Head, Heartbeat};
use crate::postgres::{Purpose, Slot};

/// Most slots are made sooner than this.
const USUAL_WAIT: Duration = Duration::from_secs(1);
const BEAT_EVERY: Duration = Duration::from_millis(300);

/// Returns once no slot is being made.
pub async fn wait_for_slot(
    Candidate { feed, database, stream, invalidator, .. }: &Candidate,
) -> Result<(), LeaderError> {
    tokio::time::sleep(USUAL_WAIT).await;
    let mut connection = database.connect(Purpose::Control).await?;
    let mut purges = None;
    let is_being_made = |slot: &Slot| slot.holder.is_some() && slot.confirmed.is_none();
    while let Some(slot) = connection.slots(&database.names).await?.into_iter().find(is_being_made)
    {
        let trouble = format!(
            "a new replication slot waits for the open transactions of the processes {:?}, and until they end values last a second; \
                 find them in pg_stat_activity, or for 0 in pg_prepared_xacts{}",
            slot.blockers,
            if slot.temporary { ". `snowshed setup` makes a slot that lasts" } else { "" }
        );
        feed.report_trouble(trouble.clone());
        let beat =
            Heartbeat { trouble: Some(trouble), durable: !slot.temporary, ..Heartbeat::default() };
        stream.append(None, &[], &Head { beat: Some(beat), ..Head::default() }).await?;
        purges.get_or_insert_with(|| {
            purge_followable_routes(
                feed,
                RunningPurges::new(invalidator, feed.cache.routes(), database),
            )
        });
        tokio::time::sleep(BEAT_EVERY).await;
    }
    connection.close().await;
    Ok(())
}

fn purge_followable_routes(feed: &Feed, mut purges: RunningPurges) -> RunningPurges {
    tracing::warn!("purging every followed route, because there is no slot to follow them with");
    for route in feed.cache.routes().iter().filter(|route| route.is_followable()) {
        purges.start(route.clone(), PurgeStart::After(HEARTBEAT_SPREAD));
    }
    purges
}
