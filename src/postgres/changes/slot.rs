//! Takes hold of the replication slot, making or mending it first if need be.
//!
//! Invariant: a slot that skips any of the log starts later than Redis's position, which tells
//! the leader to purge.

use std::time::Duration;

use super::replication::{BRIEF, Replication};
use crate::postgres::catalog::slots::Slot;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::database::Database;
use crate::postgres::connect::names::Names;
use crate::postgres::connect::session::Purpose;
use crate::postgres::error::Error;

/// Making a slot waits for every open transaction that has written.
const CREATION_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const IN_USE: [&str; 2] = ["55006", "42710"];

/// A slot that is streaming to us.
pub struct Held {
    pub wire: Replication,
    pub slot: Slot,
    /// The system's identifier and timeline.
    pub lineage: String,
}

impl Database {
    /// Logs in as the feed would, and asks for nothing that changes anything.
    pub async fn try_replication(&self) -> Result<(), Error> {
        let mut wire = Replication::connect(self).await?;
        wire.command("IDENTIFY_SYSTEM", BRIEF).await?;
        wire.close().await;
        Ok(())
    }
}

/// Nothing, if another sidecar has it. A durable slot that is still at `stuck_at` skips ahead.
pub async fn hold_slot(
    database: &Database,
    control: &mut Connection,
    stuck_at: Option<u64>,
) -> Result<Option<Held>, Error> {
    let (names, slots) = (&database.names, control.slots(&database.names).await?);
    let durable = slots.iter().find(|slot| !slot.temporary && slot.name == names.slot);
    if durable.map_or(!slots.is_empty(), |slot| slot.holder.is_some()) {
        return Ok(None);
    }
    let name = if durable.is_some() { &names.slot } else { &names.trial_slot };
    let holding = async {
        match durable {
            Some(slot) if slot.lost => replace(database, "it fell too far behind").await?,
            Some(slot) if slot.confirmed <= stuck_at => skip_backlog(database).await?,
            _ => {}
        }
        start(database, name, durable.is_some()).await
    };
    let (wire, lineage) = match holding.await {
        Err(error) if error.is(&IN_USE) => return Ok(None),
        started => started?,
    };
    let slot = control.slots(names).await?.into_iter().find(|slot| slot.name == *name);
    let slot = slot.ok_or_else(|| Error::Unreachable("the slot vanished".into()))?;
    Ok(Some(Held { wire, slot, lineage }))
}

async fn start(
    database: &Database,
    slot: &str,
    durable: bool,
) -> Result<(Replication, String), Error> {
    let (mut wire, slot) = (Replication::connect(database).await?, identifier(slot));
    let mut system = wire.command("IDENTIFY_SYSTEM", BRIEF).await?;
    system.truncate(2);
    if !durable {
        let create =
            format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        wire.command(&create, CREATION_TIMEOUT).await?;
    }
    let publication = identifier(&database.names.publication);
    let options = format!("proto_version '1', publication_names '{publication}'");
    match wire
        .command(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})"), BRIEF)
        .await
    {
        // Postgres has given the slot up, for a reason that the catalog does not show.
        Err(error) if durable && error.is(&["55000"]) => {
            replace(database, &error.to_string()).await?;
            Err(error)
        }
        outcome => outcome.map(|_| (wire, system.join(":"))),
    }
}

/// Moving a slot decodes no rows, and unlike making one, waits for no transaction.
async fn skip_backlog(database: &Database) -> Result<(), Error> {
    tracing::warn!(
        "moving the replication slot past what cannot be read; the routes will be purged"
    );
    let mut connection = database.connect(Purpose::Setup).await?;
    let advance = format!(
        "select pg_replication_slot_advance('{}', pg_current_wal_lsn())",
        database.names.slot
    );
    let outcome = connection.execute(&advance).await;
    connection.close().await;
    match outcome {
        Err(error @ Error::Said { .. }) if !error.is(&IN_USE) => {
            replace(database, &error.to_string()).await
        }
        outcome => outcome,
    }
}

async fn replace(database: &Database, why: &str) -> Result<(), Error> {
    tracing::warn!("replacing the replication slot, because {why}");
    let mut connection = database.connect(Purpose::Setup).await?;
    let (names, Names { slot, trial_slot, .. }) = (&database.names, &database.names);
    // The long wait comes first, so that a sidecar which is stopped in it leaves a durable slot.
    let create = match connection
        .execute(&format!(
            "select pg_create_logical_replication_slot('{trial_slot}', 'pgoutput', true)"
        ))
        .await
    {
        Ok(()) => format!(
            "select pg_copy_logical_replication_slot('{trial_slot}', '{slot}', false); select pg_drop_replication_slot('{trial_slot}')"
        ),
        // No slot is free.
        Err(error) if error.is(&["53400"]) => names.create_slot(),
        Err(error) => return Err(error),
    };
    connection.execute(&format!("{} {create}", names.drop_slot())).await?;
    connection.close().await;
    Ok(())
}
