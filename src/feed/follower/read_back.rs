//! Tells a sidecar that has just started what has changed lately, so that it can judge fills.
//!
//! Invariant: whatever the stream no longer shows counts as a change of every key.

use std::time::{Duration, Instant};

use crate::cache::RouteTable;
use crate::feed::stream::change_stream::ChangeStream;
use crate::feed::stream::format::{EntryId, StreamEntry};

/// The first heartbeat counts as a change, so it must be older than any that matters.
const MARGIN: Duration = Duration::from_secs(2);

pub async fn read_back(stream: &ChangeStream, routes: &RouteTable, tail: EntryId) {
    let Some(longest) = routes.guarded().map(|route| route.builds.changes.memory()).max() else {
        return;
    };
    let mut cursor = EntryId(tail.0.saturating_sub((longest + MARGIN).as_millis() as u64), 0);
    let mut previous = None;
    while cursor < tail {
        let entries = stream.read(cursor, Duration::ZERO).await.map(|page| page.entries);
        let Some(entries) = entries.ok().filter(|entries| !entries.is_empty()) else {
            return note_gap(routes, Duration::ZERO);
        };
        for entry in entries.iter().take_while(|entry| entry.id <= tail) {
            let age = Duration::from_millis(tail.0 - entry.id.0);
            if previous.replace(entry.id).is_some_and(|id| Some(id) != entry.previous) {
                note_gap(routes, age);
            }
            note_entry(routes, entry, age);
        }
        cursor = entries.last().map_or(tail, |entry| entry.id);
    }
}

fn note_gap(routes: &RouteTable, age: Duration) {
    routes.guarded().for_each(|route| route.builds.changes.note_everything(age, Instant::now()));
}

fn note_entry(routes: &RouteTable, StreamEntry { head, keys, .. }: &StreamEntry, age: Duration) {
    let now = Instant::now();
    for (db, key) in keys.iter().filter(|_| !head.announced) {
        if let Some(route) = routes.find(*db, key).filter(|route| route.config.kind.is_guarded()) {
            route.builds.changes.note(key, age, now);
        }
    }
    for (route, partial) in head.partial_keys_of(routes) {
        route.builds.changes.note_partial(partial, age, now);
    }
    let Some(beat) = &head.beat else { return };
    for route in routes.guarded() {
        route.builds.changes.note_epoch(beat.state.epoch(route).map(|it| it.epoch), age, now);
    }
}
