//! Reads the catalog for each route's SQL and for whether its changes can be followed.
//!
//! Invariant: it changes nothing in Postgres, and runs again whenever the schema may have.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Feed, Journal};
use crate::cache::Coverage;
use crate::config::Changes;
use crate::postgres::{Database, Error, Purpose, Survey};

const WHILE_WELL: Duration = Duration::from_secs(30);
const WHILE_FAILING: Duration = Duration::from_millis(500);
const SHORTEST_REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Findings {
    /// Reasons not to start.
    pub faults: Vec<String>,
    /// Reasons why a route lives on TTLs and deletes.
    pub warnings: Vec<String>,
    pub survey: Option<Survey>,
}

/// Plans every route, and surveys its tables if a feed is wanted.
pub async fn inspect(feed: &Feed, database: &Database) -> Result<Findings, Error> {
    let outcome = try_inspect(feed, database).await;
    if let Err(error) = &outcome {
        feed.cache.routes.iter().for_each(|route| route.set_plan(Err(error.to_string().into())));
    }
    outcome
}

async fn try_inspect(feed: &Feed, database: &Database) -> Result<Findings, Error> {
    let routes = &feed.cache.routes;
    let mut connection = database.connect(Purpose::Control).await?;
    let (mut findings, mut broken) = (Findings::default(), HashMap::new());
    for (id, route) in routes.iter().enumerate().filter(|(_, route)| route.config.has_sql()) {
        let plan = connection.plan(&route.config, &database.names).await;
        match &plan {
            Err(error @ Error::Unreachable(_)) => return Err(error.clone()),
            Err(error) if error.is_permanent() => {
                findings.faults.push(format!("route {:?}: {error}", route.config.name()));
                broken.insert(id, error.to_string());
            }
            _ => {}
        }
        route.set_plan(plan.map_err(|error| error.to_string().into()));
    }
    if let Some(method) = feed.method {
        let survey =
            connection.survey(database, method, routes.iter().map(|route| &route.config)).await?;
        let insists = |strict: bool| strict || database.settings.changes != Changes::Auto;
        let mut report = |is_fault: bool, text: String| {
            if is_fault { &mut findings.faults } else { &mut findings.warnings }.push(text)
        };
        if survey.routes.iter().any(|footing| !footing.families.is_empty()) {
            for obstacle in &survey.obstacles {
                report(
                    insists(routes.iter().any(|route| route.config.strict)),
                    format!("changes cannot be followed: {obstacle}"),
                );
            }
        }
        for (id, route) in routes.iter().enumerate() {
            for obstacle in survey.routes[id]
                .own_obstacles()
                .into_iter()
                .filter(|it| broken.get(&id) != Some(it))
            {
                report(
                    insists(route.config.strict),
                    format!(
                        "route {:?}: changes cannot be followed: {obstacle}",
                        route.config.name()
                    ),
                );
            }
        }
        feed.view.lock().followable =
            (0..routes.len()).map(|route| survey.can_follow(route)).collect();
        feed.view.lock().retained_wal = survey.retained_wal;
        feed.reassess();
        findings.survey = Some(survey);
    }
    connection.close().await;
    Ok(findings)
}

impl Feed {
    /// Logs each of `troubles` that was not among the last ones.
    pub fn warn_of(&self, troubles: Vec<String>) {
        let mut view = self.view.lock();
        troubles
            .iter()
            .filter(|trouble| !view.warned_of.contains(trouble))
            .for_each(|trouble| tracing::warn!("{trouble}"));
        view.warned_of = troubles;
    }
}

pub async fn keep_planning(feed: Arc<Feed>, database: Arc<Database>, journal: Journal) {
    let mut has_failed = false;
    loop {
        let routes =
            feed.cache.routes.iter().filter(|route| !route.config.dependencies().is_empty());
        for route in routes.filter(|route| route.coverage() == Coverage::Unfollowed) {
            journal.note_unfollowed(&route.config.name()).await.ok();
        }
        let lacks_a_plan =
            feed.cache.routes.iter().any(|route| route.config.has_sql() && route.plan().is_err());
        let pause = if has_failed || lacks_a_plan {
            WHILE_FAILING
        } else {
            WHILE_WELL.mul_f64(0.8 + fastrand::f64() * 0.4)
        };
        tokio::time::timeout(pause, feed.replan.notified()).await.ok();
        let outcome = inspect(&feed, &database).await;
        has_failed = outcome.is_err();
        feed.warn_of(outcome.map_or_else(
            |error| vec![error.to_string()],
            |found| [found.faults, found.warnings].concat(),
        ));
        tokio::time::sleep(SHORTEST_REST).await;
    }
}
