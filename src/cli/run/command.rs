//! `snowshed run`. Invariant: only a fault in the settings stops it from starting; a server that
//! is down does not.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

use super::admission::admit_at_start;
use super::reload::Reloader;
use crate::admin::{Admin, KeyAccess, Phase};
use crate::app::Parts;
use crate::cache::keep_tracking;
use crate::cli::log::Log;
use crate::cli::options::Options;
use crate::config::{Config, Deployment};
use crate::feed::{ChangeStream, end_trial, start_feed};
use crate::fleet::{keep_filters, keep_served_routes};
use crate::net::{Address, Listener};
use crate::proxy::Server;
use crate::redis::start_discovery;

const HAND_OVER: Duration = Duration::from_secs(3);
const ADMISSION_RETRY: Duration = Duration::from_millis(500);

pub async fn run(options: &Options, log: &Log) -> Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let (text, config) = (options.file_contents(), Arc::new(options.load()?));
    if config.redis.url.deployment == Deployment::Single(config.listen.clone()) {
        bail!(
            "the Redis URL is snowshed's own address, {}; point it at the real Redis",
            config.listen
        );
    }
    rlimit::increase_nofile_limit(u64::MAX).ok();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled =
        async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
    let (mut listener, admin_listener) =
        (bind(&config.listen, "listen").await?, bind(&config.admin, "admin").await?);
    let (listen, admin_address) = (listener.address()?, admin_listener.address()?);
    let parts = Parts::new(&config)?;
    let admin = Rc::new(Admin {
        context: parts.context.clone(),
        membership: parts.membership.clone(),
        key_access: KeyAccess::new(parts.context.topology.clone()),
        started_at: Instant::now(),
        phase: Cell::new(Phase::Starting),
        workers: OnceCell::new(),
        dropped_log_lines: log.dropped.clone(),
    });
    spawn_local(admin.clone().serve(admin_listener));

    let (stop, stopped) = watch::channel(false);
    let mut is_admitted = tokio::select! {
        is_admitted = start(&config, &parts) => is_admitted?,
        () = signalled() => return Ok(()),
    };
    let server = Server::start(&config, &parts.context).context("cannot start the workers")?;
    admin.workers.get_or_init(|| server.heartbeats.clone());
    admin.phase.set(Phase::Serving);
    let redis = &config.redis.url.deployment;
    tracing::info!(%listen, admin = %admin_address, %redis, routes = config.routes.len(), "snowshed {} is serving", env!("CARGO_PKG_VERSION"));

    let shutdown = async {
        signalled().await;
        tracing::info!("shutting down");
        admin.phase.set(Phase::Draining);
        timeout(config.shutdown_delay, signalled()).await.ok();
    };
    let reloader = Reloader { options, started_with: &config, parts: &parts, server: &server };
    let mut election = None;
    // Until Postgres answers, nothing is loaded or purged. What it then says can still refuse the config.
    let admission = async {
        while !is_admitted {
            tokio::time::sleep(ADMISSION_RETRY).await;
            is_admitted = admit_at_start(&config, &parts).await?;
        }
        election = begin_upkeep(&parts, stopped);
        std::future::pending::<Result<()>>().await
    };
    tokio::select! {
        refusal = admission => return refusal,
        never = reloader.keep_reloading(&mut hangup, text) => never,
        () = shutdown => drop(listener),
        () = server.accept(&mut listener) => bail!("a worker has died"),
    }
    // The lead goes last: if there is no other sidecar, these clients still need it.
    tokio::select! {
        () = server.drain() => {}
        () = signalled() => tracing::warn!("stopping at once, on a second signal"),
    }
    stop.send_replace(true);
    parts.membership.leave().await;
    if let Some(election) = election {
        timeout(HAND_OVER, election).await.ok();
        let stream = ChangeStream::new(&parts.context.cache, &parts.redis);
        end_trial(parts.database()?, &stream, parts.membership.size.get() != 1).await;
    }
    Ok(())
}

pub async fn bind(address: &Address, setting: &str) -> Result<Listener> {
    Listener::bind(address).await.map_err(|error| {
        anyhow::anyhow!("cannot listen on {address}: {error}; choose another with --{setting}")
    })
}

/// Gives whether the routes have been admitted.
async fn start(
    config: &Config,
    parts @ Parts { context, redis, membership, .. }: &Parts,
) -> Result<bool> {
    start_discovery(&context.topology).await;
    let is_admitted = admit_at_start(config, parts).await?;
    if !parts.table.is_empty() {
        membership.join().await;
        start_feed(&context.feed, redis).await;
        spawn_local(keep_tracking(context.cache.clone(), context.topology.clone()));
        if let Some(database) = &context.database {
            spawn_local(keep_filters(context.clone(), database.clone(), membership.clone()));
        }
    }
    Ok(is_admitted)
}

/// Gives the election's task, if it stands for the lead.
fn begin_upkeep(
    parts @ Parts { context, redis, table, .. }: &Parts,
    stopped: watch::Receiver<bool>,
) -> Option<JoinHandle<()>> {
    let database = context.database.clone().filter(|_| !table.is_empty())?;
    spawn_local(keep_served_routes(context.clone(), database, redis.clone()));
    parts.plan_and_stand(stopped)
}
