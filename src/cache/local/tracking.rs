//! Hears from Redis of every write to a local route's keys, whoever made it.
//!
//! Invariant: local values count only within one unbroken period in which every primary reports.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::local_cache::LocalValue;
use crate::cache::cache::Cache;
use crate::problems::Problem;
use crate::redis::{Failure, Topology, Tracked, Tracking};

const RETRY: Duration = Duration::from_millis(100);

pub async fn keep_tracking(cache: Arc<Cache>, topology: Arc<Topology>) {
    loop {
        cache.wait_for_route(|route| route.config.kind.serving().local).await;
        let (routes, mut later) = (cache.routes(), cache.watch_routes());
        let outcome = tokio::select! {
            biased;
            _ = later.wait_for(|it| it.local_prefixes() != routes.local_prefixes()) => Ok(()),
            outcome = track(&cache, &topology, routes.local_prefixes()) => outcome,
        };
        cache.local.restart_tracking(false);
        if let Err(failure) = outcome
            && !failure.is_outage()
        {
            let text = format!(
                "no key is served locally, because {failure}; allow CLIENT TRACKING for snowshed's user"
            );
            cache.metrics.problems.raise_briefly(Problem::Redis, "tracking", text);
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// Returns when the period ends.
async fn track(
    cache: &Arc<Cache>,
    topology: &Arc<Topology>,
    prefixes: Vec<&[u8]>,
) -> Result<(), Failure> {
    let hearer = cache.clone();
    let tracking = Tracking::open(topology, prefixes, move |it| hear(&hearer, it)).await?;
    cache.local.restart_tracking(true);
    tokio::select! {
        outcome = tracking.keep_alive() => outcome,
        outcome = cache.local.catch_ups.serve(async || tracking.catch_up().await) => outcome,
    }
}

fn hear(cache: &Cache, tracked: Tracked<'_>) {
    let key = match tracked {
        Tracked::Key(key) => key,
        Tracked::Flush => return cache.local.restart_tracking(cache.local.tracking().is_some()),
        Tracked::Closed => return cache.local.restart_tracking(false),
    };
    for route in cache
        .routes()
        .iter()
        .filter(|it| it.config.kind.serving().local && it.config.key.matches(key))
    {
        // An expiry or our own fill is reported too, and is no reason to lose a last known value.
        cache.local.forget_if(route, key, |entry| {
            Instant::now() < entry.fresh_until && !matches!(entry.value, LocalValue::LastKnown(_))
        });
    }
}
