//! Which server holds which keys, as every thread sees it.
//!
//! Invariant: a `Map` never changes. A node that leaves the map is retired, which ends its
//! connections, so nobody goes on talking to a demoted primary.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use crate::config::{self, Deployment};
use crate::metrics::Metrics;
use crate::net::Address;
use crate::redis::connection::link::Link;
use crate::redis::connection::node::{Common, Failure, Node, Sender};
use crate::redis::connection::profile::{Credentials, Profile};

const RETIRE_AFTER: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct Map {
    /// The primaries, by their lowest slot. Without Cluster there is one, or none until it has been
    /// found.
    pub nodes: Vec<Arc<Node>>,
    /// On Cluster, each slot's index into `nodes`; out of range for a slot that nobody serves.
    pub owners: Vec<u16>,
    /// On Cluster, the replicas too. A redirect to anywhere else is not followed.
    pub members: Vec<Address>,
    /// Those that the cluster itself counts as failed.
    pub failed: Vec<Address>,
    /// Why there are no nodes.
    pub trouble: String,
}

impl Map {
    /// The node for a slot, or the one that takes commands with no key.
    pub fn node(&self, slot: Option<u16>) -> Result<&Arc<Node>, Failure> {
        let owner = slot
            .and_then(|slot| self.owners.get(usize::from(slot)))
            .map_or(0, |owner| usize::from(*owner));
        self.nodes.get(owner).ok_or_else(|| match slot {
            Some(slot) if !self.nodes.is_empty() => {
                Failure::Down(format!("no Redis node serves slot {slot}").into())
            }
            _ => Failure::Down(format!("Redis has not been found: {}", self.trouble).into()),
        })
    }

    pub fn only_host_with_port(&self, port: &str) -> Option<&str> {
        let mut found = self.members.iter().filter(|it| **it == Address::tcp(it.host(), port));
        found.next().filter(|_| found.next().is_none()).map(Address::host)
    }

    pub fn slots_moved_since(&self, earlier: &Self) -> BTreeSet<u16> {
        let has_moved = |slot: &u16| {
            let [now, then] =
                [self, earlier].map(|map| map.node(Some(*slot)).ok().map(|node| &node.address));
            now != then
        };
        (0..self.owners.len() as u16).filter(has_moved).collect()
    }

    /// One slot on each node.
    pub fn sample_slots(&self) -> Vec<u16> {
        let first = |node: usize| self.owners.iter().position(|owner| usize::from(*owner) == node);
        (0..self.nodes.len()).map(|node| first(node).unwrap_or(0) as u16).collect()
    }
}

pub struct Topology {
    pub settings: config::Redis,
    pub common: Arc<Common>,
    map: RwLock<Arc<Map>>,
    version: AtomicU64,
    has_slots: AtomicBool,
    pub verified_era: AtomicU64,
}

impl Topology {
    pub const NO_ERA: u64 = u64::MAX;
    /// Where Sentinel or the cluster says who the primary is, no era needs verifying.
    const EVERY_ERA: u64 = u64::MAX - 1;

