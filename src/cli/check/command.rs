//! `snowshed check`. Invariant: it changes nothing, and one fault does not hide the next.

use std::process::ExitCode;

use anyhow::Result;

use super::encodings::check_encodings;
use super::postgres::check_postgres;
use super::redis::check_redis;
use super::replicas::check_replicas;
use super::report::{Format, Report};
use crate::app::{Parts, inspect};
use crate::cli::options::Options;

use crate::config::{Config, RouteConfig};
use crate::postgres::{Database, Error};
use crate::redis::start_discovery;

pub async fn check(options: &Options, format: Format) -> Result<ExitCode> {
    let mut report = Report::printed_as(format);
    match options.load() {
        Ok(config) => {
            report.fine(format_args!("the settings are valid; routes: {}", config.routes.len()));
            if config.routes.is_empty() {
                report.warning("with no routes this is a plain proxy, and Postgres is not checked; is --config missing?");
            }
            check_overlaps(&config.routes, &mut report);
            let parts = Parts::new(&config)?;
            start_discovery(&parts.context.topology).await;
            check_redis(&config, &parts, &mut report).await;
            if let Some(database) = &parts.context.database
                && let Err(error) = check_database(&config, &parts, database, &mut report).await
            {
                let remedy = if matches!(error, Error::Unfit(_)) {
                    ""
                } else {
                    "; check `url` in [postgres]"
                };
                report.fault(format_args!("{error}{remedy}"));
            }
            // Whatever stops this has been reported.
            check_encodings(&config, &parts, parts.table.iter(), None, &mut report).await.ok();
        }
        Err(faults) => faults.0.iter().for_each(|fault| report.fault(fault)),
    }
    report.conclude();
    Ok(if report.failures() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn check_database(
    config: &Config,
    parts: &Parts,
    database: &Database,
    report: &mut Report,
) -> Result<(), Error> {
    let findings = inspect(&parts.context, &parts.table, database).await?;
    findings.faults.iter().for_each(|fault| report.fault(parts.placed(config, fault)));
    findings.warnings.iter().chain(&findings.advice).for_each(|warning| report.warning(warning));
    check_postgres(config, parts, &findings, parts.table.iter(), report).await?;
    check_replicas(database, report).await?;
    parts.ensure_no_stranger().await
}

/// A narrow route above a broad one is the way to write both, and is not reported.
fn check_overlaps(routes: &[RouteConfig], report: &mut Report) {
    for (at, later) in routes.iter().enumerate() {
        for earlier in routes[..at].iter().filter(|earlier| {
            earlier.db == later.db && !later.key.matches(&earlier.key.sample("\0"))
        }) {
            if let Some(key) = earlier.key.overlap(&later.key) {
                let (first, second, key) =
                    (&earlier.key, &later.key, String::from_utf8_lossy(&key));
                report.warning(format_args!("the routes {first} and {second} overlap, and the first takes keys such as {key}; give them different prefixes"));
            }
        }
    }
}
