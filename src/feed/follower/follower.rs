//! Decides what each entry of the stream means for this process. It does no I/O and reads no clock.
//!
//! Invariant: an entry that does not follow the last one read is a gap, after which nothing
//! remembered stands. A position counts only once the leader has checked the Redis that we see.

use std::time::{Duration, Instant};

use crate::feed::feed::Feed;
use crate::feed::stream::format::{EntryId, Page, StreamEntry};
use crate::metrics::Finding;

/// The first heartbeat after a doubt may rest on a check made before it; the second cannot.
const BEATS_TO_TRUST: u8 = 2;

pub enum FollowerAction {
    /// Ask for the id of the newest entry.
    ReadTail,
    /// Wait briefly for the entries after this one.
    ReadAfter(EntryId),
}

/// The outcome of the last action.
pub enum FollowerEvent {
    Tail(EntryId),
    Page(Page),
    /// The first event, and the one after a failure.
    Restart,
}

#[derive(Clone, Copy)]
enum Trust {
    /// Waiting for the newest entry's id, which was asked for in `era`.
    Unsynced {
        era: Option<u64>,
    },
    /// Only heartbeats after `fence` count.
    Verifying {
        era: u64,
        fence: EntryId,
        beats_wanted: u8,
    },
    Trusted {
        era: u64,
    },
}

pub struct Follower {
    /// The last entry read. Without one, entries may have been missed.
    cursor: Option<EntryId>,
    trust: Trust,
    /// When the last action was given. Its answer may be no newer than that.
    asked_at: Option<Instant>,
}

impl Follower {
    /// `tail` was read before anything was remembered, if Redis was there.
    pub fn new(tail: Option<EntryId>) -> Self {
        Self { cursor: tail, trust: Trust::Unsynced { era: None }, asked_at: None }
    }

    pub fn handle(&mut self, event: FollowerEvent, feed: &Feed, now: Instant) -> FollowerAction {
        match (event, self.trust) {
            (FollowerEvent::Tail(fence), Trust::Unsynced { era: Some(era) }) => {
                self.trust = Trust::Verifying { era, fence, beats_wanted: BEATS_TO_TRUST };
                if self.cursor.is_none() {
                    self.cursor = Some(fence);
                    self.note_gap(feed, now);
                }
            }
            (FollowerEvent::Tail(tail), _) if Some(tail) < self.cursor => {
                feed.topology.begin_era();
                self.cursor = None;
            }
            // A stream that went back in time may take long to reach our cursor again.
            (FollowerEvent::Page(page), _)
                if page.entries.is_empty() && self.cursor != Some(EntryId::default()) =>
            {
                return FollowerAction::ReadTail;
            }
            (FollowerEvent::Page(page), _) => {
                page.entries
                    .into_iter()
                    .for_each(|entry| self.apply(entry, page.is_last, feed, now));
            }
            (FollowerEvent::Tail(_) | FollowerEvent::Restart, _) => {}
        }
        self.asked_at = Some(now);
        feed.view.lock().cursor = self.cursor;
        let present = feed.topology.era();
        match (self.trust, self.cursor) {
            (Trust::Verifying { era, .. } | Trust::Trusted { era }, Some(cursor))
                if era == present =>
            {
                FollowerAction::ReadAfter(cursor)
            }
            _ => {
                feed.strict_reads.withdraw();
                self.trust = Trust::Unsynced { era: Some(present) };
                FollowerAction::ReadTail
            }
        }
    }

    fn apply(
        &mut self,
        StreamEntry { id, previous, head, keys }: StreamEntry,
        is_recent: bool,
        feed: &Feed,
        now: Instant,
    ) {
        let (cache, cursor) = (&feed.cache, self.cursor.replace(id));
        let routes = cache.routes();
        if cursor != previous {
            // The stream went backwards, so Redis may have lost deletes too.
            if previous < cursor {
                feed.topology.begin_era();
            }
            self.note_gap(feed, now);
        }
        for (db, key) in keys {
            match routes.find(db, &key) {
                Some(route) if head.outlived => {
                    route.metrics.observe(Finding::StaleValues, &key, 1)
                }
                Some(route) if head.announced => cache.forget_written(route, &key),
                Some(route) => cache.forget(route, &key, now),
                None => {}
            }
        }
        head.partial_keys_of(&routes)
            .for_each(|(route, partial)| cache.forget_partial(route, partial, now));
        for route in routes.iter().filter(|_| head.flushed) {
            route.forget_local_entries();
            if head.swapped.contains(&route.config.db) {
                feed.coverage.lock().ask_for_purge(route.id, "a client swapped its database");
            }
        }
        for route in head.purged.iter().filter_map(|name| routes.named(name)) {
            route.forget_local_entries();
            route.filter.doubt();
            feed.coverage.lock().ask_for_purge(route.id, "`snowshed purge` asked for it");
        }
        if let Some(beat) = head.beat {
            for replica in feed.database.iter().flat_map(|it| &it.replicas).filter(|_| is_recent) {
                beat.replicas
                    .get(&replica.name)
                    .inspect(|it| replica.note_leaders_word((*it).clone(), now));
            }
            self.trust = match self.trust {
                Trust::Verifying { fence, .. } if id <= fence => self.trust,
                Trust::Verifying { era, beats_wanted, .. } if beats_wanted <= 1 => {
                    Trust::Trusted { era }
                }
                Trust::Verifying { era, fence, beats_wanted } => {
                    Trust::Verifying { era, fence, beats_wanted: beats_wanted - 1 }
                }
                trust => trust,
            };
            for route in routes.guarded() {
                let (changes, epoch) = (&route.builds.changes, beat.state.epoch(route));
                changes.note_epoch(epoch.map(|it| it.epoch), Duration::ZERO, now);
                if let Some(asked_at) = self.asked_at.filter(|_| is_recent) {
                    changes.note_up_to_date(asked_at);
                    cache.undo_overtaken_writes(route, now);
                }
            }
            feed.view.lock().hear(beat, is_recent, now);
            feed.reassess(now);
        }
        if let (Some(position), Trust::Trusted { era }) = (head.position, self.trust)
            && feed.topology.is_verified(era)
        {
            feed.strict_reads.advance(position, era, now);
        }
        if let Some(routes) = head.wants_lead {
            feed.view.lock().bid = Some((routes, now));
        }
        if let Some(name) = head.wants_filter {
            feed.view.lock().hear_filter_request(name, now);
            feed.filter_wanted.notify_one();
        }
        if head.resigned {
            feed.vacancy.notify_one();
        }
    }

    fn note_gap(&mut self, feed: &Feed, now: Instant) {
        tracing::info!(
            "the stream of changes has a gap; dropping what is remembered, and rebuilding filters"
        );
        feed.cache.metrics.feed_gaps.add(1);
        for route in feed.cache.routes().iter() {
            route.doubt();
            route.builds.rebuilds.note_change(None, now);
        }
        for route in feed.cache.routes().guarded() {
            route.builds.changes.note_everything(Duration::ZERO, now);
        }
        feed.strict_reads.withdraw();
        self.trust = match self.trust {
            Trust::Verifying { era, fence, .. } => {
                Trust::Verifying { era, fence, beats_wanted: BEATS_TO_TRUST }
            }
            Trust::Trusted { era } => {
                Trust::Verifying { era, fence: EntryId::default(), beats_wanted: BEATS_TO_TRUST }
            }
            unsynced => unsynced,
        };
    }
}
