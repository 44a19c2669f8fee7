//! The time between leaders while a new slot waits for a transaction, which can be hours.
//!
//! Invariant: changes made meanwhile will never be streamed, so the fleet is told that no route
//! is covered, and what Redis holds is purged.

use std::time::Duration;

use super::Journal;
use super::election::Candidate;
use super::journal::{Beat, Head};
use super::leader::Setback;
use super::purge::{Purge, Start, WORD_TO_SPREAD};
use crate::postgres::{Purpose, Slot};

/// Most slots are made sooner than this.
const USUAL_WAIT: Duration = Duration::from_secs(1);
const BEAT_EVERY: Duration = Duration::from_millis(300);

impl Candidate {
    /// Returns once no slot is being made.
    pub(super) async fn stand_in(&self) -> Result<(), Setback> {
        tokio::time::sleep(USUAL_WAIT).await;
        let (feed, journal) = (&self.feed, Journal::new(&self.feed.cache, &self.redis));
        let mut connection = self.database.connect(Purpose::Control).await?;
        // Before the very first leader, nothing lasting has been stored.
        let has_had_a_leader = journal.ledger().await?.is_some() || feed.view.lock().beat.is_some();
        let mut purges = None;
        let is_being_made = |slot: &Slot| slot.holder.is_some() && slot.confirmed.is_none();
        while let Some(slot) =
            connection.slots(&self.database.names).await?.into_iter().find(is_being_made)
        {
            let trouble = format!(
                "a new replication slot waits for the open transactions of the processes {:?}, and until they end values last a second; \
                 find them in pg_stat_activity, or for 0 in pg_prepared_xacts{}",
                slot.blockers,
                if slot.temporary { ". `snowshed setup` makes a slot that lasts" } else { "" }
            );
            feed.report_trouble(trouble.clone());
            if has_had_a_leader {
                let beat =
                    Beat { trouble: Some(trouble), durable: !slot.temporary, ..Beat::default() };
                journal.append(None, &[], &Head { beat: Some(beat), ..Head::default() }).await?;
                purges.get_or_insert_with(|| self.purge_followable_routes());
            }
            tokio::time::sleep(BEAT_EVERY).await;
        }
        connection.close().await;
        Ok(())
    }

    fn purge_followable_routes(&self) -> Vec<Purge> {
        tracing::warn!(
            "purging every followed route, because there is no slot to follow them with"
        );
        let followable = self.feed.view.lock().followable.clone();
        let routes = (0..followable.len()).filter(|route| followable[*route]);
        routes
            .map(|route| Purge::spawn(self.reader.clone(), route, Start::After(WORD_TO_SPREAD)))
            .collect()
    }
}