    pub fn new(settings: &config::Redis, metrics: Arc<Metrics>) -> Arc<Self> {
        let (era, recheck) = Default::default();
        let common = Arc::new(Common {
            timeout: settings.timeout,
            forwarding_timeout: settings.forwarding_timeout,
            tls: settings.tls.clone(),
            metrics,
            era,
            recheck,
        });
        let map = match &settings.url.deployment {
            Deployment::Single(address) => {
                Map { nodes: vec![Node::new(address.clone(), common.clone())], ..Map::default() }
            }
            _ => Map { trouble: "still looking".into(), ..Map::default() },
        };
        Arc::new(Self {
            settings: settings.clone(),
            common,
            map: RwLock::new(Arc::new(map)),
            version: AtomicU64::new(0),
            has_slots: AtomicBool::new(matches!(
                settings.url.deployment,
                Deployment::Cluster { .. }
            )),
            verified_era: AtomicU64::new(Self::EVERY_ERA),
        })
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.settings.url.deployment, Deployment::Cluster { .. })
    }

    /// Whether the keys of one command must share a slot, as they must behind some single
    /// addresses.
    pub fn has_slots(&self) -> bool {
        self.has_slots.load(SeqCst)
    }

    pub fn note_slots(&self) {
        self.has_slots.store(true, SeqCst);
    }

    /// Runs `attempt` again if it is what shows that there are slots.
    pub async fn retry_on_crossslot<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let knew = self.has_slots();
        match attempt().await {
            Err(_) if !knew && self.has_slots() => attempt().await,
            outcome => outcome,
        }
    }

    /// For what a client's command must wait for: repeats `attempt` while Redis may only be busy.
    pub async fn outlasting_stalls<T>(
        &self,
        mut attempt: impl AsyncFnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let began = Instant::now();
        loop {
            match attempt().await {
                Err(Failure::Stalled(_)) if began.elapsed() < self.settings.forwarding_timeout => {
                    tokio::time::sleep(RETRY).await
                }
                outcome => return outcome,
            }
        }
    }

    /// snowshed's own identity.
    pub fn credentials(&self) -> Option<Credentials> {
        Credentials::of(&self.settings.url.login)
    }

    pub fn map(&self) -> Arc<Map> {
        self.map.read().clone()
    }

    /// Goes up with each new map.
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Differs from an earlier reading if Redis may have gone back in time since.
    pub fn era(&self) -> u64 {
        self.common.era.load(SeqCst)
    }

    /// Whether the connections made before `era` are known to have led to a primary during it.
    pub fn is_verified(&self, era: u64) -> bool {
        [era, Self::EVERY_ERA].contains(&self.verified_era.load(SeqCst))
    }

    /// For a loss of data that cost no connection, as when a proxy hides a failover.
    pub fn begin_era(&self) {
        self.common.era.fetch_add(1, SeqCst);
    }

    /// Whether every node answers.
    pub fn check(&self) -> Result<(), Failure> {
        let map = self.map();
        map.node(None)?;
        map.nodes.iter().try_for_each(|node| node.check())
    }

    pub fn recheck(&self) {
        self.common.recheck.notify_one();
    }

    /// The node at `address`: the map's if it is there, or a new one.
    pub fn node_at(&self, address: &Address) -> Arc<Node> {
        let known = self.map().nodes.iter().find(|node| node.address == *address).cloned();
        known.unwrap_or_else(|| Node::new(address.clone(), self.common.clone()))
    }

    /// Ends every connection to a single address, which has moved to another server.
    pub fn reconnect(&self, old: &Node) {
        if !old.is_retired() {
            let node = Node::new(old.address.clone(), self.common.clone());
            self.replace(Map { nodes: vec![node], ..Map::default() });
        }
    }

    /// A connection whose fate says nothing about the nodes that hold the data.
    pub fn connect_apart(&self, address: &Address, credentials: Option<Credentials>) -> Link {
        let Common { timeout, tls, metrics, .. } = &*self.common;
        let (era, recheck) = Default::default();
        let apart = Common {
            timeout: *timeout,
            forwarding_timeout: *timeout,
            tls: tls.clone(),
            metrics: metrics.clone(),
            era,
            recheck,
        };
        let node = Node::new(address.clone(), Arc::new(apart));
        node.mute();
        Link::open(node, Sender::Snowshed, &Profile { credentials, ..Profile::default() }, None)
    }

    /// The node that a redirect names. A replica that was just promoted joins the map at once.
    pub fn redirect_target(&self, address: &Address) -> Option<Arc<Node>> {
        let mut map = self.map.write();
        if let Some(known) = map.nodes.iter().find(|node| node.address == *address) {
            return Some(known.clone());
        }
        let node = map
            .members
            .contains(address)
            .then(|| Node::new(address.clone(), self.common.clone()))?;
        Arc::make_mut(&mut map).nodes.push(node.clone());
        Some(node)
    }

    pub fn replace(&self, new: Map) {
        let mut map = self.map.write();
        let stays = |node: &Arc<Node>| new.nodes.iter().any(|kept| Arc::ptr_eq(kept, node));
        let gone: Vec<_> = map.nodes.iter().filter(|node| !stays(node)).cloned().collect();
        if !gone.is_empty() || map.nodes.len() != new.nodes.len() {
            let addresses: Vec<_> = new.nodes.iter().map(|node| node.address.to_string()).collect();
            tracing::info!("Redis is at {}", addresses.join(", "));
        } else if map.owners == new.owners {
            *map = Arc::new(Map { nodes: map.nodes.clone(), ..new });
            return;
        }
        for node in gone {
            node.lose_continuity();
            if self.is_cluster() && node.check().is_ok() {
                // It still answers what is in flight, with redirects.
                tokio::task::spawn_local(async move {
                    tokio::time::sleep(RETIRE_AFTER).await;
                    node.retire();
                });
            } else {
                node.retire();
            }
        }
        *map = Arc::new(new);
        self.version.fetch_add(1, SeqCst);
    }
}
