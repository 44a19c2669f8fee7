//! Reads the reply to `CLUSTER SHARDS`.
//!
//! Invariant: primaries are ordered by their lowest slot, which a failover does not change, so
//! every sidecar sends keyless commands to one shard and a `SCAN` cursor keeps its meaning.

use std::ops::RangeInclusive;

use super::topology::{Map, Topology};
use crate::net::Address;
use crate::redis::keyspace::SLOTS;
use crate::resp::Value;

pub fn cluster_map(reply: &Value, last_asked: &Address, topology: &Topology) -> Map {
    let address = |node: &Value| {
        let port =
            node.field(if topology.settings.url.tls { "tls-port" } else { "port" }).integer()?;
        // One that has no host name has `?`. One that does not know its address is the one that was
        // asked.
        let text = |field: &str| {
            str::from_utf8(node.field(field).text()).ok().filter(|host| !host.is_empty())
        };
        let host =
            text("endpoint").and_then(|host| if host == "?" { text("ip") } else { Some(host) });
        Some(Address::tcp(host.unwrap_or(last_asked.host()), port))
    };
    let mut map = Map { owners: vec![u16::MAX; SLOTS], ..Map::default() };
    let mut shards = Vec::new();
    for shard in reply.items() {
        let (nodes, ranges) = (shard.field("nodes").items(), ranges(shard));
        map.members.extend(nodes.iter().filter_map(address));
        let is_online = |node: &&Value| node.field("health").text() == b"online";
        map.failed.extend(nodes.iter().filter(|node| !is_online(node)).filter_map(address));
        let primaries = nodes.iter().filter(|node| node.field("role").text() == b"master");
        // One with no slots yet may be importing its first.
        let primary =
            primaries.max_by_key(is_online).filter(|node| is_online(node) || !ranges.is_empty());
        shards.extend(primary.and_then(address).map(|address| (ranges, address)));
    }
    shards.sort_by_key(|(ranges, address)| {
        (ranges.iter().map(|range| *range.start()).min().unwrap_or(SLOTS), address.to_string())
    });
    for (ranges, address) in shards {
        ranges.into_iter().for_each(|range| map.owners[range].fill(map.nodes.len() as u16));
        map.nodes.push(topology.node_at(&address));
    }
    map
}

fn ranges(shard: &Value) -> Vec<RangeInclusive<usize>> {
    let slot = |value: &Value| usize::try_from(value.integer()?).ok().filter(|slot| *slot < SLOTS);
    let pairs = shard.field("slots").items().chunks_exact(2);
    pairs
        .filter_map(|pair| Some(slot(&pair[0])?..=slot(&pair[1])?))
        .filter(|range| !range.is_empty())
        .collect()
}
