//! The leader's eye on the catalog, for the changes that the stream does not show.
//!
//! Invariant: a survey that lists a table as published was taken after it was.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Feed;
use crate::postgres::{
    Connection, Database, Error, Method, Purpose, Survey, create_publication, publish_table,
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
    let followable = (0..survey.routes.len()).filter(|route| survey.can_follow(*route));
    let mut tables: Vec<_> =
        followable.flat_map(|route| &survey.routes[route].unpublished).collect();
    if tables.is_empty() {
        return Ok(survey);
    }
    if survey.server.publication.is_none() {
        connection.try_change(&create_publication(&database.names)).await?;
    }
    tables.sort();
    tables.dedup();
    for table in tables {
        if connection.try_change(&publish_table(&database.names, table)).await? {
            tracing::info!(table, "added a table to the publication");
        } else {
            feed.report_trouble(format!(
                "{table} cannot be published until the transactions that have written to it end"
            ));
        }
    }
    connection.survey(database, method, routes()).await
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
            match curate(&feed, &database, method, &mut connection).await {
                Ok(survey) => latest.set(Some(survey)),
                Err(error @ Error::Unreachable(_)) => {
                    return Err::<std::convert::Infallible, _>(error);
                }
                Err(error) => {
                    feed.report_trouble(format!("cannot keep the publication up to date: {error}"))
                }
            }
            // A large catalog, or a lock that keeps timing out, is tried less often.
            pause = (began.elapsed() * 10).clamp(LOOK_EVERY, LOOK_EVERY * 10);
        }
    };
    let Err(error) = watching.await;
    error
}
