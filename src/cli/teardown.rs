//! `snowshed teardown`. Invariant: it can be run twice, and takes no slot from a sidecar.

use anyhow::{Result, bail};

use super::terminal::say;
use crate::app::Parts;
use crate::config::{Config, Faults};
use crate::feed::ChangeStream;
use crate::postgres::{Purpose, remove_outbox};
use crate::redis::start_discovery;

pub async fn teardown(config: &Config) -> Result<()> {
    let parts = Parts::new(config)?;
    let (database, names) = (parts.database()?, &parts.database()?.names);
    let mut connection = database.connect(Purpose::Setup).await?;
    let (server, mut slots) = (connection.server(names).await?, connection.slots(names).await?);
    let ours = connection.database_id().await?;
    slots.retain(|slot| slot.ours);
    if slots.iter().any(|slot| slot.holder.is_some()) {
        bail!(
            "a sidecar is using the replication slot; stop them all, or run them with changes = \"off\", and try again"
        );
    }
    let steps = [
        (!slots.is_empty(), names.drop_slot(), format!("the slot {}", names.slot)),
        (
            server.publication.is_some(),
            names.drop_publication(),
            format!("the publication {}", names.publication),
        ),
        (
            server.has_outbox,
            remove_outbox(names),
            format!("the outbox {} and its triggers", names.outbox),
        ),
    ];
    let mut faults = Vec::new();
    for (_, statement, what) in steps.iter().filter(|(exists, ..)| *exists) {
        match connection.change(statement).await {
            Ok(_) => say(format_args!("Removed {what}.")),
            Err(error) => faults
                .push(format!("cannot remove {what}; have its owner run `{statement}`: {error}")),
        }
    }
    connection.close().await;
    if !faults.is_empty() {
        bail!(Faults(faults));
    }
    start_discovery(&parts.context.topology).await;
    let stream = ChangeStream::new(&parts.context.cache, &parts.redis);
    if stream.leader_state().await.ok().flatten().is_some_and(|it| it.database == ours) {
        stream.release_namespace().await.ok();
    }
    say(format_args!("Nothing of the namespace {} is left in Postgres.", config.namespace));
    Ok(())
}
