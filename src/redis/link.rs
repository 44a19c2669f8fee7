//! One connection to Redis, which many senders on one thread can use at once.
//!
//! Invariant: every ticket is answered exactly once, in the order sent, and never from inside
//! `send`. A request is never sent twice.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::line::Turn;
use super::{Failure, Line, Node, Profile, Sender, pump};
use crate::resp::{Request, WriteQueue};

pub type Reply = Result<Bytes, Failure>;

/// Whoever is owed a reply.
pub trait Recipient {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply);

    /// Called once a run of deliveries is over, so that one write can carry them all.
    fn flush(&self) {}

    /// Whether it can answer `request` without Redis, and so need not wait out a stall.
    fn has_fallback(&self, _request: &Request) -> bool {
        false
    }
}

pub struct Ticket {
    pub to: Rc<dyn Recipient>,
    /// The recipient's own name for this request.
    pub tag: u64,
    pub request: Request,
    /// Redis may rightly take any time to answer.
    pub patient: bool,
}

impl Ticket {
    /// Answers outside any run of deliveries.
    pub fn answer(self, reply: Reply) {
        self.to.clone().deliver(self.tag, self.request, reply);
        self.to.flush();
    }
}

/// The single owner of a connection on which Redis may speak unasked.
pub trait Observer {
    /// Takes `frame` if it is not the reply to `next`, the oldest unanswered ticket.
    fn claim(&self, frame: &Bytes, next: Option<&Ticket>) -> bool;

    /// Whether to pass on bytes as they come, without looking for frames.
    fn wants_raw_bytes(&self) -> bool {
        false
    }

    /// Called after each read. Returning false pauses reading, unless a reply is owed, until
    /// the waker is woken.
    fn poll_ready(&self, _context: &Context<'_>) -> bool {
        true
    }

    fn closed(&self, why: &Failure);
}

/// What the handle and the task that drives the socket share.
pub(super) struct State {
    pub node: Arc<Node>,
    pub sender: Sender,
    pub profile: Profile,
    pub observer: Option<Rc<dyn Observer>>,
    pub turn: Cell<Option<Turn>>,
    pub output: RefCell<WriteQueue>,
    pub tickets: RefCell<VecDeque<Ticket>>,
    pub waker: Cell<Option<Waker>>,
    /// Counts signs of life.
    pub progress: Cell<u64>,
    pub finishing: Cell<bool>,
    pub abandoned: Cell<bool>,
    pub closed: RefCell<Option<Failure>>,
}

/// Dropping the handle closes the connection.
pub struct Link(Rc<State>);

impl Link {
    /// Starts to connect. Requests can be sent at once.
    pub fn open(
        node: Arc<Node>,
        sender: Sender,
        profile: &Profile,
        observer: Option<Rc<dyn Observer>>,
    ) -> Self {
        let output = RefCell::new(WriteQueue::new(observer.is_none()));
        let (turn, tickets, waker, progress, finishing, abandoned, closed) = Default::default();
        let state = Rc::new(State {
            node,
            sender,
            profile: profile.clone(),
            observer,
            turn,
            output,
            tickets,
            waker,
            progress,
            finishing,
            abandoned,
            closed,
        });
        tokio::task::spawn_local(pump::run(state.clone()));
        Self(state)
    }

    /// For a link that has just been opened: it sends nothing before those already in `line`.
    pub fn behind(self, line: &Line) -> Self {
        self.0.turn.set(Some(line.join()));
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

    /// Sends a request whose reply, if any, the observer will claim.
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
        self.0.tickets.borrow().iter().any(|ticket| ticket.patient)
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

struct Promise(Cell<Option<oneshot::Sender<Reply>>>);

impl Recipient for Promise {
    fn deliver(self: Rc<Self>, _: u64, _: Request, reply: Reply) {
        self.0.take().map(|sender| sender.send(reply));
    }
}

impl Ticket {
    /// A ticket, and the future of its reply.
    pub fn awaited(request: Request) -> (Self, impl Future<Output = Reply> + use<>) {
        let (sender, receiver) = oneshot::channel();
        let to = Rc::new(Promise(Cell::new(Some(sender))));
        let reply =
            async { receiver.await.unwrap_or_else(|_| Err(Failure::Lost("shutting down".into()))) };
        (Self { to, tag: 0, request, patient: false }, reply)
    }
}
