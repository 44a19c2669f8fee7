//! Reads the catalog for the leader, to find the changes that the stream does not show.
//!
//! Invariant: a survey that lists a table as published was taken after it was.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::route_derivations::RouteDerivations;
use crate::cache::RouteTable;
use crate::feed::feed::Feed;
use crate::postgres::{
    Connection, Database, Error, Method, Names, Purpose, Survey, create_trial_publication,
    publish_table, rearm_trigger, unpublish_table,
};
use crate::problems::Problem;

const STAMP_EVERY: Duration = Duration::from_millis(330);
/// For what has been left undone, such as a table that was too busy to publish.
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For what no stamp shows, such as a renamed type.
const LOOK_ANYWAY_AFTER: Duration = Duration::from_secs(30);

/// Publishes what can be published now, and says how things then stand.
pub async fn poll_catalog(
    feed: &Feed,
    table: &RouteTable,
    database: &Database,
    derivations: &mut RouteDerivations,
    connection: &mut Connection,
    mut may_wait: bool,
) -> Result<Survey, Error> {
    let definitions = derivations.refresh(table, database, connection).await?;
    let look = async |connection: &mut Connection| {
        let survey = connection.survey(database, None, table.configs(), &derivations.known).await;
        connection.forget_catalog();
        survey
    };
    let mut survey = look(connection).await?;
    let updated = match survey.method {
        _ if !survey.obstacles.is_empty() => return Ok(survey),
        Method::Logical => {
            update_publication(feed, &database.names, &survey, connection, &mut may_wait).await
        }
        Method::Outbox => {
            restore_triggers(&database.names, &survey, connection, &mut may_wait).await
        }
    };
    match updated {
        Ok(false) => feed.clear_leaders_trouble(),
        Ok(true) => survey = look(connection).await?,
        Err(error @ Error::Unreachable(_)) => return Err(error),
        Err(error) => {
            feed.report_trouble(format!(
                "cannot keep the publication or the triggers up to date: {error}"
            ));
            survey = look(connection).await?;
        }
    }
    for (route, definitions) in definitions {
        match definitions {
            _ if !survey.can_follow(route.id) => {}
            Ok(definitions) => {
                survey.routes.entry(route.id).or_default().definitions = Some(definitions)
            }
            Err(error) => {
                let text = format!(
                    "route {:?}: a change to its functions, views or types would go unseen: {error}; let the role read pg_catalog",
                    route.name
                );
                feed.cache.metrics.problems.raise_briefly(Problem::Catalog, &route.name, text);
            }
        }
    }
    Ok(survey)
}

/// Whether it had anything to do. The trigger's new revision purges its routes.
async fn restore_triggers(
    names: &Names,
    survey: &Survey,
    connection: &mut Connection,
    may_wait: &mut bool,
) -> Result<bool, Error> {
    let tables = survey.routes.values().flat_map(|route_survey| {
        route_survey
            .families
            .iter()
            .flat_map(|it| it.iter())
            .filter(|it| it.owned && route_survey.half_triggered.contains(&it.name))
    });
    let tables: BTreeSet<_> = tables.map(|table| &*table.name).collect();
    for table in &tables {
        if connection.try_between_writers(table, &rearm_trigger(names, table), may_wait).await? {
            tracing::info!(table, "made the outbox's trigger fire for every session again");
        }
    }
    Ok(!tables.is_empty())
}

