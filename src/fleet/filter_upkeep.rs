//! Builds filters, one at a time, when they are missing, in doubt, full or old.
//!
//! Invariant: however often a filter is doubted, its scans take no more than half of the time.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::filter_source::{FilterSource, Obtained, Search};
use super::membership::Membership;
use crate::cache::Coverage;
use crate::context::Context;
use crate::postgres::{Database, Error};
use crate::problems::Problem;

const LOOK_EVERY: Duration = Duration::from_millis(20);
const LONGEST_SEARCH_PAUSE: Duration = Duration::from_millis(500);
const SHORTEST_REST: Duration = Duration::from_millis(500);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
const LONGEST_REST: Duration = Duration::from_secs(600);

pub async fn keep_filters(
    context: Arc<Context>,
    database: Arc<Database>,
    membership: Rc<Membership>,
) {
    let source = FilterSource::new(&context, &database, &membership);
    let answering = async {
        let mut answered = BTreeMap::new();
        loop {
            context.feed.filter_wanted.notified().await;
            source.answer_requests(&mut answered).await;
        }
    };
    tokio::join!(answering, keep_building(&context, &source));
}

async fn keep_building(Context { cache, .. }: &Context, source: &FilterSource) {
    let (mut schedule, mut searches) = (BTreeMap::new(), BTreeMap::new());
    let mut routes = cache.routes();
    loop {
        let earlier = std::mem::replace(&mut routes, cache.routes());
        for gone in earlier.iter().filter(|it| routes.get(it.id).is_none()) {
            cache.metrics.problems.clear(Problem::Filter, &gone.name);
        }
        schedule.retain(|id, _| routes.get(*id).is_some());
        searches.retain(|id, _| routes.get(*id).is_some_and(|it| it.needs_filter_built(false)));
        for route in routes.iter() {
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
            let (name, (search, since)) =
                (&route.name, searches.entry(route.id).or_insert((Search::default(), began)));
            let outcome = match source.obtain(route, &plan, search).await {
                Obtained::NotYet => {
                    *not_before = Instant::now() + LONGEST_SEARCH_PAUSE.min(since.elapsed() / 4);
                    continue;
                }
                Obtained::Copied => Ok(None),
                Obtained::Scanned(outcome) => outcome.map(Some),
            };
            searches.remove(&route.id);
            *rest = match outcome {
                Ok(keys) => {
                    let verb = if keys.is_some() { "built" } else { "copied" };
                    tracing::info!(route = name, keys, took = ?began.elapsed(), "{verb} the filter");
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
