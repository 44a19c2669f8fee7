//! `snowshed learn`. Invariant: the config goes to stdout, once, after the signal that ends the relays.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use tokio::signal::unix::{SignalKind, signal};

use super::init::proposed_config::ProposedConfig;
use super::options::{RelayAddresses, Servers};
use super::run::command::bind;
use super::terminal::complain;
use crate::config::Deployment;
use crate::learning::{Libraries, Relays, Watcher, conclude, print_accounts, review};
use crate::postgres::Purpose;

const REDRAW: Duration = Duration::from_millis(200);
/// Where stderr is a log.
const BETWEEN_LINES: Duration = Duration::from_secs(10);

pub async fn learn(servers: &Servers, addresses: &RelayAddresses) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled =
        async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let mut config = ProposedConfig::new(servers)?;
    match &config.redis.deployment {
        Deployment::Cluster { .. } => bail!(
            "a Cluster's clients would go round the relay; learn on one Redis, and the routes will suit the Cluster too"
        ),
        Deployment::Single(address) if *address == addresses.listen => {
            bail!("the Redis URL is the relay's own address; point it at the real Redis")
        }
        _ => {}
    }
    let (redis, database) = (config.connect_to_redis().await?, Arc::clone(&config.database));
    let mut connection = database.connect(Purpose::Control).await?;
    let at_start = Libraries::of_database(&mut connection, &database.names).await?;
    connection.close().await;
    let relays = Relays::new(Watcher::new(at_start.clone()), &redis, database.clone()).await?;
    let listeners = (
        bind(&addresses.listen, "listen").await?,
        bind(&addresses.postgres_listen, "postgres-listen").await?,
    );
    let (for_redis, for_postgres) = (listeners.0.address()?, listeners.1.address()?);
    complain(format_args!(
        "Point the application at {for_redis} for Redis and {for_postgres} for Postgres, both without TLS."
    ));
    complain("Start from an empty cache, use the application, and then press Ctrl-C.");
    tokio::select! {
        () = relays.serve(listeners.0, listeners.1) => {}
        () = show_progress(&relays) => {}
        () = signalled() => {}
    }

    let counts = relays.watcher.borrow().counts;
    complain(format_args!("{counts}. Checking the routes against Postgres."));
    if counts.statements == 0 || counts.reads == 0 {
        config.note("the application must use both relays, and one of them heard nothing");
    }
    if counts.unwatched > 0 {
        config.note(format!(
            "{} keys, statements or connections were past a limit, and went unwatched",
            counts.unwatched
        ));
    }
    // What has been learnt is printed even if Postgres has gone, as a test suite's may have.
    relays.watcher.borrow_mut().stop();
    let (mut accounts, mut connection) = (None, None);
    let checking = async {
        let connection = connection.insert(database.connect(Purpose::Control).await?);
        let libraries = Libraries::of_database(connection, &database.names).await?;
        let accounts = accounts.insert(conclude(&relays.watcher.borrow(), &libraries));
        review(accounts, connection, &database).await
    };
    let outcome = tokio::select! {
        outcome = checking => outcome.map_err(|error| error.to_string()),
        () = signalled() => Err("of a second signal".into()),
    };
    if let Err(why) = &outcome {
        config
            .note(format!("the routes were not all checked, because {why}; run `snowshed check`"));
    }
    let accounts = accounts.unwrap_or_else(|| conclude(&relays.watcher.borrow(), &at_start));
    config.note_observing(
        &accounts,
        if counts.builds == 0 {
            "the application built no value; empty its cache, and use it for longer"
        } else {
            "the comments say why"
        },
    );
    config.print(&print_accounts(&accounts), connection.filter(|_| outcome.is_ok())).await
}

async fn show_progress(relays: &Relays) {
    let (spinner, mut shown) = (
        ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear),
        (Default::default(), Instant::now()),
    );
    loop {
        tokio::time::sleep(REDRAW).await;
        let counts = relays.watcher.borrow().counts;
        spinner.set_message(counts.to_string());
        if !std::io::stderr().is_terminal()
            && counts != shown.0
            && shown.1.elapsed() > BETWEEN_LINES
        {
            complain(counts);
            shown = (counts, Instant::now());
        }
    }
}
