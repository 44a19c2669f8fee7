//! Decides whether a client-loaded key's nil may be given from this process, as for a flag that nobody sets.
//!
//! Invariant: only where there is no build to hold readers for, and no promise rests on counting each miss.

use std::time::{Duration, Instant};

use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;

/// Counts a nil, and gives how long a copy of it may last. A fill then still finds a miss open in the build record.
pub fn life_of_nil(cache: &Cache, route: &Route, key: &[u8], now: Instant) -> Option<Duration> {
    let (kind, builds) = (&route.config.kind, &route.builds);
    // A strict route counts stale misses, and a budget counts nils. With `absent`, each miss may find that there is no row.
    let needs_each_miss = kind.serving().strict
        || route.config.absent.is_some()
        || kind.is_guarded() && cache.loads.limits().is_budget_chosen;
    (!needs_each_miss && builds.holds.note_nil(key, now)).then(|| builds.build_timeout / 4)
}
