//! A Redis Cluster of three primaries.

use super::*;

pub struct Cluster {
    pub nodes: Vec<Redis>,
}

impl Cluster {
    pub fn new() -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for (epoch, slots) in (1..).zip(["0 5460", "5461 10922", "10923 16383"]) {
            cluster
                .add(&format!("CLUSTER SET-CONFIG-EPOCH {epoch}; CLUSTER ADDSLOTSRANGE {slots}"));
        }
        cluster.wait_until_whole();
        cluster
    }

    pub fn wait_until_whole(&self) {
        let is_whole = |node: &Redis| {
            let info = node.call("CLUSTER INFO");
            info.contains("cluster_state:ok") && info.contains("cluster_slots_ok:16384")
        };
        eventually(|| self.nodes.iter().all(is_whole), true);
    }

    pub fn add(&mut self, preparation: &str) {
        let bus = free_port();
        let node = Redis::start(&[
            "--cluster-enabled",
            "yes",
            "--cluster-port",
            &bus.to_string(),
            "--cluster-require-full-coverage",
            "no",
        ]);
        node.client().call(preparation);
        self.nodes.iter().for_each(|known| {
            assert_eq!(known.call(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port())), "OK")
        });
        self.nodes.push(node);
        let knows_all = |node: &Redis| {
            node.call("CLUSTER NODES").lines().filter(|line| !line.contains("handshake")).count()
                == self.nodes.len()
        };
        eventually(
            || {
                self.nodes.iter().all(knows_all)
                    && self.nodes[0].call("CLUSTER NODES").matches("connected ").count()
                        >= self.nodes.len().min(3)
            },
            true,
        );
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", free_port(), self.nodes[0].port())
    }

    pub fn settings(&self) -> Settings {
        Settings::new(&self.url())
    }

    /// Moves `key`'s slot to the next node, calling `between` at each stage.
    pub fn migrate(&self, key: &str, mut between: impl FnMut()) {
        let slot = self.nodes[0].call(&format!("CLUSTER KEYSLOT {key}"));
        let owner = self
            .nodes
            .iter()
            .position(|node| !node.call(&format!("EXISTS {key}")).starts_with('-'))
            .unwrap();
        let (from, to) = (&self.nodes[owner], &self.nodes[(owner + 1) % 3]);
        let [from_id, to_id] = [from, to].map(|node| node.call("CLUSTER MYID"));
        assert_eq!(to.call(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")), "OK");
        assert_eq!(from.call(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")), "OK");
        between();
        while let [first, ..] = &from.list(&format!("CLUSTER GETKEYSINSLOT {slot} 1"))[..] {
            from.call(&format!("MIGRATE 127.0.0.1 {} {first} 0 5000", to.port()));
            between();
        }
        [to, from, &self.nodes[(owner + 2) % 3]]
            .iter()
            .for_each(|node| drop(node.call(&format!("CLUSTER SETSLOT {slot} NODE {to_id}"))));
        between();
    }
}
