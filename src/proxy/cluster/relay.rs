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

pub struct Relay {
    pub topology: Arc<Topology>,
    shared: Rc<Pool>,
    /// For what blocks, or leaves state.
    pub own: Pool,
    pub profile: RefCell<Profile>,
    map: RefCell<(u64, Arc<Map>)>,
    in_flight: Cell<usize>,
    /// Whether something in flight must land before anything else leaves.
    unsettled: Cell<bool>,
    pub blocked: Cell<bool>,
}

/// One node's share of a request.
pub struct Part {
    pub node: Result<Arc<Node>, Failure>,
    pub slot: Option<u16>,
    pub request: Request,
}

impl Relay {
    pub fn new(topology: &Arc<Topology>, shared: &Rc<Pool>) -> Rc<Self> {
        let (own, profile, in_flight, unsettled, blocked) = Default::default();
        let map = RefCell::new((topology.version(), topology.map()));
        Rc::new(Self {
            topology: topology.clone(),
            shared: shared.clone(),
            own,
            profile,
            map,
            in_flight,
            unsettled,
            blocked,
        })
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.get() == 0
    }

    pub fn is_ready(&self) -> bool {
        self.is_idle() || !self.unsettled.get() && self.map.borrow().0 == self.topology.version()
    }

    /// The map by which the next request must be routed.
    pub fn map(&self) -> Arc<Map> {
        if self.is_idle() {
            self.map.replace((self.topology.version(), self.topology.map()));
            self.unsettled.set(false);
        }
        self.map.borrow().1.clone()
    }

    pub fn link(&self, node: &Arc<Node>, is_private: bool) -> Result<Rc<Link>, Failure> {
        if is_private { &self.own } else { &self.shared }.link(node, &self.profile.borrow())
    }

    /// With `goes_alone`, nothing follows until it has landed.
    pub fn send(
        self: &Rc<Self>,
        ticket: Ticket,
        parts: Vec<Part>,
        merge: Merge,
        is_private: bool,
        goes_alone: bool,
    ) {
        self.in_flight.update(|count| count + 1);
        self.unsettled.update(|unsettled| unsettled || goes_alone);
        self.blocked.set(ticket.patient);
        let errand = Rc::new(Errand {
            relay: self.clone(),
            shares: RefCell::new(
                parts
                    .iter()
                    .map(|part| Share { slot: part.slot, redirects: 0, reply: None })
                    .collect(),
            ),
            missing: Cell::new(parts.len()),
            ticket,
            merge,
            is_private,
        });
        for (index, Part { node, request, .. }) in parts.into_iter().enumerate() {
            errand.send(index as u64, request, node, false);
        }
    }
}

struct Share {
    slot: Option<u16>,
    redirects: usize,
    reply: Option<Reply>,
}

struct Errand {
    relay: Rc<Relay>,
    ticket: Ticket,
    shares: RefCell<Vec<Share>>,
    missing: Cell<usize>,
    merge: Merge,
    is_private: bool,
}

impl Errand {
    fn send(
        self: &Rc<Self>,
        tag: u64,
        request: Request,
        node: Result<Arc<Node>, Failure>,
        asking: bool,
    ) {
        let ticket = Ticket { to: self.clone(), tag, request, patient: self.ticket.patient };
        match node.and_then(|node| self.relay.link(&node, self.is_private)) {
            Ok(link) => {
                if asking {
                    drop(link.call(Request::new(&["ASKING"])));
                }
                link.send(ticket);
            }
            Err(failure) => ticket.answer(Err(failure)),
        }
    }

    fn land(&self, tag: u64, reply: Reply) {
        self.shares.borrow_mut()[tag as usize].reply = Some(reply);
        self.missing.update(|count| count - 1);
        if self.missing.get() > 0 {
            return;
        }
        self.relay.in_flight.update(|count| count - 1);
        self.relay.blocked.set(false);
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

impl Recipient for Errand {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let Some(redirect) =
            reply.as_ref().ok().and_then(|frame| Redirect::parse(frame, &self.relay.topology))
        else {
            return self.land(tag, reply);
        };
        self.relay.unsettled.set(true);
        let (slot, redirects) = {
            let share = &mut self.shares.borrow_mut()[tag as usize];
            share.redirects += 1;
            (share.slot, share.redirects)
        };
        match redirect {
            _ if redirects > Redirect::LIMIT => self.land(tag, Err(Redirect::exhausted())),
            Redirect::To { node, asking } => self.send(tag, request, Ok(node), asking),
            Redirect::Later => drop(tokio::task::spawn_local(async move {
                tokio::time::sleep(Redirect::PAUSE).await;
                self.send(tag, request, self.relay.topology.map().node(slot).cloned(), false);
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
