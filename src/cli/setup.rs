//! `snowshed setup`. Invariant: it can be run twice, what `--print` shows leaves a DBA nothing more
//! to run, and it leaves no feed that nobody reads.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail};

use super::terminal::{complain, say};
use crate::app::Parts;
use crate::config::{Changes, Config, Faults};
use crate::feed::ChangeStream;
use crate::postgres::{
    Connection, Database, Method, Purpose, ServerFacts, Survey, adopt_publication,
    create_publication, grants, install_outbox, publish_table, publishing_for_good, remove_outbox,
    replication_grant,
};
use crate::redis::start_discovery;

#[derive(clap::Args, Clone, Copy)]
pub struct SetupChoices {
    /// Print the SQL and do not run it
    #[arg(long)]
    print: bool,
    /// Make a durable slot even though max_slot_wal_keep_size does not limit it
    #[arg(long)]
    unlimited_wal: bool,
    /// Give the namespace in Redis to this database, after the data has moved here from another
    #[arg(long = "move", conflicts_with = "print")]
    has_moved: bool,
}

const UNLIMITED_WAL: &str = "max_slot_wal_keep_size is unlimited, so a durable slot could fill Postgres's disk while no sidecar runs; \
    run ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; and SELECT pg_reload_conf(); or else add --unlimited-wal";

pub async fn setup(
    config: &Config,
    SetupChoices { print, unlimited_wal, has_moved }: SetupChoices,
) -> Result<()> {
    let parts = Parts::new(config)?;
    let (database, names) = (parts.database()?, &parts.database()?.names);
    parts.context.followed_database().context("changes = \"off\" needs no setup")?;
    let mut connection = database.connect(Purpose::Setup).await?;
    let (server, slots) = (connection.server(names).await?, connection.slots(names).await?);
    let durable = slots.iter().find(|slot| slot.ours && !slot.temporary);
    let method = choose_method(config, database, &server, durable.is_some());
    let derivations = connection.derive_all(database, parts.table.configs()).await?;
    let survey =
        connection.survey(database, Some(method), parts.table.configs(), &derivations).await?;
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
        bail!("no route has a table to follow; give client-loaded routes `table` or `reads`");
    }
    let opening = if print { "as things stand" } else { "warning" };
    obstacles.iter().for_each(|obstacle| complain(format_args!("{opening}: {obstacle}")));

    let mut statements = match method {
        Method::Logical => logical_statements(database, &survey, &mut connection, print).await?,
        Method::Outbox => install_outbox(
            &database.names,
            &connection.outbox_schema(&database.names).await?,
            &survey,
        ),
    };
    if server.unlimited_retention && !unlimited_wal && statements.contains(&names.create_slot()) {
        anyhow::ensure!(print, UNLIMITED_WAL);
        complain(format_args!("warning: {UNLIMITED_WAL}"));
    }
    match database.settings.changes {
        _ if method != Method::Logical || !server.has_outbox => {}
        Changes::Auto => statements.push(remove_outbox(names)),
        // Sidecars with the old setting cannot move off it by themselves.
        _ => complain(
            "warning: the outbox's triggers go on writing; once no sidecar uses them, run this again with changes = \"auto\"",
        ),
    }
    if print {
        let mut rights = BTreeSet::from_iter(replication_grant(&survey));
        for (_, route) in parts.table.configs() {
            rights.extend(grants(&survey, route, &connection.rights(route).await?, names));
        }
        // The slot stays last, and the publication before what joins it.
        let before_slot = statements.iter().position(|it| *it == names.create_slot());
        let at = before_slot.unwrap_or(statements.len());
        statements.splice(at..at, rights);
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
    if has_moved {
        start_discovery(&parts.context.topology).await;
        ChangeStream::new(&parts.context.cache, &parts.redis).release_namespace().await?;
        say(format_args!(
            "The namespace {} is free for this database, and its routes will be purged.",
            config.namespace
        ));
    }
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

/// With `changes = "auto"`, a feed that is there stays, unless a strict route needs the other.
fn choose_method(
    config: &Config,
    database: &Database,
    server: &ServerFacts,
    has_durable_slot: bool,
) -> Method {
    let needs_logical =
        has_durable_slot || config.routes.iter().any(|route| route.kind.serving().strict);
    match database.settings.changes {
        Changes::Outbox => Method::Outbox,
        Changes::Auto if !needs_logical && (server.has_outbox || !server.can_stream()) => {
            Method::Outbox
        }
        _ => Method::Logical,
    }
}

/// The slot comes last: it cannot read a part of the log that has no publication.
async fn logical_statements(
    database: &Database,
    survey: &Survey,
    connection: &mut Connection,
    for_a_dba: bool,
) -> Result<Vec<String>> {
    let names = &database.names;
    let own =
        survey.routes.values().filter(|it| it.obstacles.is_empty()).flat_map(|it| &it.unpublished);
    let tables = match for_a_dba {
        true => publishing_for_good(survey, names),
        false => {
            BTreeSet::from_iter(own).into_iter().map(|table| publish_table(names, table)).collect()
        }
    };
    let slot = connection.slots(names).await?.into_iter().find(|slot| slot.name == names.slot);
    let is_lost = slot.as_ref().is_some_and(|slot| slot.lost);
    let publication = match &survey.server.publication {
        None => Some(create_publication(names)),
        Some(found) => found.is_for_trial.then(|| adopt_publication(names)),
    };
    Ok(publication
        .into_iter()
        .chain(tables)
        .chain(is_lost.then(|| names.drop_slot()))
        .chain((slot.is_none() || is_lost).then(|| names.create_slot()))
        .collect())
}
