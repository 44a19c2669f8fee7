//! The leader's eye on the catalog, for the changes that the stream does not show.
//!
//! Invariant: a survey that lists a table as published was taken after it was.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Feed;
use crate::postgres::{
    Connection, Database, Error, Method, Names, Purpose, Survey, create_publication,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);

/// Publishes what can be published now, and says how things then stand.
pub async fn curate(
    feed: &Feed,
    database: &Database,
    method: Method,
    connection: &mut Connection,
) -> Result<Survey, Error> {
    let routes = || feed.cache.routes.iter().map(|route| &route.config);
    let survey = connection.survey(database, method, routes()).await?;
    if method == Method::Outbox || !survey.obstacles.is_empty() {
        return Ok(survey);
    }
    match mend_publication(feed, &database.names, &survey, connection).await {
        Ok(false) => return Ok(survey),
        Ok(true) => {}
        Err(error @ Error::Unreachable(_)) => return Err(error),
        Err(error) => {
            feed.report_trouble(format!("cannot keep the publication up to date: {error}"))
        }
    }
    connection.survey(database, method, routes()).await
}

/// Whether it had anything to do.
async fn mend_publication(
    feed: &Feed,
    names: &Names,
    survey: &Survey,
    connection: &mut Connection,
) -> Result<bool, Error> {
    let unfit = connection.unpublish_the_unfit(names).await?;
    for table in &unfit {
        tracing::warn!(
            table,
            "removing a table with no usable replica identity from the publication, so that it can be updated"
        );
    }
    let followable = (0..survey.routes.len()).filter(|route| survey.can_follow(*route));
    let tables: BTreeSet<_> =
        followable.flat_map(|route| &survey.routes[route].unpublished).collect();
    if !tables.is_empty() && survey.server.publication.is_none() {
        connection.try_change(&create_publication(names)).await?;
    }
    for table in &tables {
        if connection.try_to_publish(names, table).await? {
            tracing::info!(table, "added a table to the publication");
        } else {
            feed.report_trouble(format!(
                "{table} cannot be published until the transactions that have written to it end"
            ));
        }
    }
    Ok(!unfit.is_empty() || !tables.is_empty())
}

/// Puts each new survey in `latest`. Returns only on a failure.
pub async fn keep_curating(
    feed: Arc<Feed>,
    database: Arc<Database>,
    method: Method,
    latest: Rc<Cell<Option<Survey>>>,
) -> Error {
    let watching = async {
        let mut connection = database.connect(Purpose::Control).await?;
        let mut pause = LOOK_EVERY;
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            let survey = curate(&feed, &database, method, &mut connection).await?;
            // One obstacle is that commits would wait for this very feed.
            if let Some(obstacle) = survey.obstacles.first() {
                feed.replan.notify_one();
                return Err::<std::convert::Infallible, _>(Error::unfit(obstacle.as_str()));
            }
            latest.set(Some(survey));
            // A large catalog, or a lock that keeps timing out, is tried less often.
            pause = (began.elapsed() * 10).clamp(LOOK_EVERY, LOOK_EVERY * 10);
        }
    };
    let Err(error) = watching.await;
    error
}
