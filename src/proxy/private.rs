//! A client's own connection to Redis, and the state that lives on it.
//!
//! Invariant: if the connection ends while it holds state, or because Redis dismissed it, the
//! client's ends too. Otherwise the next command opens another.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;

use super::replies::Replies;
use super::verb::{Channels, Verb};
use crate::redis::{Failure, Line, Link, Node, Observer, Profile, Sender, Ticket};
use crate::resp::{self, Protocol, Request};

pub struct Private {
    link: Option<Link>,
    pub state: Rc<State>,
    /// Whether Redis counts the client's writes from before this connection, for `WAIT`.
    pub is_caught_up: bool,
}

pub struct State {
    replies: Rc<Replies>,
    node: RefCell<Option<Arc<Node>>>,
    pub protocol: Cell<Protocol>,
    /// As of the last request sent.
    pub in_transaction: Cell<bool>,
    /// As of the last reply.
    is_queueing: Cell<bool>,
    pub watching: Cell<bool>,
    pub monitoring: Cell<bool>,
    pub sticky: Cell<bool>,
    pub tunnel: Cell<bool>,
    /// How many of each kind of `Channels`.
    subscriptions: Cell<[i64; 3]>,
    /// How many confirmations the oldest unanswered request has had.
    confirmed: Cell<usize>,
}

impl Private {
    pub fn new(replies: &Rc<Replies>) -> Self {
        let (
            node,
            protocol,
            in_transaction,
            is_queueing,
            watching,
            monitoring,
            sticky,
            tunnel,
            subscriptions,
            confirmed,
        ) = Default::default();
        let state = State {
            replies: replies.clone(),
            node,
            protocol,
            in_transaction,
            is_queueing,
            watching,
            monitoring,
            sticky,
            tunnel,
            subscriptions,
            confirmed,
        };
        Self { link: None, state: Rc::new(state), is_caught_up: false }
    }

    pub fn connect(
        &mut self,
        node: &Arc<Node>,
        profile: &Profile,
        line: &Line,
        replay: impl Iterator<Item = Request>,
    ) {
        self.state.protocol.set(profile.protocol);
        self.state.is_queueing.set(false);
        self.state.node.replace(Some(node.clone()));
        let link = Link::open(node.clone(), Sender::Clients, profile, Some(self.state.clone()))
            .behind(line);
        replay.for_each(|request| drop(link.call(request)));
        self.link = Some(link);
    }

    #[inline]
    pub fn link(&self) -> Option<&Link> {
        self.link.as_ref().filter(|link| !link.is_closed())
    }

    /// With no state to lose, a connection to a node that is down is not worth waiting on.
    #[inline]
    pub fn is_connected(&self) -> bool {
        self.link().is_some_and(|link| {
            link.node().check_for(Sender::Clients).is_ok() || self.state.holds_anything()
        })
    }

    #[inline]
    pub fn send(&self, ticket: Ticket) {
        match &self.link {
            Some(link) => link.send(ticket),
            None => ticket.answer(Err(Failure::Lost("it was never opened".into()))),
        }
    }
}

impl State {
    pub fn is_queueing(&self) -> bool {
        self.is_queueing.get()
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscriptions.get() != [0; 3]
    }

    pub fn holds_anything(&self) -> bool {
        [&self.in_transaction, &self.watching, &self.monitoring, &self.sticky, &self.tunnel]
            .iter()
            .any(|flag| flag.get())
            || self.is_subscribed()
    }

    pub fn reset(&self) {
        [&self.in_transaction, &self.is_queueing, &self.watching, &self.monitoring, &self.sticky]
            .iter()
            .for_each(|flag| flag.set(false));
        self.subscriptions.take();
    }

    /// A refused `MULTI` opens no transaction, but a nested one does not end it either.
    #[inline]
    fn follow_transaction(&self, request: &Request, reply: &[u8]) {
        match Verb::of(request) {
            Verb::Multi if !resp::is_error(reply) => self.is_queueing.set(true),
            Verb::Multi if !self.is_queueing.get() => self.in_transaction.set(false),
            Verb::Discard if reply.starts_with(b"-NOPERM") => {}
            Verb::Exec | Verb::Discard => self.is_queueing.set(false),
            _ => {}
        }
    }

