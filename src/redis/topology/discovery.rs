//! Keeps the topology true: finds the primaries, and probes those that are down.
//!
//! Invariant: a healthy single server is never spoken to from here, so a plain proxy adds no
//! traffic of its own.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, select_ok};

use super::shards::cluster_map;
use super::topology::{Map, Topology};
use crate::config::Deployment;
use crate::net::Address;
use crate::redis::client::decoded;
use crate::redis::connection::link::Link;
use crate::redis::connection::node::{Failure, Node, Sender};
use crate::redis::connection::profile::{Credentials, Profile};
use crate::resp::{Request, Value};

const WHILE_DOWN: Duration = Duration::from_millis(100);
const WHILE_UP: Duration = Duration::from_millis(500);
/// However many requests ask for another look, there is this long between two.
const REST: Duration = Duration::from_millis(20);
/// A server that is simply a replica refuses every write, and is asked about it this often.
const ROLE_REST: Duration = Duration::from_secs(1);

/// Takes a first look, then goes on watching in the background.
pub async fn start_discovery(topology: &Arc<Topology>) {
    let mut discovery =
        Discovery { topology: topology.clone(), last_asked: None, complaint: String::new() };
    discovery.locate().await;
    tokio::task::spawn_local(async move {
        loop {
            let topology = discovery.topology.clone();
            let pause = if topology.check().is_ok() { WHILE_UP } else { WHILE_DOWN };
            tokio::time::timeout(pause, topology.common.recheck.notified()).await.ok();
            discovery.locate().await;
            tokio::time::sleep(REST).await;
        }
    });
    tokio::task::spawn_local(probe_down_nodes(topology.clone()));
}

/// A task of its own, because a frozen node takes a whole timeout to probe.
async fn probe_down_nodes(topology: Arc<Topology>) {
    loop {
        let map = topology.map();
        let down = map.nodes.iter().filter(|node| node.check().is_err());
        join_all(down.map(|node| node.probe())).await;
        tokio::time::sleep(WHILE_DOWN / 2).await;
    }
}

impl Node {
    /// Whether a new connection gets any answer, `NOAUTH` included.
    pub async fn probe(self: &Arc<Self>) -> bool {
        let link = Link::open(self.clone(), Sender::Snowshed, &Profile::default(), None);
        let answered = link.call(Request::new(&["PING"])).await.is_ok();
        if answered {
            self.mark_up();
        }
        answered
    }
}

struct Discovery {
    topology: Arc<Topology>,
    /// The sentinel or cluster node that answered last.
    last_asked: Option<Rc<Link>>,
    complaint: String,
}

impl Discovery {
    async fn locate(&mut self) {
        let topology = self.topology.clone();
        let found = match &topology.settings.url.deployment {
            Deployment::Single(address) => return self.leave_if_demoted(address).await,
            Deployment::Sentinel { sentinels, primary } => {
                self.ask_sentinels(sentinels, primary).await
            }
            Deployment::Cluster { seeds } => self.ask_cluster(seeds).await,
        };
        match found {
            Ok(map) => {
                self.complaint.clear();
                topology.replace(map);
            }
            Err(trouble) if trouble == self.complaint => {}
            Err(trouble) => {
                tracing::warn!("cannot locate Redis: {trouble}");
                self.complaint = trouble.clone();
                if topology.map().nodes.is_empty() {
                    topology.replace(Map { trouble, ..Map::default() });
                }
            }
        }
    }

    /// After a failover by DNS, old connections lead to a replica and new ones do not.
    async fn leave_if_demoted(&self, address: &Address) {
        let node = self.topology.node_at(address);
        let Some(writer) = node.take_refused_writer() else { return };
        if self.is_primary(address, writer.credentials).await == Some(true) {
            self.topology.reconnect(&node);
        }
        tokio::time::sleep(ROLE_REST).await;
    }

