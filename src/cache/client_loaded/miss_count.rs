//! Enters a miss in its key's build record.
//!
//! Invariant: a miss that Redis could not be told of is remembered here as not counted.

use std::time::Instant;

use bytes::Bytes;

use super::record_store::{MissKind, RecordedMiss};
use super::write::KeyHistory;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::Priority;
use crate::cache::routes::route::RoutedKey;

/// Gives the value if one has appeared, and the reader can have it instead.
pub async fn count_miss(
    invalidator: &Invalidator,
    RoutedKey { route, key }: &RoutedKey,
    kind: MissKind,
) -> Option<Bytes> {
    let (misses, asked_at) = (&route.builds.misses, Instant::now());
    let own = misses.begin_call(key, invalidator.era(), asked_at);
    let outcome = invalidator.records.miss(route, key, kind, own).await;
    let outcome = outcome.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
    let record = if let Some(RecordedMiss::Counted(id)) = outcome { Some(id) } else { None };
    misses.end_call(key, own, record, Instant::now());
    if let Some(RecordedMiss::Value(value)) = outcome {
        return Some(value);
    }
    route.metrics.refreshes.add(usize::from(kind == MissKind::Refresh));
    if kind != MissKind::Reread {
        if record.is_some() && !misses.is_recorded(key, asked_at) {
            route.builds.allowance.take(key, asked_at);
        }
        misses.open(key, record.map(|id| (own, id)), asked_at, Instant::now());
    }
    None
}

/// Whether Redis may be given a lease and a record for the miss. If not, it has been dealt with.
pub fn admit_to_redis(RoutedKey { route, key }: &RoutedKey, priority: Priority) -> bool {
    let (builds, now) = (&route.builds, Instant::now());
    if builds.allowance.has_room(priority, now) || builds.misses.is_recorded(key, now) {
        return true;
    }
    // Any other fill is judged by whether its row has changed, like one that answers no miss.
    if route.config.kind.serving().strict || route.history(key, now) != KeyHistory::Unchanged {
        builds.misses.open(key, None, now, now);
    }
    false
}
