//! Hears from every primary of each write to keys with some prefixes, whoever made it.
//!
//! Invariant: for as long as `is_unbroken` holds, no such write goes unreported.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::sync::Notify;

use super::connection::link::Link;
use super::connection::node::{Failure, Node, Sender};
use super::connection::profile::Profile;
use super::connection::ticket::{LinkOwner, Ticket};
use super::topology::topology::Topology;
use crate::resp::{self, Protocol, Request};

const PING_EVERY: Duration = Duration::from_millis(500);

pub enum Tracked<'a> {
    /// It was written, deleted or has expired. Redis does not say in which database.
    Key(&'a [u8]),
    Flush,
    /// From here on, writes may be missed.
    Closed,
}

pub struct Tracking {
    topology: Arc<Topology>,
    links: Vec<(Arc<Node>, Link)>,
    listener: Rc<Listener>,
}

struct Listener {
    hear: Box<dyn Fn(Tracked<'_>)>,
    closed: Notify,
}

impl Tracking {
    pub async fn open(
        topology: &Arc<Topology>,
        mut prefixes: Vec<&[u8]>,
        hear: impl Fn(Tracked<'_>) + 'static,
    ) -> Result<Self, Failure> {
        topology.check()?;
        let listener = Rc::new(Listener { hear: Box::new(hear), closed: Notify::new() });
        let profile =
            Profile { credentials: topology.credentials(), db: 0, protocol: Protocol::Resp3 };
        let open = |node: &Arc<Node>| {
            (
                node.clone(),
                Link::open(node.clone(), Sender::Snowshed, &profile, Some(listener.clone())),
            )
        };
        let links = topology.map().nodes.iter().map(open).collect();
        // Redis refuses prefixes that overlap.
        prefixes.sort();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
        let head = ["CLIENT", "TRACKING", "ON", "BCAST"].map(str::as_bytes);
        let tail = prefixes.into_iter().flat_map(|prefix| [b"PREFIX", prefix]);
        let tracking = Self { topology: topology.clone(), links, listener };
        tracking.call(Request::new(&head.into_iter().chain(tail).collect::<Vec<_>>())).await?;
        Ok(tracking)
    }

    pub fn is_unbroken(&self) -> bool {
        let ours = self.links.iter().map(|(node, _)| Arc::as_ptr(node));
        self.links.iter().all(|(_, link)| !link.is_closed())
            && self.topology.map().nodes.iter().map(Arc::as_ptr).eq(ours)
    }

    /// Returns once every earlier write has been heard of. Redis reports writes after the replies
    /// of the same turn, so one round trip is not enough.
    pub async fn catch_up(&self) -> Result<(), Failure> {
        self.call(Request::new(&["PING"])).await?;
        self.call(Request::new(&["PING"])).await
    }

    /// Returns when it has broken.
    pub async fn keep_alive(&self) -> Result<(), Failure> {
        while self.is_unbroken()
            && tokio::time::timeout(PING_EVERY, self.listener.closed.notified()).await.is_err()
        {
            self.call(Request::new(&["PING"])).await?;
        }
        Ok(())
    }

    async fn call(&self, request: Request) -> Result<(), Failure> {
        let replies =
            try_join_all(self.links.iter().map(|(_, link)| link.call(request.clone()))).await?;
        let refusal = replies.iter().find(|reply| resp::is_error(reply));
        refusal.map_or(Ok(()), |refusal| Err(Failure::Error(resp::error_text(refusal).into())))
    }
}

impl LinkOwner for Listener {
    fn claim(&self, frame: &Bytes, _: Option<&Ticket>) -> bool {
        let Some(mut parts) = resp::elements(frame).filter(|_| frame.starts_with(b">")) else {
            return false;
        };
        match parts.nth(1).and_then(resp::elements) {
            Some(keys) => {
                keys.filter_map(resp::bulk_body).for_each(|key| (self.hear)(Tracked::Key(key)))
            }
            None => (self.hear)(Tracked::Flush),
        }
        true
    }

    fn closed(&self, _: &Failure) {
        (self.hear)(Tracked::Closed);
        self.closed.notify_one();
    }
}
