//! Reads the catalog for each route's SQL and for whether its changes can be followed.
//!
//! Invariant: it changes nothing in Postgres, and runs again whenever the schema may have.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::feed::Feed;
use crate::cache::{Coverage, Route, RouteTable};
use crate::config::{Changes, RouteConfig, RouteId, Source};
use crate::postgres::{Connection, Database, Error, Plan, Purpose, Survey, TableRead};
use crate::problems::Problem;

const WHILE_WELL: Duration = Duration::from_secs(30);
const WHILE_FAILING: Duration = Duration::from_millis(500);
const SHORTEST_REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Findings {
    /// Reasons not to start.
    pub faults: Vec<String>,
    /// Reasons why a route lives on TTLs and deletes.
    pub warnings: Vec<String>,
    /// Changes that a followed route would miss.
    pub unfollowed_reads: Vec<(RouteId, String)>,
    pub survey: Option<Survey>,
}

/// Plans every route, and surveys its tables if a feed is wanted.
pub async fn inspect(
    feed: &Feed,
    routes: &RouteTable,
    database: &Database,
) -> Result<Findings, Error> {
    let outcome = try_inspect(feed, routes, database).await;
    if let Err(error) = &outcome {
        routes.iter().for_each(|route| route.set_plan(Err(error.to_string().into())));
    }
    outcome
}

async fn try_inspect(
    feed: &Feed,
    routes: &RouteTable,
    database: &Database,
) -> Result<Findings, Error> {
    let mut connection = database.connect(Purpose::Control).await?;
    connection.identity.ensure_primary()?;
    let (mut findings, mut broken) = (Findings::default(), HashMap::new());
    for route in routes.iter().filter(|route| route.config.needs_postgres()) {
        let plan = connection.plan(&route.config, &database.names).await;
        match &plan {
            Err(error @ Error::Unreachable(_)) => return Err(error.clone()),
            Err(error) if error.is_permanent() => {
                findings.faults.push(format!("route {:?}: {error}", route.name));
                broken.insert(route.id, error.to_string());
            }
            _ => {}
        }
        routes.set_plan(route, plan.map_err(|error| error.to_string().into()));
    }
    if let Some(method) = feed.method {
        let survey = connection.survey(database, method, routes.configs()).await?;
        let insists = |strict: bool| strict || database.settings.changes != Changes::Auto;
        let mut report = |is_fault: bool, text: String| {
            if is_fault { &mut findings.faults } else { &mut findings.warnings }.push(text)
        };
        if survey.routes.values().any(|route_survey| !route_survey.families.is_empty()) {
            for obstacle in &survey.obstacles {
                report(
                    insists(routes.iter().any(|route| route.config.strict)),
                    format!("changes cannot be followed: {obstacle}"),
                );
            }
        }
        for route in routes.iter() {
            for obstacle in survey.routes[&route.id]
                .own_obstacles()
                .into_iter()
                .filter(|it| broken.get(&route.id) != Some(it))
            {
                report(
                    insists(route.config.strict),
                    format!("route {:?}: changes cannot be followed: {obstacle}", route.name),
                );
            }
        }
        for route in routes.iter().filter(|route| survey.can_follow(route.id)) {
            let spots = unfollowed_reads(&mut connection, route, &survey).await?;
            findings.unfollowed_reads.extend(
                spots.into_iter().map(|text| (route.id, format!("route {:?}: {text}", route.name))),
            );
        }
        routes.iter().for_each(|route| route.set_followable(survey.can_follow(route.id)));
        feed.view.lock().retained_wal = survey.retained_wal;
        feed.reassess(Instant::now());
        findings.survey = Some(survey);
    }
    connection.close().await;
    Ok(findings)
}

async fn unfollowed_reads(
    connection: &mut Connection,
    route: &Route,
    survey: &Survey,
) -> Result<Vec<String>, Error> {
    let (plan, mut read) = (route.plan().ok(), Vec::new());
    let lookups = plan.iter().flat_map(|plan| plan.lookups.values().map(|it| &*it.sql));
    for sql in plan.as_deref().and_then(Plan::sql).into_iter().chain(lookups) {
        let tables = match connection.tables_read(sql).await {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            tables => tables.unwrap_or_default(),
        };
        read.extend(tables.into_iter().filter(|it| !read.contains(it)).collect::<Vec<_>>());
    }
    let tables =
        read.iter().filter(|table| table.can_be_followed() && !survey.watches(route.id, table));
    let triggers = survey.routes[&route.id].half_triggered.iter().map(|table| {
        format!("the outbox's trigger on {table} misses writes under session_replication_role = replica; run `snowshed setup` as its owner")
    });
    Ok(tables
        .map(|table| format!("it reads {}", left_out(&route.config, table)))
        .chain(triggers)
        .collect())
}

/// Names a table that a route reads and does not follow, and what to do.
pub fn left_out(route: &RouteConfig, table: &TableRead) -> String {
    let (name, entry) = (&table.name, toml::Value::from(&*table.name));
    match route.source {
        _ if !table.can_be_followed() => format!(
            "{name}, whose changes cannot be followed, so a value can be as old as its `ttl`"
        ),
        Source::Table { .. } => format!(
            "{name}, whose changes are not followed; make it a query route, with both tables in `depends_on`"
        ),
        _ => format!(
            "{name}, whose changes are not followed; add {{ table = {entry} }} to `depends_on`, with `columns` if a change should not purge the route"
        ),
    }
}

/// Makes known what the last look at the catalog found wrong.
pub fn publish_findings(feed: &Feed, outcome: Result<Findings, Error>) {
    let (faults, warnings) = match outcome {
        Ok(found) => (
            found.faults,
            found
                .warnings
                .into_iter()
                .chain(found.unfollowed_reads.into_iter().map(|(_, text)| text))
                .collect(),
        ),
        Err(error) => (vec![error.to_string()], Vec::new()),
    };
    feed.cache.metrics.problems.replace(Problem::Postgres, &faults);
    feed.cache.metrics.problems.replace(Problem::Unfollowed, &warnings);
    feed.view.lock().warnings = [faults, warnings].concat();
}

pub async fn keep_planning(feed: Arc<Feed>, database: Arc<Database>) {
    let mut has_failed = false;
    loop {
        let routes = feed.cache.routes();

        let planned = || routes.iter().filter(|route| route.config.needs_postgres());
        let lacks_a_plan = planned().any(|route| route.plan().is_err());
        let pause = if has_failed || lacks_a_plan {
            WHILE_FAILING
        } else {
            WHILE_WELL.mul_f64(0.8 + fastrand::f64() * 0.4)
        };
        let is_asked = tokio::time::timeout(pause, feed.cache.replan.notified()).await.is_ok();
        // The leader watches the catalog for the routes that it covers, and a change ends their epoch.
        let is_watched = planned().all(|route| route.coverage() == Coverage::Live)
            && feed.view.lock().warnings.is_empty();
        if is_watched && !is_asked && !has_failed && !lacks_a_plan {
            continue;
        }
        let outcome = inspect(&feed, &feed.cache.routes(), &database).await;
        has_failed = outcome.is_err();
        publish_findings(&feed, outcome);
        tokio::time::sleep(SHORTEST_REST).await;
    }
}
