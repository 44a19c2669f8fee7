//! `snowshed check`. Invariant: it changes nothing, and one fault does not hide the next.

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::Result;

use super::check_redis::check_redis;
use super::options::Options;
use super::terminal::say;
use super::wiring::Parts;
use crate::config::{Config, Route, Source};
use crate::feed::inspect;
use crate::postgres::{Connection, Database, Error, Method, Purpose};

#[derive(Default)]
pub struct Report {
    faults: usize,
    warnings: usize,
}

impl Report {
    pub fn fine(&self, text: impl Display) {
        say(format_args!("ok       {text}"));
    }

    /// Something that works, at a risk.
    pub fn warning(&mut self, text: impl Display) {
        self.warnings += 1;
        say(format_args!("warning  {text}"));
    }

    pub fn fault(&mut self, text: impl Display) {
        self.faults += 1;
        say(format_args!("FAULT    {text}"));
    }
}

pub async fn check(options: &Options) -> Result<ExitCode> {
    let mut report = Report::default();
    match options.load() {
        Ok(config) => {
            report.fine(format_args!("the settings are valid; routes: {}", config.routes.len()));
            if config.routes.is_empty() {
                report.warning("with no routes this is a plain proxy, and Postgres is not checked; is --config missing, or its file empty?");
            }
            check_overlaps(&config.routes, &mut report);
            let parts = Parts::new(&config)?;
            check_redis(&config, &parts, &mut report).await;
            if let Some(database) = &parts.feed.database
                && let Err(error) = check_postgres(&config, &parts, database, &mut report).await
            {
                let remedy = if matches!(error, Error::Unfit(_)) {
                    ""
                } else {
                    "; check `url` in [postgres]"
                };
                report.fault(format_args!("{error}{remedy}"));
            }
        }
        Err(faults) => faults.0.iter().for_each(|fault| report.fault(fault)),
    }
    say(format_args!("faults: {}, warnings: {}", report.faults, report.warnings));
    Ok(if report.faults == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A narrow route above a broad one is the way to write both, and is not reported.
fn check_overlaps(routes: &[Route], report: &mut Report) {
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

async fn check_postgres(
    config: &Config,
    parts: &Parts,
    database: &Database,
    report: &mut Report,
) -> Result<(), Error> {
    let mut connection = database.connect(Purpose::Control).await?;
    let server = connection.server(&database.names).await?;
    match server.version / 10_000 {
        major @ 14.. => report.fine(format_args!(
            "Postgres {major} answers, as {} in {}",
            server.role, server.database
        )),
        major => report.fault(format_args!("Postgres is version {major}; upgrade to 14 or later")),
    }
    let findings = inspect(&parts.feed, database).await?;
    findings.faults.iter().chain(&findings.warnings).for_each(|fault| report.fault(fault));
    let mut loads = database.connect(Purpose::Load).await?;
    for (id, route) in config.routes.iter().enumerate().filter(|(_, route)| route.has_sql()) {
        let (name, faults_before) = (route.name(), report.faults);
        match check_index(route, database, &mut connection, report).await {
            // A missing table or column has been reported already.
            Err(Error::Unfit(_)) => {}
            outcome => outcome?,
        }
        if let Ok(plan) = parts.feed.cache.routes[id].plan() {
            match loads.try_out(&plan).await {
                Err(error) if error.is(&["42501"]) => report.fault(format_args!(
                    "route {name:?}: {error}; run GRANT SELECT on it TO {}",
                    server.role
                )),
                Err(error) if !error.is_about_data() => {
                    report.fault(format_args!("route {name:?}: a trial load failed: {error}"))
                }
                _ => {}
            }
            let has_obstacles = findings
                .survey
                .as_ref()
                .is_some_and(|survey| !survey.routes[id].own_obstacles().is_empty());
            if report.faults == faults_before && !has_obstacles {
                let is_followed =
                    findings.survey.as_ref().is_some_and(|survey| survey.can_follow(id));
                report.fine(format_args!(
                    "route {name:?} loads, and {}",
                    if is_followed {
                        "its changes can be followed"
                    } else {
                        "lives on TTLs and deletes"
                    }
                ));
            }
        }
    }
    let uses_a_slot = parts.feed.method == Some(Method::Logical)
        && findings.survey.is_some_and(|it| (0..it.routes.len()).any(|id| it.can_follow(id)));
    if uses_a_slot && server.unlimited_retention {
        report.warning("a stalled slot could keep WAL until the disk is full; run ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; and then SELECT pg_reload_conf();");
    }
    if uses_a_slot && connection.slots(&database.names).await?.iter().all(|slot| slot.temporary) {
        report.warning("there is no durable slot, so each change of leader purges the routes; run `snowshed setup` before production");
    }
    tokio::join!(connection.close(), loads.close());
    Ok(())
}

async fn check_index(
    route: &Route,
    database: &Database,
    connection: &mut Connection,
    report: &mut Report,
) -> Result<(), Error> {
    let Source::Table { table, .. } = &route.source else { return Ok(()) };
    let family = connection.family(table, &database.names).await?;
    let columns = route
        .key
        .placeholders()
        .iter()
        .map(|it| family[0].column(&it.name))
        .collect::<Result<Vec<_>, _>>()?;
    let mut stored = family.iter().filter(|table| matches!(table.kind, 'r' | 'm'));
    if stored.any(|table| !columns.iter().any(|column| table.indexed.contains(&column.name))) {
        let (table, columns) = (
            &family[0].name,
            columns.iter().map(|column| column.quoted()).collect::<Vec<_>>().join(", "),
        );
        report.fault(format_args!("route {:?}: no index starts with a key column, so each load reads the whole table; run CREATE INDEX ON {table} ({columns})", route.name()));
    }
    Ok(())
}
