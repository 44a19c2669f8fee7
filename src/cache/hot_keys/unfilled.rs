//! Decides whether a client-loaded key's nil may be given from this process, as for a flag that nobody sets.
//!
//! Invariant: only where holding readers has already failed, and no promise rests on counting each miss.

use std::time::{Duration, Instant};

use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;

/// So many nils for one build show that nobody is waiting for it.
const NILS_TO_COPY: u32 = 4;

/// How long a copy of the nil may last. A fill then still finds a miss open in the build record.
pub fn life_of_nil(cache: &Cache, route: &Route, key: &[u8], now: Instant) -> Option<Duration> {
    let (kind, build) = (&route.config.kind, route.builds.misses.latest_build(key, now));
    // A strict route counts stale misses, and a budget counts nils.
    let counts_each_miss =
        kind.serving().strict || kind.is_guarded() && cache.loads.limits().is_budget_chosen;
    let is_never_filled =
        build.is_none_or(|it| it.misses >= NILS_TO_COPY && it.filled_at.is_none());
    (is_never_filled && !counts_each_miss).then(|| route.builds.build_timeout / 4)
}
