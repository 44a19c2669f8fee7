//! Builds filters, one at a time, when they are missing, in doubt, full or old.
//!
//! Invariant: however often a filter is doubted, its scans take no more than half of the time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::cache::Cache;
use crate::cache::routes::coverage::Coverage;
use crate::cache::routes::route::Route;
use crate::postgres::{Database, Error, Plan, Purpose};
use crate::problems::Problem;

const LOOK_EVERY: Duration = Duration::from_millis(20);
const SHORTEST_REST: Duration = Duration::from_millis(500);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(600);

pub async fn keep_filters(cache: Arc<Cache>, database: Arc<Database>) {
    let mut schedule = BTreeMap::new();
    loop {
        for route in cache.routes.iter() {
            let (built_at, not_before, rest) =
                schedule.entry(route.id).or_insert((Instant::now(), Instant::now(), SHORTEST_REST));
            if !route.wants_filter() {
                route.filter.discard();
                if std::mem::replace(rest, SHORTEST_REST) != SHORTEST_REST {
                    cache.metrics.problems.clear(Problem::Filter, &route.name);
                }
                continue;
            }
            let is_old = route.coverage() == Coverage::Unfollowed
                && built_at.elapsed() >= route.config.rebuild_every;
            let (Ok(plan), began) = (route.plan(), Instant::now()) else { continue };
            if !route.needs_filter_built(is_old) || began < *not_before {
                continue;
            }
            let outcome = build(route, &plan, &database).await;
            route.filter.finish(outcome.is_ok());
            let name = &route.name;
            *rest = match outcome {
                Ok(keys) => {
                    tracing::info!(route = name, keys, took = ?began.elapsed(), "built the filter");
                    cache.metrics.problems.clear(Problem::Filter, name);
                    *built_at = began;
                    SHORTEST_REST
                }
                Err(error) => {
                    let text = format!(
                        "route {name:?}: cannot build the filter, so keys that do not exist cost queries: {error}; run `snowshed check`"
                    );
                    cache.metrics.problems.raise(Problem::Filter, name, text);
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
            *not_before = Instant::now() + began.elapsed().max(*rest);
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

async fn build(route: &Route, plan: &Plan, database: &Database) -> Result<u64, Error> {
    let mut connection = database.connect(Purpose::Scan).await?;
    connection.wait_for_turn(&database.names).await?;
    let rows = connection.count_keys(plan).await?;
    let bloom = route.filter.begin(rows, route.config.false_positive_rate);
    connection.scan_keys(plan, |key| bloom.add(key)).await?;
    connection.close().await;
    Ok(rows)
}
