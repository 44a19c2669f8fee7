//! Cluster's `MOVED`, `ASK` and `TRYAGAIN`, and following them.
//!
//! Invariant: a request is sent again only after a node has said that it did not carry it out.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::connection::link::Link;
use super::connection::node::{Failure, Node};
use super::topology::topology::Topology;
use crate::net::Address;
use crate::resp::Request;

pub enum Attempt<T> {
    Answered(T),
    Redirected(Redirect),
}

/// A Cluster node's word that a request belongs elsewhere, or later. It was not carried out.
pub enum Redirect {
    To { node: Arc<Node>, asking: bool },
    Later,
}

impl Redirect {
    /// How many redirects one request follows.
    pub const LIMIT: usize = 50;
    pub const PAUSE: Duration = Duration::from_millis(10);

    pub fn parse(reply: &[u8], topology: &Topology) -> Option<Self> {
        let mut words = str::from_utf8(reply.strip_prefix(b"-")?).ok()?.split_whitespace();
        let asking = match words.next()? {
            "MOVED" => false,
            "ASK" => true,
            // A script may fail with a TRYAGAIN of its own, after it has run.
            "TRYAGAIN" if reply.starts_with(b"-TRYAGAIN Multiple keys request") => {
                return Some(Self::Later);
            }
            _ => return None,
        };
        let (host, port) = words.nth(1)?.rsplit_once(':')?;
        // A node that does not know its own name means "the host that you reached me by".
        let map = topology.map();
        let host = match host {
            "" => Some(map.node(None).ok()?.address.host()),
            // It has no name for the other, so the port must tell.
            "?" => map.only_host_with_port(port),
            host => Some(host),
        };
        let node = host.and_then(|host| topology.redirect_target(&Address::tcp(host, port)));
        if !asking || node.is_none() {
            topology.recheck();
        }
        Some(node.map_or(Self::Later, |node| Self::To { node, asking }))
    }

    pub fn exhausted() -> Failure {
        Failure::Down("the cluster kept redirecting while a slot moved; try again".into())
    }

    /// Repeats `attempt` on a link to wherever `slot` has gone, until it is not redirected.
    pub async fn follow<T>(
        topology: &Topology,
        slot: Option<u16>,
        link_to: impl Fn(&Arc<Node>) -> Result<Rc<Link>, Failure>,
        mut attempt: impl AsyncFnMut(Rc<Link>) -> Result<Attempt<T>, Failure>,
    ) -> Result<T, Failure> {
        let mut link = link_to(topology.map().node(slot)?)?;
        for _ in 0..Self::LIMIT {
            link = match attempt(link).await? {
                Attempt::Answered(answer) => return Ok(answer),
                Attempt::Redirected(Self::To { node, asking }) => {
                    let link = link_to(&node)?;
                    drop(asking.then(|| link.call(Request::new(&["ASKING"]))));
                    link
                }
                Attempt::Redirected(Self::Later) => {
                    tokio::time::sleep(Self::PAUSE).await;
                    link_to(topology.map().node(slot)?)?
                }
            };
        }
        Err(Self::exhausted())
    }
}
