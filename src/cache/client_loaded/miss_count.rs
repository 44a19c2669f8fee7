//! Enters a miss in its key's build record.
//!
//! Invariant: a miss that Redis could not be told of is remembered here as not counted.

use bytes::Bytes;

use super::clock::now;
use super::record_call::{MissKind, RecordCall, RecordedMiss};
use super::write::KeyHistory;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::Priority;
use crate::cache::routes::route::RoutedKey;

/// Gives the value if one has appeared, and the reader can have it instead.
pub async fn count_miss(
    invalidator: &Invalidator,
    routed: &RoutedKey,
    kind: MissKind,
) -> Option<Bytes> {
    let (RoutedKey { route, key }, builds, asked_at) = (routed, &routed.route.builds, now());
    let own = builds.misses.begin_call(key, invalidator.era(), asked_at);
    let call = RecordCall::miss(kind, builds.holds.patience(), builds.refresh_window(), own);
    let outcome = invalidator.records.run(routed, call).await;
    let outcome = outcome.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
    let receipt =
        if let Some(RecordedMiss::Counted(receipt)) = outcome { Some(receipt) } else { None };
    builds.misses.end_call(key, own, receipt, now());
    if let Some(RecordedMiss::Value(value)) = outcome {
        return Some(value);
    }
    route.metrics.refreshes.add(usize::from(kind == MissKind::Refresh));
    if kind != MissKind::Reread {
        if receipt.is_some() && !builds.misses.is_recorded(key, asked_at) {
            builds.allowance.take(key, asked_at);
        }
        builds.misses.open(
            key,
            kind == MissKind::Probe,
            receipt.map(|it| (own, it)),
            asked_at,
            now(),
        );
    }
    None
}

/// Whether Redis may be given a lease and a record for the miss. If not, it has been dealt with.
pub fn admit_to_redis(RoutedKey { route, key }: &RoutedKey, priority: Priority) -> bool {
    let (builds, now) = (&route.builds, now());
    // A key that seems to have no row gets them only once the application has filled it.
    let may_be_filled = priority != Priority::Low
        || builds.misses.latest_build(key, now).is_some_and(|it| it.fills > 0);
    if may_be_filled && builds.allowance.has_room(now) || builds.misses.is_recorded(key, now) {
        return true;
    }
    // Any other fill is judged by whether its row has changed, like one that answers no miss.
    if route.config.kind.serving().strict || route.history(key, now) != KeyHistory::Unchanged {
        builds.misses.open(key, false, None, now, now);
    }
    false
}
