//! Keeps a namespace to one database and one Redis.
//!
//! Invariant: a sidecar never leads in a namespace that is another database's. A standby that has
//! been promoted is the same database, and a Redis that has failed over has the same state.

use std::time::{Duration, Instant};

use super::leader::error::LeaderError;
use super::stream::change_stream::ChangeStream;
use super::stream::format::LeaderState;
use crate::postgres::{Connection, Database, DatabaseId, Error, Purpose};

/// By then, a leader has either stored its state again or lost the lead.
const LONGEST_STATELESS_LEAD: Duration = Duration::from_secs(6);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Gives the database that `connection` leads to, unless the last leader followed another.
pub async fn ensure_same_database(
    inherited: Option<&LeaderState>,
    connection: &mut Connection,
    database: &Database,
) -> Result<Option<DatabaseId>, Error> {
    let ours = connection.database_id().await?;
    match (inherited.and_then(|it| it.database.as_ref()), &ours) {
        (Some(theirs), Some(ours)) if theirs != ours => Err(Error::unfit(format!(
            "in this Redis, the namespace {:?} belongs to the database {:?} of {} Postgres cluster; \
             give this deployment a `namespace` of its own, or if its data has really moved here, run `snowshed setup --move`",
            database.names.slot,
            theirs.name,
            if theirs.system == ours.system { "this" } else { "another" },
        ))),
        _ => Ok(ours),
    }
}

/// Fails with `Error::Unfit` if either server has the namespace in use with some other server.
pub async fn ensure_no_stranger(
    stream: &ChangeStream,
    database: &Database,
) -> Result<(), LeaderError> {
    let (mut connection, began) = (database.connect(Purpose::Control).await?, Instant::now());
    let mut state = stream.leader_state().await?;
    while state.is_none() && connection.is_source_held(&database.names).await? {
        if began.elapsed() > LONGEST_STATELESS_LEAD {
            return Err(Error::unfit(format!(
                "in this database, the namespace {:?} is in use by sidecars of another Redis; \
                 give this deployment a `namespace` of its own, or stop those first",
                database.names.slot
            ))
            .into());
        }
        tokio::time::sleep(LOOK_EVERY).await;
        state = stream.leader_state().await?;
    }
    ensure_same_database(state.as_ref(), &mut connection, database).await?;
    connection.close().await;
    Ok(())
}
