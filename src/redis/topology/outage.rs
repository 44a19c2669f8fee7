//! The shards of a cluster that did not answer at one moment.
//!
//! Invariant: it never changes, so whatever is skipped by it can be made good by it.

use std::sync::Arc;

use super::topology::{Map, Topology};
use crate::redis::connection::node::Node;
use crate::redis::keyspace::key_slot;

#[derive(Default)]
pub struct Outage {
    map: Arc<Map>,
    down: Vec<Arc<Node>>,
}

impl Outage {
    /// Without Cluster it is empty: there is nothing else to go on with.
    pub fn now(topology: &Topology) -> Self {
        let map = topology.map();
        let is_down = |node: &&Arc<Node>| topology.is_cluster() && node.check().is_err();
        Self { down: map.nodes.iter().filter(is_down).cloned().collect(), map }
    }

    pub fn is_empty(&self) -> bool {
        self.down.is_empty()
    }

    pub fn has_node(&self, node: &Arc<Node>) -> bool {
        self.down.iter().any(|down| Arc::ptr_eq(down, node))
    }

    pub fn has_slot(&self, slot: u16) -> bool {
        self.map.node(Some(slot)).is_ok_and(|node| self.has_node(node))
    }

    pub fn reachable(&self, slots: &[u16]) -> Vec<u16> {
        slots.iter().copied().filter(|slot| !self.has_slot(*slot)).collect()
    }

    pub fn has_key(&self, key: &[u8]) -> bool {
        !self.is_empty() && self.has_slot(key_slot(key))
    }

    /// Whether some shard that was out in `earlier` is back, or has been replaced.
    pub fn has_shrunk_since(&self, earlier: &Self) -> bool {
        !earlier.down.iter().all(|node| self.has_node(node))
    }

    /// Whether the cluster can reach a node that this sidecar cannot.
    pub fn may_be_ours_alone(&self) -> bool {
        self.down.iter().any(|node| !self.map.failed.contains(&node.address))
    }

    pub fn cause(&self) -> Option<String> {
        Some(self.down.first()?.check().err()?.to_string())
    }
}
