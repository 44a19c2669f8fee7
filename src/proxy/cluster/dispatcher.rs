//! Carries one client's requests to the nodes, and follows their redirects.
//!
//! Invariant: a key's commands keep their order. All that are in flight were routed by one map,
//! so they meet a redirect in order; and none is sent while one has been redirected.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::merge::Merge;
use crate::redis::{
    Failure, Link, Map, Node, Pool, Profile, Recipient, Redirect, Reply, Ticket, Topology,
};
use crate::resp::Request;

pub struct Dispatcher {
    pub topology: Arc<Topology>,
    shared: Rc<Pool>,
    /// For what blocks, or leaves state.
    pub own: Pool,
    pub profile: RefCell<Profile>,
    map: RefCell<(u64, Arc<Map>)>,
    traffic: Cell<Traffic>,
}

/// The client's requests in flight, with their count.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Idle,
    Pipelining(usize),
    /// They must all be answered before another is sent.
    Exclusive(usize),
    /// One, which may block.
    Blocked,
}

impl Traffic {
    fn count(self) -> usize {
        match self {
            Self::Idle => 0,
            Self::Pipelining(count) | Self::Exclusive(count) => count,
            Self::Blocked => 1,
        }
    }

    fn exclusive(self) -> Self {
        if let Self::Pipelining(count) = self { Self::Exclusive(count) } else { self }
    }

    fn less_one(self) -> Self {
        match self {
            Self::Pipelining(count @ 2..) => Self::Pipelining(count - 1),
            Self::Exclusive(count @ 2..) => Self::Exclusive(count - 1),
            _ => Self::Idle,
        }
    }
}

/// One node's share of a request.
pub struct NodeRequest {
    pub node: Result<Arc<Node>, Failure>,
    pub slot: Option<u16>,
    pub request: Request,
}

impl Dispatcher {
    pub fn new(topology: &Arc<Topology>, shared: &Rc<Pool>) -> Rc<Self> {
        let (own, profile) = Default::default();
        let map = RefCell::new((topology.version(), topology.map()));
        Rc::new(Self {
            topology: topology.clone(),
            shared: shared.clone(),
            own,
            profile,
            map,
            traffic: Cell::new(Traffic::Idle),
        })
    }

    pub fn is_idle(&self) -> bool {
        self.traffic.get() == Traffic::Idle
    }

    pub fn is_blocked(&self) -> bool {
        self.traffic.get() == Traffic::Blocked
    }

    pub fn is_ready(&self) -> bool {
        self.is_idle()
            || matches!(self.traffic.get(), Traffic::Pipelining(_))
                && self.map.borrow().0 == self.topology.version()
    }

    /// The map by which the next request must be routed.
    pub fn map(&self) -> Arc<Map> {
        if self.is_idle() {
            self.map.replace((self.topology.version(), self.topology.map()));
        }
        self.map.borrow().1.clone()
    }

    pub fn link(&self, node: &Arc<Node>, is_dedicated: bool) -> Result<Rc<Link>, Failure> {
        if is_dedicated { &self.own } else { &self.shared }.link(node, &self.profile.borrow())
    }

    /// With `goes_alone`, nothing follows until it has been answered.
    pub fn send(
        self: &Rc<Self>,
        ticket: Ticket,
        parts: Vec<NodeRequest>,
        merge: Merge,
        is_dedicated: bool,
        goes_alone: bool,
    ) {
        self.traffic.update(|traffic| match traffic {
            _ if ticket.may_block => Traffic::Blocked,
            Traffic::Idle | Traffic::Pipelining(_) if !goes_alone => {
                Traffic::Pipelining(traffic.count() + 1)
            }
            _ => Traffic::Exclusive(traffic.count() + 1),
        });
        let split = Rc::new(SplitRequest {
            dispatcher: self.clone(),
            shares: RefCell::new(
                parts
                    .iter()
                    .map(|part| Share { slot: part.slot, redirects: 0, reply: None })
                    .collect(),
            ),
            missing: Cell::new(parts.len()),
            ticket,
            merge,
            is_dedicated,
        });
        for (index, NodeRequest { node, request, .. }) in parts.into_iter().enumerate() {
            split.send(index as u64, request, node, false);
        }
    }
}

struct Share {
    slot: Option<u16>,
    redirects: usize,
    reply: Option<Reply>,
}

struct SplitRequest {
    dispatcher: Rc<Dispatcher>,
    ticket: Ticket,
    shares: RefCell<Vec<Share>>,
    missing: Cell<usize>,
    merge: Merge,
    is_dedicated: bool,
}

impl SplitRequest {
    fn send(
        self: &Rc<Self>,
        tag: u64,
        request: Request,
        node: Result<Arc<Node>, Failure>,
        asking: bool,
    ) {
        let ticket = Ticket { to: self.clone(), tag, request, may_block: self.ticket.may_block };
        match node.and_then(|node| self.dispatcher.link(&node, self.is_dedicated)) {
            Ok(link) => {
                if asking {
                    drop(link.call(Request::new(&["ASKING"])));
                }
                link.send(ticket);
            }
            Err(failure) => ticket.answer(Err(failure)),
        }
    }

    fn complete(&self, tag: u64, reply: Reply) {
        self.shares.borrow_mut()[tag as usize].reply = Some(reply);
        self.missing.update(|count| count - 1);
        if self.missing.get() > 0 {
            return;
        }
        self.dispatcher.traffic.update(Traffic::less_one);
        let has_partly_run =
            self.shares.borrow().iter().any(|it| !matches!(it.reply, Some(Err(Failure::Down(_)))));
        let parts: Result<Vec<Bytes>, _> =
            self.shares.take().into_iter().filter_map(|share| share.reply).collect();
        let parts = parts.map_err(|failure| match failure {
            Failure::Down(cause) if has_partly_run => Failure::Silent(cause),
            failure => failure,
        });
        let Ticket { to, tag, request, .. } = &self.ticket;
        to.clone().deliver(*tag, request.clone(), parts.map(|parts| self.merge.apply(parts)));
    }
}

impl Recipient for SplitRequest {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let Some(redirect) =
            reply.as_ref().ok().and_then(|frame| Redirect::parse(frame, &self.dispatcher.topology))
        else {
            return self.complete(tag, reply);
        };
        self.dispatcher.traffic.update(Traffic::exclusive);
        let (slot, redirects) = {
            let share = &mut self.shares.borrow_mut()[tag as usize];
            share.redirects += 1;
            (share.slot, share.redirects)
        };
        match redirect {
            _ if redirects > Redirect::LIMIT => self.complete(tag, Err(Redirect::exhausted())),
            Redirect::To { node, asking } => self.send(tag, request, Ok(node), asking),
            Redirect::Later => drop(tokio::task::spawn_local(async move {
                tokio::time::sleep(Redirect::PAUSE).await;
                self.send(tag, request, self.dispatcher.topology.map().node(slot).cloned(), false);
            })),
        }
    }

    fn flush(&self) {
        self.ticket.to.flush();
    }

    fn has_fallback(&self, _: &Request) -> bool {
        self.ticket.to.has_fallback(&self.ticket.request)
    }
}
