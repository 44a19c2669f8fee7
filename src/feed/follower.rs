//! Reads the journal, and drops what this process knows of each key in it.
//!
//! Invariant: an entry that does not follow the last one read is a gap, after which nothing
//! remembered stands. A position counts only once the leader has checked the Redis that we see.

use std::sync::Arc;
use std::time::Duration;

use super::journal::{Entry, EntryId};
use super::{Feed, Journal};
use crate::problems::Problem;
use crate::redis::{Client, Failure};

const LONGEST_BLOCK: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(50);
/// The first heartbeat after a doubt may rest on a check made before it; the second cannot.
const BEATS_TO_VOUCH: u8 = 2;

struct Follower {
    feed: Arc<Feed>,
    journal: Journal,
    cursor: Option<EntryId>,
    era: Option<u64>,
    /// Heartbeats count towards vouching only after this entry.
    fence: EntryId,
    beats_wanted: u8,
}

/// Subscribes, if Redis is there, and then follows in the background.
pub async fn start(feed: &Arc<Feed>) {
    // A client of its own, because reading blocks the connection.
    let journal = Journal::new(&feed.cache, &Client::new(feed.topology.clone()));
    let cursor = journal.tail().await.ok();
    let mut follower = Follower {
        feed: feed.clone(),
        journal,
        cursor,
        era: None,
        fence: EntryId::default(),
        beats_wanted: BEATS_TO_VOUCH,
    };
    tokio::task::spawn_local(async move {
        loop {
            let Err(failure) = follower.advance().await else { continue };
            let is_refusal = !failure.is_outage() && !failure.to_string().contains("LOADING");
            if is_refusal {
                let text =
                    format!("cannot read the stream of changes: {failure}; run `snowshed check`");
                follower.feed.cache.metrics.problems.raise_briefly(Problem::Redis, "stream", text);
            }
            tokio::time::sleep(RETRY).await;
        }
    });
}

impl Follower {
    async fn advance(&mut self) -> Result<(), Failure> {
        let era = self.feed.topology.era();
        if self.era != Some(era) {
            self.feed.barrier.withdraw();
            (self.fence, self.beats_wanted, self.era) =
                (self.journal.tail().await?, BEATS_TO_VOUCH, Some(era));
        }
        let Some(cursor) = self.cursor else {
            self.cursor = Some(self.fence);
            self.lose_track();
            return Ok(());
        };
        let page = self
            .journal
            .read(cursor, LONGEST_BLOCK.min(self.feed.topology.settings.timeout / 3))
            .await?;
        // A stream that went back in time may take long to reach our cursor again.
        if page.entries.is_empty()
            && cursor != EntryId::default()
            && self.journal.tail().await? < cursor
        {
            self.feed.topology.begin_era();
            self.cursor = None;
        }
        for entry in page.entries {
            self.apply(entry, page.is_last, era);
        }
        Ok(())
    }

    fn apply(&mut self, Entry { id, previous, head, keys }: Entry, is_recent: bool, era: u64) {
        let cursor = self.cursor.replace(id);
        if cursor != previous {
            // Entries that we read are gone, so the deletes before them may be too.
            if previous < cursor {
                self.feed.topology.begin_era();
            }
            self.lose_track();
        }
        let feed = &self.feed;
        for (db, key) in keys {
            match feed.cache.router.find(db, &key) {
                Some(route) if head.announced => feed.cache.forget_written(route, &key),
                Some(route) => feed.cache.forget(route, &key),
                None => {}
            }
        }
        for (route, state) in feed.cache.routes.iter().enumerate().filter(|_| head.flushed) {
            feed.cache.memory.forget_route(route);
            feed.view.lock().records[route].was_swapped |= head.swapped.contains(&state.config.db);
        }
        if let Some(beat) = head.beat {
            self.beats_wanted = self.beats_wanted.saturating_sub(u8::from(id > self.fence));
            feed.view.lock().hear(beat, is_recent);
            feed.reassess();
        }
        if let Some(position) =
            head.position.filter(|_| self.beats_wanted == 0 && feed.topology.is_witnessed(era))
        {
            feed.barrier.advance(position, era);
        }
        if head.resigned {
            feed.vacancy.notify_one();
        }
    }

    fn lose_track(&mut self) {
        let Feed { cache, barrier, .. } = &*self.feed;
        tracing::info!(
            "the stream of changes has a gap; dropping what is remembered, and rebuilding filters"
        );
        cache.metrics.feed_gaps.add(1);
        (0..cache.routes.len()).for_each(|route| cache.doubt_route(route));
        barrier.withdraw();
        self.beats_wanted = BEATS_TO_VOUCH;
    }
}
