//! Looks at the catalog again whenever the schema may have changed.
//!
//! Invariant: what the last look found wrong stands as a problem, until a later one finds
//! it mended.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::judgement::findings::Findings;
use super::judgement::inspection::inspect;
use crate::cache::{Coverage, Standing};
use crate::context::Context;
use crate::postgres::{Database, Error};
use crate::problems::Problem;

const WHILE_WELL: Duration = Duration::from_secs(30);
const WHILE_AT_FAULT: Duration = Duration::from_secs(2);
const WHILE_FAILING: Duration = Duration::from_millis(500);
const SHORTEST_REST: Duration = Duration::from_millis(500);

/// Makes known what the last look at the catalog found wrong.
pub fn publish_findings(context: &Context, outcome: Result<Findings, Error>) {
    let found: Vec<_> = match outcome {
        Ok(found) => (found.faults.into_iter().map(|it| (it.kind.problem(), it.text)))
            .chain(found.warnings.into_iter().map(|it| (Problem::Unfollowed, it)))
            .collect(),
        Err(error) => vec![(Problem::Postgres, error.to_string())],
    };
    for kind in [Problem::Postgres, Problem::Unfollowed] {
        let texts = found.iter().filter(|(it, _)| *it == kind).map(|(_, text)| text.clone());
        context.cache.metrics.problems.replace(kind, &texts.collect::<Vec<_>>());
    }
    context.feed.view.lock().warnings = found.into_iter().map(|(_, text)| text).collect();
}

pub async fn keep_planning(context: Arc<Context>, database: Arc<Database>) {
    let (mut has_failed, mut rest) = (false, Duration::ZERO);
    loop {
        let routes = context.cache.routes();
        let planned = || routes.iter().filter(|route| route.config.has_tables());
        let is_unsettled = has_failed || planned().any(|route| route.plan().is_err());
        let is_at_fault =
            planned().any(|it| it.standing() != Standing::Sound && !it.config.kind.is_observed());
        let pause = match () {
            () if is_unsettled => WHILE_FAILING.max(rest),
            () if is_at_fault => WHILE_AT_FAULT.max(rest),
            () => WHILE_WELL.mul_f64(0.8 + fastrand::f64() * 0.4),
        };
        let is_asked = tokio::time::timeout(pause, context.cache.replan.notified()).await.is_ok();
        // The leader watches the catalog for the routes that it covers, and a change ends their epoch.
        let is_watched = planned().all(|route| route.coverage() == Coverage::Live)
            && context.feed.view.lock().warnings.is_empty();
        if is_watched && !is_asked && !is_unsettled {
            continue;
        }
        let began = Instant::now();
        let outcome = inspect(&context, &context.cache.routes(), &database).await;
        has_failed = !outcome.as_ref().is_ok_and(|it| !it.is_incomplete);
        rest = if has_failed { Duration::ZERO } else { WHILE_WELL.min(began.elapsed() * 4) };
        publish_findings(&context, outcome);
        tokio::time::sleep(SHORTEST_REST).await;
    }
}
