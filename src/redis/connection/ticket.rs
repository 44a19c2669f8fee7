//! A request that has been sent, and who gets its reply.
//!
//! Invariant: a ticket is consumed by being answered, so it is answered once.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Context;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::node::Failure;
use crate::resp::Request;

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
    pub may_block: bool,
}

impl Ticket {
    /// Answers outside any run of deliveries.
    pub fn answer(self, reply: Reply) {
        self.to.clone().deliver(self.tag, self.request, reply);
        self.to.flush();
    }
}

/// The single owner of a connection on which Redis may speak unasked.
pub trait LinkOwner {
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
        (Self { to, tag: 0, request, may_block: false }, reply)
    }
}
