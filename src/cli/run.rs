//! `snowshed run`. Invariant: only a fault in the settings stops it from starting; a server that
//! is down does not.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::admission::{Refusal, admit};
use super::log::Log;
use super::options::Options;
use super::reload::Reloader;
use super::wiring::Parts;
use crate::admin::{Admin, KeyAccess, Phase};
use crate::cache::keep_tracking;
use crate::config::{Config, Deployment, Faults};
use crate::feed::{
    ChangeStream, LeaderError, end_trial, ensure_no_stranger, publish_findings, start_feed,
};
use crate::fleet::{keep_filters, keep_served_routes};
use crate::net::{Address, Listener};
use crate::postgres;
use crate::proxy::Server;
use crate::redis::start_discovery;

const HAND_OVER: Duration = Duration::from_secs(3);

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
        feed: parts.feed.clone(),
        membership: parts.membership.clone(),
        key_access: KeyAccess::new(parts.feed.topology.clone()),
        started_at: Instant::now(),
        phase: Cell::new(Phase::Starting),
        workers: OnceCell::new(),
        dropped_log_lines: log.dropped.clone(),
    });
    spawn_local(admin.clone().serve(admin_listener));

    let (stop, stopped) = watch::channel(false);
    let election = tokio::select! {
        election = start(&config, &parts, stopped) => election?,
        () = signalled() => return Ok(()),
    };
    let server = Server::start(&config, &parts.feed).context("cannot start the workers")?;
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
    tokio::select! {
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
        let stream = ChangeStream::new(&parts.feed.cache, &parts.redis);
        end_trial(parts.database()?, &stream, parts.membership.size.get() != 1).await;
    }
    Ok(())
}

async fn bind(address: &Address, setting: &str) -> Result<Listener> {
    Listener::bind(address).await.map_err(|error| {
        anyhow::anyhow!(
            "cannot listen on {address}: {error}; choose another with `{setting}` or --{setting}"
        )
    })
}

async fn start(
    config: &Config,
    parts @ Parts { feed, redis, membership, .. }: &Parts,
    stopped: watch::Receiver<bool>,
) -> Result<Option<tokio::task::JoinHandle<()>>> {
    start_discovery(&feed.topology).await;
    if let Some(database) = feed.followed_database()
        && let Err(LeaderError::Postgres(error @ postgres::Error::Unfit(_))) =
            ensure_no_stranger(&ChangeStream::new(&feed.cache, redis), database).await
    {
        bail!(error);
    }
    match admit(config, parts).await {
        Err(Refusal::Unfit(faults)) => bail!(Faults(faults)),
        Err(Refusal::Untried(error @ postgres::Error::Unfit(_))) => bail!(error),
        Err(Refusal::Untried(error)) if error.is_permanent() => {
            bail!("{error}; check `url` in [postgres]")
        }
        Err(Refusal::Untried(error)) => publish_findings(feed, Err(error)),
        Ok(findings) => publish_findings(feed, Ok(findings)),
    }
    if feed.cache.routes().is_empty() {
        return Ok(None);
    }
    membership.join().await;
    let election = start_feed(feed, redis, stopped).await;
    spawn_local(keep_tracking(feed.cache.clone(), feed.topology.clone()));
    if let Some(database) = &feed.database {
        spawn_local(keep_filters(feed.clone(), database.clone(), membership.clone()));
        spawn_local(keep_served_routes(feed.clone(), database.clone(), redis.clone()));
    }
    Ok(election)
}
