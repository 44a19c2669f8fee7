//! `snowshed purge`. Invariant: it deletes only what any purge would, and returns only when that is done.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::terminal::say;
use crate::app::{Parts, inspect};
use crate::cache::{KeyScanner, Route, ensure_keys_are_known};
use crate::config::Config;
use crate::feed::{ChangeStream, HEARTBEAT_SPREAD, Head};
use crate::redis::start_discovery;

/// A leader acts within this time, if there is one.
const LEADERS_ANSWER: Duration = Duration::from_secs(2);
const LONGEST_PURGE: Duration = Duration::from_secs(600);
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub async fn purge(config: &Config, name: &str) -> Result<()> {
    let parts = Parts::new(config)?;
    let routes: Vec<_> = parts
        .table
        .iter()
        .filter(|it| name == it.name || name == it.config.key.to_string())
        .cloned()
        .collect();
    if routes.is_empty() {
        let names: Vec<_> = parts.table.iter().map(|it| &*it.name).collect();
        bail!("there is no route {name:?} in the config; choose from {}", names.join(", "));
    }
    if routes.iter().any(|it| it.config.kind.is_observed()) {
        bail!(
            "{name} only observes, so its keys may not be a cache; remove `observe` to let snowshed delete them"
        );
    }
    start_discovery(&parts.context.topology).await;
    if let Some(database) = &parts.context.database {
        parts.ensure_no_stranger().await?;
        inspect(&parts.context, &parts.table, database).await?;
    }
    routes.iter().try_for_each(|it| ensure_keys_are_known(it))?;
    // A scan passes over a shard that is down.
    parts.context.topology.check()?;
    let scanner = KeyScanner {
        invalidator: parts.worker_cache.invalidator.clone(),
        table: parts.table.clone(),
    };
    scanner.purge_by_scan(&routes).await?;
    tell_the_fleet(&ChangeStream::new(&parts.context.cache, &parts.redis), &routes).await?;
    for route in &routes {
        say(format_args!("Purged {}.", route.name));
        if route.evidence.keys_left() > 0 {
            say(
                "Some keys that match it were left, as they may be the application's own; settle them with `pattern`, `type` or `except`.",
            );
        }
    }
    Ok(())
}

/// Each sidecar drops what it remembers. The leader begins a new epoch, which also ends fills that are under way.
async fn tell_the_fleet(stream: &ChangeStream, routes: &[Arc<Route>]) -> Result<()> {
    let epochs = async || {
        let state = stream.leader_state().await?;
        anyhow::Ok(Vec::from_iter(
            routes.iter().map(|it| Some(state.as_ref()?.epochs.get(&it.name)?.epoch)),
        ))
    };
    let (before, began) = (epochs().await?, Instant::now());
    stream
        .append(
            None,
            &[],
            &Head {
                purged: BTreeSet::from_iter(routes.iter().map(|it| it.name.clone())),
                ..Head::default()
            },
        )
        .await?;
    loop {
        let is_awaited = |(before, now): (&Option<u32>, Option<u32>)| {
            before.is_some()
                && (now.is_none() || now == *before && began.elapsed() < LEADERS_ANSWER)
        };
        if !before.iter().zip(epochs().await?).any(is_awaited) {
            tokio::time::sleep(HEARTBEAT_SPREAD).await;
            return Ok(());
        }
        if began.elapsed() > LONGEST_PURGE {
            bail!(
                "the keys are gone from Redis, but the leader has yet to cover the route again; see `snowshed top`"
            );
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
