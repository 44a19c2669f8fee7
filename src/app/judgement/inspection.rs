//! One look at the catalog: each route's SQL, whether its changes can be followed, and its standing.
//!
//! Invariant: it changes nothing in Postgres. A route gets a new plan only together with the
//! judgement of that plan, and keeps both if either cannot be had just now.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::findings::{Fault, FaultKind, Findings};
use super::route_judge::{Judgement, RouteJudge};
use crate::cache::{Route, RouteTable, Standing};
use crate::context::Context;
use crate::postgres::{Connection, Database, Derivation, Error, Plan, Purpose, Survey};

pub async fn inspect(
    context: &Context,
    routes: &RouteTable,
    database: &Database,
) -> Result<Findings, Error> {
    let outcome = try_inspect(context, routes, database).await;
    if let Err(error) = &outcome {
        routes.iter().for_each(|route| route.set_plan(Err(error.to_string().into())));
    }
    outcome
}

async fn try_inspect(
    context: &Context,
    routes: &RouteTable,
    database: &Database,
) -> Result<Findings, Error> {
    let mut connection = database.connect(Purpose::Control).await?;
    connection.identity.ensure_primary()?;
    let mut findings = Findings::default();
    routes.iter().for_each(|route| route.note_time_zone(connection.is_in_utc));
    let derivations = connection.derive_all(database, routes.configs()).await?;
    for (route, derived) in
        routes.iter().filter_map(|it| Some((it, derivations.get(&it.id)?.as_ref().ok()?)))
    {
        route
            .reads_tables
            .store(derived.reads_tables() || route.config.kind.serving().strict, SeqCst);
    }
    let survey = match context.followed_database() {
        Some(_) => Some(connection.survey(database, None, routes.configs(), &derivations).await?),
        None => None,
    };
    if let Some(survey) = &survey {
        judge_server(routes, survey, &mut findings);
        findings.warnings.extend(unfit_tables(&mut connection, database, survey).await?);
        context.feed.view.lock().retained_wal = survey.retained_wal;
    }
    for route in routes.iter().filter(|route| route.config.has_tables()) {
        let (plan, mut found) = match judge_route(
            &mut connection,
            database,
            survey.as_ref(),
            route,
            derivations[&route.id].clone(),
        )
        .await
        {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(error) => {
                route.set_plan(Err(error.to_string().into()));
                findings.is_incomplete = true;
                continue;
            }
            Ok(judged) => judged,
        };
        if let Some(survey) = &survey {
            judge_feed(route, survey, plan.as_ref().err(), &mut found);
        }
        let lacks_feed =
            route.expects_feed() && survey.as_ref().is_some_and(|it| !it.can_follow(route.id));
        let standings = found.faults.iter().map(|it| it.kind.standing());
        route.set_standing(
            standings
                .chain(lacks_feed.then_some(Standing::NoFeed))
                .max()
                .unwrap_or(Standing::Sound),
        );
        if plan.is_ok() {
            route.can_have_filter.store(found.can_have_filter, SeqCst);
        }
        match found.faults.iter().find(|it| it.kind == FaultKind::SecretExposed) {
            Some(fault) => route.withdraw_plan(fault.text.as_str().into()),
            None => routes.set_plan(route, plan.map_err(|error| error.to_string().into())),
        }
        findings.faults.append(&mut found.faults);
        findings.warnings.append(&mut found.warnings);
        findings.advice.append(&mut found.advice);
        route.is_admitted.fetch_or(!findings.faults.iter().any(|it| it.is_of(route)), SeqCst);
    }
    context.feed.reassess(Instant::now());
    connection.close().await;
    Ok(Findings { survey, ..findings })
}

/// Fails only for a reason that may pass.
async fn judge_route(
    connection: &mut Connection,
    database: &Database,
    survey: Option<&Survey>,
    route: &Route,
    derivation: Result<Arc<Derivation>, Error>,
) -> Result<(Result<Plan, Error>, Judgement), Error> {
    let names = &database.names;
    let plan = match async { connection.plan(&route.config, derivation?, names).await }.await {
        Err(error) if error.is_permanent() => {
            let fault = Fault::new(route, route.config.source.setting(), FaultKind::Broken, &error);
            return Ok((Err(error), Judgement { faults: vec![fault], ..Judgement::default() }));
        }
        plan => plan?,
    };
    for column in &plan.text_columns {
        match connection.sample_separated_values(column).await {
            Ok(sample) => route.evidence.note_sample(&plan.codec, column.placeholder, &sample),
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(_) => {}
        }
    }
    let found = RouteJudge { connection, names, survey, route, plan: &plan }.judge().await?;
    Ok((Ok(plan), found))
}

/// A route that only observes changes nothing, and so can do without a feed.
fn judge_server(routes: &RouteTable, survey: &Survey, findings: &mut Findings) {
    let followed = || routes.iter().filter(|route| route.expects_feed());
    let texts = survey.obstacles.iter().map(|it| format!("changes cannot be followed: {it}"));
    if followed().any(|route| !route.config.kind.is_observed()) {
        let otherwise = or_no_feed(followed().map(|it| &**it));
        let fault = |text| Fault { route: None, setting: "changes", kind: FaultKind::NoFeed, text };
        findings.faults.extend(texts.map(|text| fault(text + otherwise)));
    } else if followed().next().is_some() {
        findings.warnings.extend(texts);
    }
}

fn judge_feed(route: &Route, survey: &Survey, broken: Option<&Error>, found: &mut Judgement) {
    let (name, route_survey) = (&route.name, &survey.routes[&route.id]);
    let mut obstacles = route_survey.own_obstacles();
    obstacles.retain(|it| broken.is_none_or(|error| error.to_string() != *it));
    for text in obstacles.iter().map(|it| format!("changes cannot be followed: {it}")) {
        let setting = match &route.config.source {
            source if source.table().is_some() => "table",
            source if source.depends_on().is_empty() => source.setting(),
            _ => "depends_on",
        };
        match route.config.kind.is_observed() {
            true => found.warnings.push(format!("route {name:?}: {text}")),
            false => {
                let text = text + or_no_feed([route]);
                found.faults.push(Fault::new(route, setting, FaultKind::NoFeed, text))
            }
        }
    }
    found.warnings.extend(route_survey.half_triggered.iter().map(|table| {
        format!("route {name:?}: the outbox's trigger on {table} misses writes under session_replication_role = replica; run `snowshed setup` as its owner")
    }));
}

/// The leader removes them by itself from a publication that the role owns.
async fn unfit_tables(
    connection: &mut Connection,
    database: &Database,
    survey: &Survey,
) -> Result<Vec<String>, Error> {
    if survey.server.publication.as_ref().is_none_or(|it| it.owned) {
        return Ok(Vec::new());
    }
    let publication = &database.names.publication;
    let warning = |table| {
        format!(
            "{table} is published and has no usable replica identity, so the application cannot update it; give it a primary key, or have a DBA run ALTER PUBLICATION {publication} DROP TABLE {table}"
        )
    };
    Ok(connection.unfit_tables(&database.names).await?.into_iter().map(warning).collect())
}

/// The other way out, unless a route has asked never to be stale.
fn or_no_feed<'a>(routes: impl IntoIterator<Item = &'a Route>) -> &'static str {
    match routes.into_iter().any(|it| it.config.kind.serving().strict) {
        true => "",
        false => ". If a value may be as old as its `ttl`, set consistency = \"ttl\" on the route",
    }
}