    /// What a new connection says, if it is allowed to ask.
    async fn is_primary(&self, address: &Address, login: Option<Credentials>) -> Option<bool> {
        let link = self.topology.connect_apart(address, login);
        let hello = ask(&link, &["HELLO", "2"]).await.ok()?;
        Some(hello.field("role").text() == b"master")
    }

    async fn ask_sentinels(&mut self, sentinels: &[Address], name: &str) -> Result<Map, String> {
        let settings = &self.topology.settings;
        let own = Credentials::configured(
            settings.sentinel_username.as_deref(),
            settings.sentinel_password.as_ref(),
        );
        // Sentinels often have no password, and often have Redis's.
        let logins =
            if own.is_some() { vec![own] } else { vec![None, self.topology.credentials()] };
        let current = self.topology.map().nodes.first().cloned();
        if current
            .as_ref()
            .is_some_and(|node| node.check().is_err() || node.take_refused_writer().is_some())
        {
            // The one that answered may be cut off from the others, and so be behind.
            self.last_asked = None;
        }
        let question = ["SENTINEL", "get-master-addr-by-name", name];
        let (_, reply) = self.ask_any(sentinels, &logins, &question).await?;
        let [host, port] = reply.items() else { return Err("a sentinel gave no address".into()) };
        let address =
            Address::tcp(&String::from_utf8_lossy(host.text()), port.integer().unwrap_or(0));
        let is_new = current.is_none_or(|node| node.address != address);
        if is_new && self.is_primary(&address, self.topology.credentials()).await == Some(false) {
            self.last_asked = None;
            return Err(format!("a sentinel names {address}, which is a replica"));
        }
        Ok(Map { nodes: vec![self.topology.node_at(&address)], ..Map::default() })
    }

    async fn ask_cluster(&mut self, seeds: &[Address]) -> Result<Map, String> {
        let known = self.topology.map();
        if known.nodes.iter().any(|node| node.check().is_err()) {
            self.last_asked = None;
        }
        let candidates: Vec<_> =
            known.nodes.iter().map(|node| &node.address).chain(seeds).cloned().collect();
        let (last_asked, reply) = self
            .ask_any(&candidates, &[self.topology.credentials()], &["CLUSTER", "SHARDS"])
            .await?;
        let map = cluster_map(&reply, &last_asked, &self.topology);
        if map.node(None).is_err() || map.owners.iter().all(|owner| *owner == u16::MAX) {
            self.last_asked = None;
            return Err(format!("the cluster node {last_asked} knows of no slots"));
        }
        Ok(map)
    }

    /// Asks whoever answered last, or else everyone at once, and keeps the first to answer.
    async fn ask_any(
        &mut self,
        addresses: &[Address],
        logins: &[Option<Credentials>],
        question: &[&str],
    ) -> Result<(Address, Value), String> {
        let attempt = |link: Rc<Link>| {
            Box::pin(async move {
                let address = &link.node().address;
                match ask(&link, question).await {
                    Ok(Value::Nil) => {
                        Err(format!("{address} does not know {:?}", question[question.len() - 1]))
                    }
                    Ok(value) => Ok((link, value)),
                    Err(failure) => Err(format!("{address}: {failure}")),
                }
            })
        };
        let mut outcome = match self.last_asked.take() {
            Some(link) => attempt(link).await,
            None => Err(String::new()),
        };
        for login in logins {
            if outcome.is_err() {
                let links = addresses
                    .iter()
                    .map(|address| Rc::new(self.topology.connect_apart(address, login.clone())));
                outcome = select_ok(links.map(attempt)).await.map(|(first, _)| first);
            }
        }
        let (link, value) = outcome?;
        let address = link.node().address.clone();
        self.last_asked = Some(link);
        Ok((address, value))
    }
}

pub async fn ask(link: &Link, words: &[&str]) -> Result<Value, Failure> {
    decoded(link.call(Request::new(words)).await)
}
