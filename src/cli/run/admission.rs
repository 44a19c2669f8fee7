//! Decides whether a config may be served, at a start or a reload.
//!
//! Invariant: a route that is new to the fleet must pass all that `snowshed check` tries, so that
//! a slip stops a rollout. One that the fleet has served is let in whatever is wrong with it, and
//! fails safe, so that a migration does not stop a pod.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::bail;

use crate::app::{Findings, Parts, inspect, publish_findings};
use crate::cli::check::encodings::check_encodings;
use crate::cli::check::postgres::check_postgres;
use crate::cli::check::redis::check_redis;
use crate::cli::check::report::Report;
use crate::config::{Config, Faults};
use crate::fleet::ServedRoutes;
use crate::postgres::Error;

const LONGEST_SAMPLING: Duration = Duration::from_secs(2);

pub enum Rejection {
    /// The new routes do not fit the servers, which a migration may mend.
    Unfit(Vec<String>),
    /// Postgres could not say whether they do.
    Untried(Error),
}

/// False if Postgres cannot say yet.
pub async fn admit_at_start(config: &Config, parts: &Parts) -> anyhow::Result<bool> {
    let outcome = match parts.ensure_no_stranger().await {
        Err(error) => Err(Rejection::Untried(error)),
        // A reload has judged the routes that have taken these ones' place.
        Ok(()) if !Arc::ptr_eq(&parts.table, &parts.context.cache.routes()) => return Ok(true),
        Ok(()) => admit(config, parts).await,
    };
    match outcome {
        Err(Rejection::Unfit(faults)) => bail!(Faults(faults)),
        Err(Rejection::Untried(error @ Error::Unfit(_))) => bail!(error),
        Err(Rejection::Untried(error)) if error.is_permanent() => {
            bail!("{error}; check `url` in [postgres]")
        }
        Err(Rejection::Untried(error)) => {
            parts.table.iter().for_each(|route| route.set_plan(Err(error.to_string().into())));
            publish_findings(&parts.context, Err(error));
            Ok(false)
        }
        Ok(findings) => {
            findings.advice.iter().for_each(|text| tracing::info!("{text}"));
            publish_findings(&parts.context, Ok(findings));
            Ok(true)
        }
    }
}

/// `parts` has the table of `config`'s routes.
pub async fn admit(config: &Config, parts: &Parts) -> Result<Findings, Rejection> {
    let Some(database) = &parts.context.database else { return Ok(Findings::default()) };
    let served = ServedRoutes::new(&parts.context.cache.keyspace, &parts.redis);
    let records = served.list().await;
    let known: Vec<_> =
        parts.table.iter().filter(|it| it.is_admitted.load(SeqCst)).map(|it| it.id).collect();
    let outcome = inspect(&parts.context, &parts.table, database).await;
    let mut new = Vec::new();
    for route in parts.table.iter().filter(|it| it.config.has_tables() && !known.contains(&it.id)) {
        if !records.as_ref().is_ok_and(|records| records.admit(route)) {
            new.push(route);
        }
    }
    let mut report = Report::default();
    let faults = outcome.iter().flat_map(|it| &it.faults);
    for fault in faults.filter(|fault| new.iter().any(|route| fault.is_of(route))) {
        report.fault(parts.placed(config, fault));
    }
    // Without Redis there is no telling which routes are new, and a sound one needs no more.
    if records.is_ok() && !new.is_empty() && report.faults.is_empty() {
        check_redis(config, parts, &mut report).await;
        if let Ok(findings) = &outcome
            && let Err(error @ Error::Unfit(_)) =
                check_postgres(config, parts, findings, new.iter().copied(), &mut report).await
        {
            report.fault(error);
        }
        let deadline = Some(Instant::now() + LONGEST_SAMPLING);
        check_encodings(config, parts, new.iter().copied(), deadline, &mut report).await.ok();
    }
    if !report.faults.is_empty() {
        return Err(Rejection::Unfit(report.faults));
    }
    outcome.map_err(Rejection::Untried)
}
