//! Builds filters, one at a time, when they are missing, in doubt, full or old.
//!
//! Invariant: a route that expects a feed is scanned only while the feed is live, so each key is
//! either in the scan or announced after the new filter began to listen.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Cache, Coverage, RouteState};
use crate::postgres::{Database, Error, Plan, Purpose};
use crate::problems::Problem;

const LOOK_EVERY: Duration = Duration::from_millis(20);
const SHORTEST_REST: Duration = Duration::from_millis(500);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(600);

pub async fn keep_filters(cache: Arc<Cache>, database: Arc<Database>) {
    let mut schedule = vec![(Instant::now(), Instant::now(), SHORTEST_REST); cache.routes.len()];
    loop {
        for (route, (built_at, not_before, rest)) in cache.routes.iter().zip(&mut schedule) {
            if !route.wants_filter() {
                route.filter.discard();
                if std::mem::replace(rest, SHORTEST_REST) != SHORTEST_REST {
                    cache.metrics.problems.clear(Problem::Filter, &route.config.name());
                }
                continue;
            }
            let is_old = route.coverage() == Coverage::Unfollowed
                && built_at.elapsed() >= route.config.rebuild_every;
            let is_due =
                is_old || route.filter.soundness() != Some(true) || route.filter.is_overfull();
            let (Ok(plan), began) = (route.plan(), Instant::now()) else { continue };
            if !is_due || began < *not_before || route.coverage().is_doubtful() {
                continue;
            }
            let outcome = build(route, &plan, &database).await;
            route.filter.finish(outcome.is_ok());
            let name = route.config.name();
            *rest = match outcome {
                Ok(keys) => {
                    tracing::info!(route = name, keys, took = ?began.elapsed(), "built the filter");
                    cache.metrics.problems.clear(Problem::Filter, &name);
                    *built_at = began;
                    SHORTEST_REST
                }
                Err(error) => {
                    let text = format!(
                        "route {name:?}: cannot build the filter, so keys that do not exist cost queries: {error}; run `snowshed check`"
                    );
                    cache.metrics.problems.raise(Problem::Filter, &name, text);
                    if is_old {
                        route.filter.doubt();
                    }
                    // A bad row will be there next time too, at the end of the same long scan.
                    let is_lasting = error.is_about_data() || matches!(error, Error::TimedOut);
                    if is_lasting {
                        (*rest * 2).clamp(REST_AFTER_FAILURE, LONGEST_REST)
                    } else {
                        REST_AFTER_FAILURE
                    }
                }
            };
            // However often doubt is cast, scans take no more than half of the time.
            *not_before = Instant::now() + began.elapsed().max(*rest);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

async fn build(route: &RouteState, plan: &Plan, database: &Database) -> Result<u64, Error> {
    let mut connection = database.connect(Purpose::Scan).await?;
    connection.wait_for_turn(&database.names).await?;
    let rows = connection.count_keys(plan).await?;
    let bloom = route.filter.begin(rows, route.config.false_positive_rate);
    connection.scan_keys(plan, &route.config.key, |key| bloom.add(key)).await?;
    connection.close().await;
    Ok(rows)
}
