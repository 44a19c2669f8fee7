//! Finds out whether a build that readers are waiting for has a row at all. The filter cannot tell
//! of one that has been deleted.
//!
//! Invariant: a key is looked up at most once between changes in half a minute, at low priority, and
//! "no row" is remembered only if no change has overtaken the query.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::cache::Cache;
use crate::cache::load::scheduler::Priority;
use crate::cache::local::local_cache::LocalValue;
use crate::cache::routes::coverage::Coverage;
use crate::cache::routes::route::RoutedKey;

/// Most builds have ended by then.
pub const CHECK_AFTER: Duration = Duration::from_millis(100);

/// Starts a lookup in the background, unless there has been one.
pub fn check_row(cache: &Arc<Cache>, routed @ RoutedKey { route, key }: &RoutedKey, now: Instant) {
    if route.coverage() != Coverage::Live
        || route.with_plan(|plan| plan.row_check.is_some()) != Ok(true)
        || !cache.routes().is_loadable(route, key)
        || !route.builds.holds.take_row_check(key, now)
    {
        return;
    }
    let (cache, RoutedKey { route, key }) = (cache.clone(), routed.clone());
    tokio::task::spawn_local(async move {
        let reservation = cache.local.reserve(&route, &key, now);
        if let Ok(None) =
            cache.loads.load(&route, &key, Priority::Low, now + cache.loads.timeout).await
        {
            let life = route.config.kind.loading().negative_ttl;
            cache.local.store(&route, &key, reservation, LocalValue::Absent, life, Instant::now());
        }
    });
}