    /// Whether `frame` confirms part of `request`, and if so, whether the last part.
    fn confirms(&self, frame: &[u8], request: &Request) -> Option<bool> {
        let Verb::Subscription { kind, .. } = Verb::of(request) else { return None };
        let mut parts = resp::elements(frame)?;
        resp::bulk_body(parts.next()?).filter(|name| name.eq_ignore_ascii_case(request.word(0)))?;
        let total = count(parts.nth(1)?)?;
        // Redis counts channels and patterns together, and shard channels apart.
        let mut counts = self.subscriptions.get();
        counts[kind as usize] = match kind {
            Channels::Plain => total - counts[Channels::Pattern as usize],
            Channels::Pattern => total - counts[Channels::Plain as usize],
            Channels::Shard => total,
        };
        self.subscriptions.set(counts);
        let confirmed = self.confirmed.get() + 1;
        let is_last = if request.word_count() == 1 {
            counts[kind as usize] == 0
        } else {
            confirmed + 1 == request.word_count()
        };
        self.confirmed.set(if is_last { 0 } else { confirmed });
        Some(is_last)
    }

    /// Whether `frame` is something that Redis sent unasked.
    fn take_unasked(&self, frame: &[u8]) -> bool {
        let is_push = match frame {
            [b'>', ..] => true,
            [b'*', ..] if self.protocol.get() == Protocol::Resp2 && self.is_subscribed() => false,
            [b'+', b'0'..=b'9', ..] => return self.monitoring.get(),
            _ => return false,
        };
        let mut parts = resp::elements(frame).into_iter().flatten();
        match parts.next().and_then(resp::bulk_body) {
            Some(b"message" | b"pmessage" | b"smessage") => true,
            // The channel's slot has moved.
            Some(b"sunsubscribe") => {
                let left = parts.nth(1).and_then(count).unwrap_or(0);
                self.subscriptions.update(|[channels, patterns, _]| [channels, patterns, left]);
                true
            }
            _ => is_push,
        }
    }
}

fn count(frame: &[u8]) -> Option<i64> {
    resp::integer(frame.get(1..)?.trim_ascii_end())
}

impl Observer for State {
    #[inline]
    fn claim(&self, frame: &Bytes, next: Option<&Ticket>) -> bool {
        let confirms = next
            .filter(|_| matches!(frame.first(), Some(b'*' | b'>')))
            .and_then(|ticket| self.confirms(frame, &ticket.request));
        let is_reply = confirms.unwrap_or_else(|| !self.take_unasked(frame) && next.is_some());
        match next.filter(|_| is_reply) {
            Some(ticket) => self.follow_transaction(&ticket.request, frame),
            None => self.replies.push(next.map(|ticket| ticket.tag), frame),
        }
        !is_reply
    }

    fn wants_raw_bytes(&self) -> bool {
        self.tunnel.get()
    }

    /// Leaves a slow subscriber's messages in Redis, under Redis's own limits.
    fn poll_ready(&self, context: &Context<'_>) -> bool {
        if !self.replies.is_written() {
            self.replies.flush();
        }
        let is_backlogged = self.replies.is_backlogged();
        if is_backlogged {
            self.replies.wake_when_written(context);
        }
        !is_backlogged
    }

    fn closed(&self, why: &Failure) {
        let (replies, Some(node)) = (self.replies.clone(), self.node.take()) else { return };
        match why {
            // The command that it was opened for closes the client, and says why.
            Failure::Refused(_) => {}
            _ if self.holds_anything() => replies.close(),
            Failure::Lost(_) if !node.is_retired() => {
                // A Redis that is still there hung up on purpose, as after CLIENT KILL.
                replies.hold();
                tokio::task::spawn_local(async move {
                    if node.probe().await { replies.close() } else { replies.resume() }
                });
            }
            _ => {}
        }
    }
}
