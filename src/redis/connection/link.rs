//! One connection to Redis, which many senders on one thread can use at once.
//!
//! Invariant: every ticket is answered exactly once, in the order sent, and never from inside
//! `send`. A request is never sent twice.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::connect_order::ConnectOrder;
use super::node::{Node, Sender};
use super::profile::Profile;
use super::pump::{LinkState, run_pump};
use super::ticket::{LinkOwner, Reply, Ticket};
use crate::resp::{Request, WriteQueue};

/// Dropping the handle closes the connection.
pub struct Link(Rc<LinkState>);

impl Link {
    /// Starts to connect. Requests can be sent at once.
    pub fn open(
        node: Arc<Node>,
        sender: Sender,
        profile: &Profile,
        owner: Option<Rc<dyn LinkOwner>>,
    ) -> Self {
        let output = RefCell::new(WriteQueue::new(owner.is_none()));
        let (turn, tickets, waker, progress, finishing, abandoned, closed) = Default::default();
        let state = Rc::new(LinkState {
            node,
            sender,
            profile: profile.clone(),
            owner,
            turn,
            output,
            tickets,
            waker,
            progress,
            finishing,
            abandoned,
            closed,
        });
        tokio::task::spawn_local(run_pump(state.clone()));
        Self(state)
    }

    /// For a link that has just been opened: it sends nothing before those already in
    /// `connect_order`.
    pub fn behind(self, connect_order: &ConnectOrder) -> Self {
        self.0.turn.set(Some(connect_order.join()));
        self
    }

    #[inline]
    pub fn send(&self, ticket: Ticket) {
        let stall =
            || self.0.node.check().err().filter(|_| ticket.to.has_fallback(&ticket.request));
        if let Some(failure) = self.0.closed.borrow().clone().or_else(stall) {
            tokio::task::spawn_local(async { ticket.answer(Err(failure)) });
            return;
        }
        self.send_unticketed(ticket.request.frame());
        self.0.tickets.borrow_mut().push_back(ticket);
    }

    /// Sends a request whose reply, if any, the owner will claim.
    #[inline]
    pub fn send_unticketed(&self, frame: &Bytes) {
        self.0.output.borrow_mut().push(frame);
        self.wake();
    }

    /// Sends now, whenever the future is polled.
    pub fn call(&self, request: Request) -> impl Future<Output = Reply> + use<> {
        let (ticket, reply) = Ticket::awaited(request);
        self.send(ticket);
        reply
    }

    /// Tells Redis, after what has been sent, that nothing more will come.
    pub fn finish(&self) {
        self.0.finishing.set(true);
        self.wake();
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.0.node
    }

    pub fn profile(&self) -> &Profile {
        &self.0.profile
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.closed.borrow().is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.0.tickets.borrow().is_empty()
    }

    pub fn is_blocked(&self) -> bool {
        self.0.tickets.borrow().iter().any(|ticket| ticket.may_block)
    }

    pub fn unsent(&self) -> usize {
        self.0.output.borrow().len()
    }

    #[inline]
    fn wake(&self) {
        if let Some(waker) = self.0.waker.take() {
            waker.wake();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.0.abandoned.set(true);
        self.wake();
    }
}
