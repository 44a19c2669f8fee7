//! `snowshed setup` and `teardown`. Invariant: both can be run twice, and what `--print` shows is
//! exactly what would be run.

use anyhow::{Context, Result, bail};

use super::terminal::{complain, say};
use super::wiring::Parts;
use crate::config::{Changes, Config, Faults};
use crate::postgres::{
    Connection, Database, Method, Purpose, Survey, create_publication, install_outbox,
    publish_table, remove_outbox,
};

pub async fn setup(config: &Config, print: bool) -> Result<()> {
    let parts = Parts::new(config)?;
    let database = parts.database()?;
    let method = parts.feed.method.context("changes = \"off\" needs no setup")?;
    let mut connection = database.connect(Purpose::Setup).await?;
    let survey = connection.survey(database, method, parts.table.configs()).await?;
    let of_routes = parts.table.iter().flat_map(|route| {
        survey.routes[&route.id]
            .obstacles
            .iter()
            .map(|obstacle| format!("route {:?}: {obstacle}", route.name))
    });
    let obstacles: Vec<_> = survey.obstacles.iter().cloned().chain(of_routes).collect();
    let is_possible = survey.obstacles.is_empty()
        && survey.routes.values().any(|it| it.obstacles.is_empty() && !it.watches.is_empty());
    if !print
        && !obstacles.is_empty()
        && (!is_possible || database.settings.changes != Changes::Auto)
    {
        bail!(Faults(obstacles));
    }
    if !print && !is_possible {
        bail!("no route has a table to follow; give query routes `depends_on`");
    }
    obstacles.iter().for_each(|obstacle| complain(format_args!("warning: {obstacle}")));

    let statements = match method {
        Method::Logical => logical_statements(database, &survey, &mut connection, print).await?,
        Method::Outbox => install_outbox(
            &database.names,
            &connection.outbox_schema(&database.names).await?,
            &survey,
        ),
    };
    if print {
        statements.iter().flat_map(|statement| statement.lines()).for_each(say);
        return Ok(());
    }
    for statement in &statements {
        if *statement == database.names.create_slot() {
            complain("creating the slot, which waits for open transactions to end");
        }
        let outcome = tokio::select! {
            outcome = connection.change(statement) => outcome,
            _ = tokio::signal::ctrl_c() => bail!("interrupted; a slot that was being made is dropped"),
        };
        match outcome {
            Err(error) if error.is_permission_denied() => {
                bail!("{error}; add --print to this command, and have a DBA run what it shows")
            }
            outcome => outcome?,
        }
    }
    connection.close().await;
    match method {
        Method::Outbox => {
            say(format_args!("The outbox {} and its triggers are in place.", database.names.outbox))
        }
        Method::Logical => say(format_args!(
            "The publication and the durable slot {} are in place.",
            database.names.slot
        )),
    }
    if method == Method::Logical && statements.contains(&database.names.create_slot()) {
        say(
            "A sidecar that is running moves to the new slot by itself, and purges its routes once.",
        );
    }
    say(
        "Postgres keeps changes for snowshed from now on, even while none runs. `snowshed teardown` ends that.",
    );
    Ok(())
}

/// The slot comes last: it cannot read a part of the log that has no publication.
async fn logical_statements(
    database: &Database,
    survey: &Survey,
    connection: &mut Connection,
    for_a_dba: bool,
) -> Result<Vec<String>> {
    let names = &database.names;
    let own = survey
        .routes
        .values()
        .filter(|it| for_a_dba || it.obstacles.is_empty())
        .flat_map(|it| &it.unpublished);
    let others = survey.routes.values().filter(|_| for_a_dba).flat_map(|it| &it.unowned);
    let tables: std::collections::BTreeSet<_> = own.chain(others).collect();
    let slot = connection.slots(names).await?.into_iter().find(|slot| slot.name == names.slot);
    let is_lost = slot.as_ref().is_some_and(|slot| slot.lost);
    let publication = survey.server.publication.is_none().then(|| create_publication(names));
    let tables = tables.into_iter().map(|table| publish_table(names, table));
    Ok(publication
        .into_iter()
        .chain(tables)
        .chain(is_lost.then(|| names.drop_slot()))
        .chain((slot.is_none() || is_lost).then(|| names.create_slot()))
        .collect())
}

pub async fn teardown(config: &Config) -> Result<()> {
    let parts = Parts::new(config)?;
    let (database, names) = (parts.database()?, &parts.database()?.names);
    let mut connection = database.connect(Purpose::Setup).await?;
    let (server, mut slots) = (connection.server(names).await?, connection.slots(names).await?);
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
    for (_, statement, what) in steps.iter().filter(|(exists, ..)| *exists) {
        connection
            .change(statement)
            .await
            .with_context(|| format!("cannot remove {what}; have its owner run `{statement}`"))?;
        say(format_args!("Removed {what}."));
    }
    connection.close().await;
    say(format_args!("Nothing of the namespace {} is left in Postgres.", config.namespace));
    Ok(())
}
