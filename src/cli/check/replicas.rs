//! Whether each listed replica can serve loads, and how far behind it is.
//!
//! Invariant: a replica that is only down or behind is no fault, since its loads go to the primary.

use std::time::{Duration, Instant};

use super::report::Report;
use crate::postgres::{Connection, Database, Error, Purpose};

const PATIENCE: Duration = Duration::from_secs(1);

pub async fn check_replicas(database: &Database, report: &mut Report) -> Result<(), Error> {
    if database.replicas.is_empty() {
        return Ok(());
    }
    let mut control = database.connect(Purpose::Control).await?;
    for (at, replica) in database.replicas.iter().enumerate() {
        let (name, others) = (&replica.name, database.replicas.len() - 1);
        match lag(database, at, &mut control).await {
            Ok(Some(lag)) => report.fine(format_args!(
                "the replica {name} is {} ms behind, so it can take {}",
                lag.as_millis(),
                if others == 0 {
                    "all loads".into()
                } else {
                    format!("one load in {}", others + 1)
                }
            )),
            Ok(None) => report.warning(format_args!(
                "the replica {name} is over a second behind, so it takes no loads for now"
            )),
            Err(error) if error.is_permanent() => report.fault(format_args!(
                "the replica {name} takes no loads: {error}; correct `replicas` in [postgres]"
            )),
            Err(error) => {
                report.warning(format_args!("the replica {name} takes no loads for now: {error}"))
            }
        }
    }
    control.close().await;
    Ok(())
}

/// How long it takes to replay what the primary has now.
async fn lag(
    database: &Database,
    replica: usize,
    control: &mut Connection,
) -> Result<Option<Duration>, Error> {
    let mut connection = database.connect_to_replica(replica, Purpose::Load).await?;
    let (primary, began, mut lag) =
        (control.primary_place().await?, Instant::now(), Some(Duration::ZERO));
    while connection.replayed(&primary).await? < primary.flushed && lag.is_some() {
        tokio::time::sleep(Duration::from_millis(1)).await;
        lag = Some(began.elapsed()).filter(|it| *it < PATIENCE);
    }
    connection.close().await;
    Ok(lag)
}
