//! Ends a trial, which is a fleet that runs without `snowshed setup`.
//!
//! Invariant: the last sidecar to stop removes the publication that a sidecar made, since a
//! published table refuses updates once it has lost its primary key.

use std::time::{Duration, Instant};

use super::stream::change_stream::ChangeStream;
use crate::postgres::{Database, Error, Purpose};

/// Another sidecar has begun to make its slot by then.
const TAKEOVER: Duration = Duration::from_millis(1000);
const LONGEST: Duration = Duration::from_secs(3);

/// For a process that has given up the lead, if it had it.
pub async fn end_trial(database: &Database, stream: &ChangeStream, has_peers: bool) {
    let patience = if has_peers { TAKEOVER } else { Duration::ZERO };
    let outcome = tokio::time::timeout(LONGEST, remove_publication(database, patience)).await;
    match outcome.map_err(Error::from).flatten() {
        Ok(false) | Err(Error::Unreachable(_)) => {}
        Ok(true) => drop(tokio::time::timeout(TAKEOVER, stream.release_namespace()).await),
        Err(error) => tracing::warn!(
            "cannot remove the trial's publication: {error}; run `snowshed teardown`"
        ),
    }
}

async fn remove_publication(database: &Database, patience: Duration) -> Result<bool, Error> {
    let (mut connection, names) = (database.connect(Purpose::Control).await?, &database.names);
    let publication = connection.server(names).await?.publication;
    let (mut is_abandoned, began) = (publication.is_some_and(|it| it.is_for_trial), Instant::now());
    while is_abandoned {
        is_abandoned = connection.slots(names).await?.is_empty();
        if began.elapsed() >= patience {
            break;
        }
        tokio::time::sleep(patience / 20).await;
    }
    if is_abandoned {
        connection.drop_publication(names).await?;
        tracing::info!("removed the trial's publication");
    }
    connection.close().await;
    Ok(is_abandoned)
}
