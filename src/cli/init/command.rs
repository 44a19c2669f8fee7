//! `snowshed init`. Invariant: it only reads, and one table that makes no route does not stop the others.

use anyhow::{Result, bail};
use indicatif::ProgressBar;

use super::children_route::children_route;
use super::proposed_config::ProposedConfig;
use super::table_route::table_route;
use crate::cli::options::Servers;
use crate::config::Faults;
use crate::learning::{print_accounts, review, sample_database};
use crate::postgres::{Connection, Purpose};
use crate::redis::{Client, Keyspace};
use crate::resp::Request;

pub async fn init(
    servers: &Servers,
    tables: &[String],
    with_children: bool,
    from_redis: bool,
) -> Result<()> {
    let mut config = ProposedConfig::new(servers)?;
    let mut connection = config.database.connect(Purpose::Control).await?;
    let routes = match tables {
        _ if from_redis => routes_from_redis(&mut config, &mut connection).await?,
        [] => bail!(
            "name the tables to cache, or add --from-redis; this database has: {}",
            connection.table_names(200).await?.join(" ")
        ),
        _ => routes_for_tables(&mut config, &mut connection, tables, with_children).await?,
    };
    config.print(&routes, Some(connection)).await
}

async fn routes_for_tables(
    config: &mut ProposedConfig<'_>,
    connection: &mut Connection,
    tables: &[String],
    with_children: bool,
) -> Result<String> {
    let (names, notes) = (&config.database.names, &mut config.notes);
    let (mut text, mut unknown, mut unfit) = (String::new(), Vec::new(), Vec::new());
    for table in tables {
        let route = match connection.relation(table, names).await {
            Ok(table) if with_children => children_route(&table, connection, names, notes).await,
            Ok(table) => table_route(&table, notes),
            Err(error) => {
                unknown.push(error.to_string());
                continue;
            }
        };
        match route {
            Ok(route) => text += &route,
            Err(fault) => unfit.push(fault.to_string()),
        }
    }
    if !unknown.is_empty() || text.is_empty() {
        bail!(Faults([unknown, unfit].concat()));
    }
    notes.extend(unfit.into_iter().map(|why| format!("left out: {why}")));
    Ok(text)
}

async fn routes_from_redis(
    config: &mut ProposedConfig<'_>,
    connection: &mut Connection,
) -> Result<String> {
    let (redis, database) = (config.connect_to_redis().await?, config.database.clone());
    let (progress, keyspace, mut accounts) =
        (ProgressBar::new_spinner(), Keyspace::new("snowshed"), Vec::new());
    for db in databases(&redis, config).await {
        accounts.extend(
            sample_database(&redis.in_db(db), &keyspace, connection, &database.names, &progress)
                .await?,
        );
    }
    progress.finish_and_clear();
    review(&mut accounts, connection, &database).await?;
    config.note_observing(&accounts, "`snowshed learn` can find more, by watching the application");
    Ok(print_accounts(&accounts))
}

/// The URL's, or if that names none, every one that has keys.
async fn databases(redis: &Client, config: &mut ProposedConfig<'_>) -> Vec<u32> {
    let (named, info) =
        (config.redis.db, redis.raw(None, Request::new(&["INFO", "keyspace"])).await);
    let info = String::from_utf8_lossy(info.as_deref().unwrap_or_default()).into_owned();
    if info.starts_with('-') && named == 0 {
        config.note("only database 0 was sampled, as INFO was refused; for another, end the URL in its number, such as /1");
    }
    let listed =
        info.lines().filter_map(|line| line.strip_prefix("db")?.split(':').next()?.parse().ok());
    match listed.collect::<Vec<_>>() {
        listed if named == 0 && !listed.is_empty() => listed,
        _ => vec![named],
    }
}
