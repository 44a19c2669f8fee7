//! Notices when a single address has moved on and left our connections with the old server,
//! through one connection that is as old as any of them.
//!
//! Invariant: an era counts as verified only if that connection led to a primary after it began.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::discovery::ask;
use super::topology::Topology;
use crate::config::Deployment;
use crate::redis::connection::link::Link;
use crate::redis::connection::node::{Failure, Node};
use crate::resp::{self, Value};

const TICK: Duration = Duration::from_millis(50);
const ASK_ROLE_EVERY: Duration = Duration::from_millis(500);
const COMPARE_EVERY: Duration = Duration::from_secs(4);

/// `stream` is a key that is appended to all the time, if there is one.
pub fn start_address_watch(topology: &Arc<Topology>, stream: Option<String>) {
    let Deployment::Single(address) = topology.settings.url.deployment.clone() else { return };
    topology.verified_era.store(Topology::NO_ERA, SeqCst);
    let topology = topology.clone();
    tokio::task::spawn_local(async move {
        loop {
            let node = topology.node_at(&address);
            if node.check().is_ok() && watch(&topology, &node, stream.as_deref()).await.is_ok() {
                topology.reconnect(&node);
            }
            tokio::time::sleep(TICK).await;
        }
    });
}

/// Returns once new connections lead to a primary that the oldest one does not.
async fn watch(topology: &Topology, node: &Node, stream: Option<&str>) -> Result<(), Failure> {
    let connect = || topology.connect_apart(&node.address, topology.credentials());
    let (oldest, mut compared_at) = (connect(), Instant::now());
    while !node.is_retired() {
        let (era, asked_at) = (topology.era(), Instant::now());
        if !is_primary(&oldest).await? {
            topology.verified_era.store(Topology::NO_ERA, SeqCst);
            if is_primary(&connect()).await.unwrap_or(false) {
                return Ok(());
            }
        } else {
            topology.verified_era.store(era, SeqCst);
        }
        if let Some(stream) = stream.filter(|_| compared_at.elapsed() >= COMPARE_EVERY) {
            compared_at = asked_at;
            // Twice, since a flush in between looks the same.
            let has_moved =
                async || leads_elsewhere(&oldest, &connect(), stream).await.unwrap_or(false);
            if has_moved().await && has_moved().await {
                return Ok(());
            }
        }
        while asked_at.elapsed() < ASK_ROLE_EVERY && topology.era() == era {
            tokio::time::sleep(TICK).await;
        }
    }
    Err(Failure::Lost("it was replaced".into()))
}

/// A server that will not say is taken to be one.
async fn is_primary(link: &Link) -> Result<bool, Failure> {
    match ask(link, &["HELLO", "2"]).await {
        Ok(hello) => Ok(hello.field("role").text() != b"replica"),
        Err(Failure::Error(_)) => Ok(true),
        Err(failure) => {
            tokio::time::sleep(if failure.is_outage() { TICK } else { COMPARE_EVERY }).await;
            Err(failure)
        }
    }
}

/// One server's stream only grows, so what `fresh` sees lies between two looks by `oldest`.
async fn leads_elsewhere(oldest: &Link, fresh: &Link, stream: &str) -> Result<bool, Failure> {
    let tail = async |link: &Link| {
        let newest = ask(link, &["XREVRANGE", stream, "+", "-", "COUNT", "1"]).await?;
        let id = newest.items().first().and_then(|entry| entry.items().first());
        let parts = id.map_or(&[][..], Value::text).split(|byte| *byte == b'-');
        Ok::<Vec<_>, Failure>(parts.map(resp::integer).collect())
    };
    let (before, between, after) = (tail(oldest).await?, tail(fresh).await?, tail(oldest).await?);
    Ok(!(before..=after).contains(&between) && is_primary(fresh).await?)
}