/// Whether it had anything to do.
async fn update_publication(
    feed: &Feed,
    names: &Names,
    survey: &Survey,
    connection: &mut Connection,
    may_wait: &mut bool,
) -> Result<bool, Error> {
    let is_ours = survey.server.publication.as_ref().is_some_and(|it| it.owned);
    let unfit = if is_ours { connection.unfit_tables(names).await? } else { Vec::new() };
    for table in &unfit {
        tracing::warn!(
            table,
            "removing a table with no usable replica identity from the publication, so that it can be updated"
        );
        connection.try_change(&unpublish_table(names, table)).await?;
    }
    let followable = survey.followable();
    let tables: BTreeSet<_> =
        followable.flat_map(|route| &survey.routes[&route].unpublished).collect();
    if !tables.is_empty() && survey.server.publication.is_none() {
        connection.try_change(&create_trial_publication(names)).await?;
    }
    for table in &tables {
        if connection.try_between_writers(table, &publish_table(names, table), may_wait).await? {
            tracing::info!(table, "added a table to the publication");
        } else {
            feed.report_trouble(format!(
                "{table} cannot be published until the transactions that have written to it, or locked it, end"
            ));
        }
    }
    Ok(!unfit.is_empty() || !tables.is_empty())
}

/// Puts each new survey in `latest`. Returns only on a failure.
pub async fn keep_polling_catalog(
    feed: &Feed,
    table: &RouteTable,
    database: &Database,
    (method, mut relations): (Method, BTreeSet<u32>),
    mut derivations: RouteDerivations,
    latest: &Cell<Option<Survey>>,
) -> Error {
    let watching = async {
        let mut connection = database.connect(Purpose::Control).await?;
        let (mut due, mut last_stamp, mut may_wait) = (Instant::now() + RETRY_AFTER, None, false);
        let mut connected_under = None;
        loop {
            if !derivations.has_backlog() {
                tokio::time::sleep(STAMP_EVERY).await;
            }
            // It is taken first, so that it shows whatever the look is too early for.
            let stamp = match connection.catalog_stamp(&relations, &database.names).await {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                stamp => stamp.ok(),
            };
            // An old session would show half of a changed setting, and so purge its routes twice.
            let defaults = stamp.as_ref().map(|it| it.session_defaults.clone());
            connected_under = connected_under.or_else(|| defaults.clone());
            if (connection.generation != database.current_server.generation()
                || defaults.is_some() && defaults != connected_under)
                && let Ok(new) = database.connect(Purpose::Control).await
            {
                connected_under = defaults;
                std::mem::replace(&mut connection, new).close().await;
            }
            let began = Instant::now();
            if stamp == last_stamp && began < due && !derivations.has_backlog() {
                continue;
            }
            (last_stamp, due) = (stamp, began + RETRY_AFTER);
            let survey = match poll_catalog(
                feed,
                table,
                database,
                &mut derivations,
                &mut connection,
                may_wait,
            )
            .await
            {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                // Rows can still be followed meanwhile.
                Err(error) => {
                    let text = format!(
                        "a change to the schema would go unseen, as the catalog cannot be read: {error}"
                    );
                    feed.cache.metrics.problems.raise_briefly(Problem::Catalog, "survey", text);
                    continue;
                }
                Ok(survey) => survey,
            };
            if survey.method != method {
                return Err(Error::unfit("`snowshed setup` has made another kind of feed"));
            }
            // One obstacle is that commits would wait for this very feed.
            if let Some(obstacle) = survey.obstacles.first() {
                feed.cache.replan.notify_one();
                return Err::<std::convert::Infallible, _>(Error::unfit(obstacle.as_str()));
            }
            // Only once the leader knows what is left to do.
            may_wait = survey
                .routes
                .values()
                .any(|it| !it.unpublished.is_empty() || !it.half_triggered.is_empty());
            let is_settled = !may_wait && derivations.is_settled() && last_stamp.is_some();
            // A large catalog, or a lock that keeps timing out, is tried less often.
            let rest = if is_settled {
                LOOK_ANYWAY_AFTER
            } else {
                (began.elapsed() * 10).clamp(RETRY_AFTER, RETRY_AFTER * 10)
            };
            // That stamp did not cover the new ones, which may have changed since.
            last_stamp.take_if(|_| survey.relations() != relations);
            (relations, due) = (survey.relations(), Instant::now() + rest);
            latest.set(Some(survey));
        }
    };
    let Err(error) = watching.await;
    error
}
