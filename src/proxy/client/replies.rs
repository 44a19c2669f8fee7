//! A client's replies: put back in the order asked, and written out.
//!
//! Invariant: taking a reply never waits, so a slow client holds up no shared connection. Its
//! session stops sending instead, and past `max_output_buffer` the client is dropped.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::Bytes;

use super::buffer_memory::BufferShare;
use crate::config::Limits;
use crate::metrics::Metrics;
use crate::net::Writer;
use crate::proxy::command::TrackingMode;
use crate::redis::{Failure, Recipient, Reply};
use crate::resp::{Request, WriteQueue};

/// Nothing more is sent to Redis while this much waits for the client, or for Redis.
const HIGH_WATER: usize = 1 << 20;
/// The window starts small and grows with each reply, so large replies show before many are due.
const FIRST_WINDOW: usize = 16;
const WINDOW_BYTES: usize = 8 << 20;
/// A parked reply smaller than this is copied, so that it does not pin a whole read buffer.
const SMALL: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Open,
    /// Whether the client will be closed is being decided.
    Held,
    /// The client has stopped listening, but what it sent is still carried out.
    Unread,
    /// What is queued is written, and nothing more.
    Closed,
}

struct Slot {
    reply: Option<Bytes>,
    muted: bool,
    request_size: usize,
}

#[derive(Default)]
struct Queue {
    slots: VecDeque<Slot>,
    /// The tag of the first slot.
    first: u64,
    /// Each goes out once every slot before its tag has.
    pushes: VecDeque<(u64, Bytes)>,
    output: WriteQueue,
    parked_bytes: usize,
    request_bytes: usize,
    window: usize,
}

pub struct Replies {
    this: Weak<Self>,
    writer: Writer,
    pub limits: Cell<Limits>,
    pub share: Rc<BufferShare>,
    metrics: Arc<Metrics>,
    queue: RefCell<Queue>,
    phase: Cell<Phase>,
    /// Whether the current request's reply is to be dropped, as `CLIENT REPLY` asks.
    pub muted: Cell<bool>,
    /// Set while the client writes without reading; cleared when it reads.
    pub stalled: Cell<bool>,
    pub written: Cell<usize>,
    pub tracking: Cell<TrackingMode>,
    awaiting_socket: Cell<bool>,
    session: RefCell<Waker>,
    session_wants_progress: Cell<bool>,
    paused_link: Cell<Option<Waker>>,
}

impl Replies {
    pub fn new(
        writer: Writer,
        limits: Limits,
        share: BufferShare,
        metrics: Arc<Metrics>,
    ) -> Rc<Self> {
        let queue = RefCell::new(Queue {
            window: FIRST_WINDOW.min(limits.max_pending_replies),
            ..Queue::default()
        });
        let (muted, stalled, written, awaiting_socket, session_wants_progress, paused_link) =
            Default::default();
        let (phase, session) = (Cell::new(Phase::Open), RefCell::new(Waker::noop().clone()));
        Rc::new_cyclic(|this| Self {
            this: this.clone(),
            writer,
            limits: Cell::new(limits),
            share: Rc::new(share),
            metrics,
            queue,
            phase,
            tracking: Cell::default(),
            muted,
            stalled,
            written,
            awaiting_socket,
            session,
            session_wants_progress,
            paused_link,
        })
    }

    /// Keeps the next place in the order, and gives its tag.
    #[inline]
    pub fn reserve(&self, request_size: usize) -> u64 {
        let mut queue = self.queue.borrow_mut();
        queue.request_bytes += request_size;
        queue.slots.push_back(Slot { reply: None, muted: self.muted.get(), request_size });
        queue.first + queue.slots.len() as u64 - 1
    }

    /// The tag that `reserve` gave last.
    pub fn last_tag(&self) -> u64 {
        let queue = self.queue.borrow();
        (queue.first + queue.slots.len() as u64).wrapping_sub(1)
    }

