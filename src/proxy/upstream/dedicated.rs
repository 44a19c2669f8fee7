//! A client's dedicated connection to Redis, and the state that lives on it.
//!
//! Invariant: if the connection ends while it holds state, or because Redis dismissed it, the
//! client's ends too. Otherwise the next command opens another.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;

use bytes::Bytes;

use crate::proxy::client::replies::Replies;
use crate::proxy::command::{Channels, Command};
use crate::redis::{ConnectOrder, Failure, Link, LinkOwner, Node, Profile, Sender, Ticket};
use crate::resp::{self, Protocol, Request};

/// What Redis sends on the connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// Replies, and the messages of any subscriptions.
    Commands,
    Monitor,
    /// Bytes that are passed on without being read.
    Tunnel,
}

/// Replies trail requests, so the client and Redis can disagree on whether a transaction is open.
#[derive(Clone, Copy, PartialEq)]
pub enum TransactionState {
    Closed,
    /// `MULTI` has been sent, and not answered.
    Opening,
    Open,
    /// `EXEC` or `DISCARD` has been sent, and not answered.
    Closing,
}

impl TransactionState {
    pub fn is_open_for_client(self) -> bool {
        matches!(self, Self::Opening | Self::Open)
    }

    pub fn is_open_in_redis(self) -> bool {
        matches!(self, Self::Open | Self::Closing)
    }

    pub fn after_sending_multi(self) -> Self {
        if self.is_open_in_redis() { Self::Open } else { Self::Opening }
    }

    pub fn after_sending_end(self) -> Self {
        if self.is_open_in_redis() { Self::Closing } else { Self::Closed }
    }

    fn after_multi_reply(self) -> Self {
        if self.is_open_for_client() { Self::Open } else { Self::Closing }
    }

    fn after_end_reply(self) -> Self {
        if self.is_open_for_client() { Self::Opening } else { Self::Closed }
    }
}

pub struct DedicatedConnection {
    link: Option<Link>,
    pub state: Rc<DedicatedState>,
}

pub struct DedicatedState {
    replies: Rc<Replies>,
    node: RefCell<Option<Arc<Node>>>,
    pub protocol: Cell<Protocol>,
    pub transaction: Cell<TransactionState>,
    pub mode: Cell<Mode>,
    pub watching: Cell<bool>,
    /// Whether Redis has answered anything with an error since the last `MULTI`.
    pub has_refused: Cell<bool>,
    /// Set by a command whose effect cannot be replayed.
    pub has_other_state: Cell<bool>,
    /// Whether Redis counts the client's writes from before this connection, for `WAIT`.
    pub is_caught_up: Cell<bool>,
    /// How many of each kind of `Channels`.
    subscriptions: Cell<[i64; 3]>,
    /// How many confirmations the oldest unanswered request has had.
    confirmed: Cell<usize>,
}

impl DedicatedConnection {
    pub fn new(replies: &Rc<Replies>) -> Self {
        let state = DedicatedState {
            replies: replies.clone(),
            node: RefCell::default(),
            protocol: Cell::default(),
            transaction: Cell::new(TransactionState::Closed),
            mode: Cell::new(Mode::Commands),
            watching: Cell::default(),
            has_refused: Cell::default(),
            has_other_state: Cell::default(),
            is_caught_up: Cell::default(),
            subscriptions: Cell::default(),
            confirmed: Cell::default(),
        };
        Self { link: None, state: Rc::new(state) }
    }

    pub fn connect(
        &mut self,
        node: &Arc<Node>,
        profile: &Profile,
        connect_order: &ConnectOrder,
        replay: impl Iterator<Item = Request>,
    ) {
        self.state.protocol.set(profile.protocol);
        self.state.transaction.update(TransactionState::after_end_reply);
        self.state.node.replace(Some(node.clone()));
        let link = Link::open(node.clone(), Sender::Clients, profile, Some(self.state.clone()))
            .behind(connect_order);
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

impl DedicatedState {
    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.transaction.get().is_open_for_client()
    }

    pub fn is_subscribed(&self) -> bool {
        self.subscriptions.get() != [0; 3]
    }

    pub fn holds_anything(&self) -> bool {
        self.is_in_transaction()
            || self.mode.get() != Mode::Commands
            || self.watching.get()
            || self.has_other_state.get()
            || self.is_subscribed()
    }

    pub fn reset(&self) {
        self.transaction.set(TransactionState::Closed);
        self.mode.set(Mode::Commands);
        self.watching.set(false);
        self.has_other_state.set(false);
        self.subscriptions.take();
    }

    /// A refused `MULTI` opens no transaction, but a nested one does not end it either.
    #[inline]
    fn follow_transaction(&self, request: &Request, reply: &[u8]) {
        self.has_refused.update(|has_refused| has_refused || resp::is_error(reply));
        match Command::parse(request) {
            Command::Multi if !resp::is_error(reply) => {
                self.has_refused.set(false);
                self.transaction.update(TransactionState::after_multi_reply)
            }
            Command::Multi if !self.transaction.get().is_open_in_redis() => {
                self.transaction.set(TransactionState::Closed)
            }
            Command::Track(mode) if !resp::is_error(reply) => self.replies.tracking.set(mode),
            Command::Discard if reply.starts_with(b"-NOPERM") => {}
            Command::Exec | Command::Discard => {
                self.transaction.update(TransactionState::after_end_reply)
            }
            _ => {}
        }
    }

    /// Whether `frame` confirms part of `request`, and if so, whether the last part.
    fn confirms(&self, frame: &[u8], request: &Request) -> Option<bool> {
        let Command::Subscription { kind, .. } = Command::parse(request) else { return None };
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
            [b'+', b'0'..=b'9', ..] => return self.mode.get() == Mode::Monitor,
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

impl LinkOwner for DedicatedState {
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
        self.mode.get() == Mode::Tunnel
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