    #[inline]
    pub fn fill(&self, tag: u64, frame: Bytes) {
        let queue = &mut *self.queue.borrow_mut();
        let index = tag.wrapping_sub(queue.first) as usize;
        let Some(slot) = queue.slots.get_mut(index).filter(|_| self.phase.get() != Phase::Closed)
        else {
            return;
        };
        queue.request_bytes -= slot.request_size;
        queue.window = (queue.window + 1).min(self.limits.get().max_pending_replies);
        if frame.len() * queue.window > WINDOW_BYTES {
            queue.window = (WINDOW_BYTES / frame.len()).max(1);
        }
        let frame = if slot.muted { Bytes::new() } else { frame };
        if index > 0 {
            queue.parked_bytes += frame.len();
            slot.reply =
                Some(if frame.len() < SMALL { Bytes::copy_from_slice(&frame) } else { frame });
            return;
        }
        queue.output.push(&frame);
        queue.slots.pop_front();
        queue.first += 1;
        queue.release_parked();
    }

    /// Answers the current request from here.
    #[inline]
    pub fn say(&self, frame: Bytes) {
        self.fill(self.reserve(0), frame);
    }

    /// The same for a frame from memory. A client that reads nothing can be given these faster
    /// than any reply from Redis, so its limit is looked at here.
    #[inline]
    pub fn say_remembered<F: AsRef<[u8]> + Send + 'static>(&self, frame: F) {
        match frame.as_ref() {
            large if large.len() >= SMALL => self.say(Bytes::from_owner(frame)),
            small if self.is_answered() && !self.muted.get() => {
                self.queue.borrow_mut().output.copy(small)
            }
            small => self.say(Bytes::copy_from_slice(small)),
        }
        if self.stalled.get() {
            self.flush();
        }
    }

    /// Passes on what Redis sent unasked: before the reply with `tag`, or after all so far.
    pub fn push(&self, before: Option<u64>, frame: &Bytes) {
        let mut queue = self.queue.borrow_mut();
        let before = before.unwrap_or(queue.first + queue.slots.len() as u64);
        queue.parked_bytes += frame.len();
        queue.pushes.push_back((before, frame.clone()));
        queue.release_parked();
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        let queue = self.queue.borrow();
        let is_backlogged =
            queue.output.len() + queue.parked_bytes >= HIGH_WATER && !self.stalled.get();
        queue.slots.len() < queue.window && queue.request_bytes < HIGH_WATER && !is_backlogged
    }

    pub fn is_backlogged(&self) -> bool {
        self.queue.borrow().output.len() >= HIGH_WATER
    }

    pub fn unanswered(&self) -> usize {
        self.queue.borrow().slots.len()
    }

    /// Whether every request so far has its reply.
    pub fn is_answered(&self) -> bool {
        self.queue.borrow().slots.is_empty()
    }

    /// The same, up to the request with this tag.
    pub fn is_answered_through(&self, tag: u64) -> bool {
        self.queue.borrow().first >= tag.wrapping_add(1)
    }

    pub fn is_written(&self) -> bool {
        self.queue.borrow().output.is_empty()
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.phase.get() == Phase::Closed
    }

    pub fn is_held(&self) -> bool {
        self.phase.get() == Phase::Held
    }

    /// Keeps later replies from the client until `resume` or `abort`.
    pub fn hold(&self) {
        self.flush();
        if self.phase.get() == Phase::Open && self.is_written() {
            self.phase.set(Phase::Held);
        }
    }

    pub fn resume(&self) {
        if self.is_held() {
            self.phase.set(Phase::Open);
            self.flush();
        }
    }

    /// Ends the session once what is already in order has been written.
    pub fn close(&self) {
        if self.phase.replace(Phase::Closed) == Phase::Held {
            self.queue.borrow_mut().output = WriteQueue::default();
        }
        self.flush();
        self.wake();
    }

    pub fn abort(&self) {
        self.queue.take();
        self.share.set_output(0, 0);
        self.phase.set(Phase::Closed);
        self.writer.shutdown(Shutdown::Both);
        self.wake();
    }

    pub fn end_output(&self) {
        self.writer.shutdown(Shutdown::Write);
    }

    /// Registers the session, to be woken on closing, and after each flush if it wants that.
    #[inline]
    pub fn listen(&self, context: &Context<'_>, wants_progress: bool) {
        self.session.borrow_mut().clone_from(context.waker());
        self.session_wants_progress.set(wants_progress);
    }

    pub fn wake(&self) {
        self.session.borrow().wake_by_ref();
    }

    pub fn wake_when_written(&self, context: &Context<'_>) {
        self.paused_link.set(Some(context.waker().clone()));
    }

    #[inline]
    pub fn flush(&self) {
        let backlog = self.write();
        if backlog > self.limits.get().max_output_buffer && self.is_over_limit() {
            self.metrics.clients_dropped.add(1);
            tracing::warn!("dropped a client that left more than max_output_buffer unread");
            self.abort();
        } else if !self.count_output(backlog) {
            self.abort();
        }
        if self.session_wants_progress.replace(false) {
            self.wake();
        }
        if backlog < HIGH_WATER
            && let Some(link) = self.paused_link.take()
        {
            link.wake();
        }
    }

    /// False if the client is to be closed.
    #[inline]
    fn count_output(&self, backlog: usize) -> bool {
        let queue = self.queue.borrow();
        let front = if queue.output.is_empty() { 0 } else { queue.output.front().len() };
        self.share.set_output(backlog + queue.request_bytes, front.max(queue.request_bytes))
    }

    /// One reply may be any size that Redis allows, so the one being written does not count.
    fn is_over_limit(&self) -> bool {
        let queue = self.queue.borrow();
        queue.output.len() + queue.parked_bytes - queue.output.front().len()
            > self.limits.get().max_output_buffer
    }

    /// Gives how many bytes are still held.
    #[inline]
    fn write(&self) -> usize {
        let mut queue = self.queue.borrow_mut();
        while !queue.output.is_empty() && !self.awaiting_socket.get() && !self.is_held() {
            let written = if self.phase.get() == Phase::Unread {
                Err(ErrorKind::BrokenPipe.into())
            } else {
                self.writer.try_write(queue.output.front())
            };
            match written {
                Ok(count) => {
                    queue.output.advance(count);
                    self.written.update(|total| total.wrapping_add(count));
                    self.stalled.set(false);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.await_socket(),
                Err(_) => {
                    queue.output = WriteQueue::default();
                    self.phase
                        .update(|phase| if phase == Phase::Open { Phase::Unread } else { phase });
                }
            }
        }
        queue.output.len() + queue.parked_bytes
    }

    #[cold]
    fn await_socket(&self) {
        self.awaiting_socket.set(true);
        let Some(this) = self.this.upgrade() else { return };
        tokio::task::spawn_local(async move {
            this.writer.writable().await.ok();
            this.awaiting_socket.set(false);
            this.flush();
        });
    }
}

impl Queue {
    #[inline]
    fn release_parked(&mut self) {
        loop {
            let frame = match self.pushes.pop_front_if(|(before, _)| *before <= self.first) {
                Some((_, push)) => push,
                None => {
                    let Some(Slot { reply: Some(reply), .. }) =
                        self.slots.pop_front_if(|slot| slot.reply.is_some())
                    else {
                        return;
                    };
                    self.first += 1;
                    reply
                }
            };
            self.parked_bytes -= frame.len();
            self.output.push(&frame);
        }
    }
}

impl Recipient for Replies {
    #[inline]
    fn deliver(self: Rc<Self>, tag: u64, _: Request, reply: Reply) {
        self.settle(tag, reply);
    }

    fn flush(&self) {
        Self::flush(self);
    }
}

impl Replies {
    /// Fills a slot with Redis's reply, or with why there is none.
    #[inline]
    pub fn settle(&self, tag: u64, reply: Reply) {
        match reply {
            Ok(frame) => self.fill(tag, frame),
            Err(failure) => {
                self.fill(tag, failure.reply());
                // Redis closes the connections of a user who is gone; the client must log in anew.
                if matches!(failure, Failure::Refused(_)) {
                    self.close();
                }
            }
        }
    }
}
