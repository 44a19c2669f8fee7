//! The task behind a link: connects, then moves bytes both ways.
//!
//! Invariant: each wake-up writes all that senders have queued in one go, and hands each
//! recipient its whole run of replies before it is flushed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::connect_order::Turn;
use super::node::{Failure, Node, Sender, is_unavailable};
use super::profile::Profile;
use super::ticket::{LinkOwner, Recipient, Ticket};
use crate::net::Stream;
use crate::resp::{self, ReplyScanner, Request, WriteQueue};

const SMALLEST_READ: usize = 2 * 1024;
const LARGEST_READ: usize = 128 * 1024;
/// Then other tasks run, such as the one that frees the buffers of a client who is dropped.
const BYTES_PER_TURN: usize = 1 << 20;
/// Silence is sampled this many times in a timeout.
const TICKS: u32 = 8;

/// What the handle and the task that drives the socket share.
pub struct LinkState {
    pub node: Arc<Node>,
    pub sender: Sender,
    pub profile: Profile,
    pub owner: Option<Rc<dyn LinkOwner>>,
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

pub async fn run_pump(state: Rc<LinkState>) {
    let metrics = state.node.common.metrics.clone();
    metrics.redis_connections.raise();
    let (alarm, raised) = tokio::sync::oneshot::channel();
    // A task of its own, so that its timer is not polled on every wake-up of this one.
    let watchdog = tokio::task::spawn_local({
        let state = state.clone();
        async move { alarm.send(watch_timeouts(&state).await) }
    });
    let failure = tokio::select! {
        biased;
        failure = drive(&state) => failure,
        Ok(failure) = raised => failure,
    };
    watchdog.abort();
    metrics.redis_connections.lower();
    close(&state, &failure);
}

fn close(state: &LinkState, failure: &Failure) {
    *state.closed.borrow_mut() = Some(failure.clone());
    state.output.take();
    match &state.owner {
        _ if state.abandoned.get() => {}
        Some(owner) => owner.closed(failure),
        None if matches!(failure, Failure::Lost(_)) => state.node.lose_continuity(),
        None => {}
    }
    for ticket in state.tickets.take() {
        ticket.answer(Err(failure.clone()));
    }
}

/// Returns when Redis has owed a reply for too long, or is no longer the one to ask.
async fn watch_timeouts(state: &LinkState) -> Failure {
    let (node, timeout) = (&state.node, state.node.common.timeout);
    let mut retirement = pin!(node.retirement());
    let (mut seen, mut silent_ticks) = (0, 0);
    loop {
        tokio::select! {
            () = &mut retirement => return Failure::Lost("its server is no longer the primary".into()),
            () = tokio::time::sleep(timeout / TICKS) => {}
        }
        let is_down = || node.check_for(Sender::Clients).is_err();
        let owed =
            state.tickets.borrow().front().is_some_and(|ticket| !ticket.may_block || is_down());
        let progress = state.progress.get();
        silent_ticks = if owed && progress == seen { silent_ticks + 1 } else { 0 };
        seen = progress;
        if timeout / TICKS * silent_ticks > timeout_limit(state) {
            return node.mark_silent(timeout_limit(state));
        }
        if silent_ticks == TICKS + 1 {
            node.mark_silent(timeout);
        }
        if silent_ticks > TICKS {
            release_fallbacks(state);
        }
    }
}

fn timeout_limit(state: &LinkState) -> Duration {
    match state.sender {
        Sender::Snowshed => state.node.common.timeout,
        Sender::Clients => state.node.common.forwarding_timeout,
    }
}

/// Lets go of those who can do without Redis. Their replies, if they come, are dropped.
fn release_fallbacks(state: &LinkState) {
    let release = |ticket: &mut Ticket| {
        let (unheard, _) = Ticket::awaited(ticket.request.clone());
        std::mem::replace(ticket, Ticket { tag: ticket.tag, ..unheard })
    };
    let released: Vec<_> = (state.tickets.borrow_mut().iter_mut())
        .filter(|ticket| ticket.to.has_fallback(&ticket.request))
        .map(release)
        .collect();
    for ticket in released {
        ticket.answer(Err(Failure::Stalled("Redis is slow or down".into())));
    }
}

async fn drive(state: &LinkState) -> Failure {
    let turn = state.turn.take();
    let mut pump = match tokio::time::timeout(timeout_limit(state), Pump::connect(state)).await {
        Ok(Ok(pump)) => pump,
        Ok(Err(failure)) => return failure,
        Err(_) => match state.node.mark_silent(timeout_limit(state)) {
            Failure::Silent(cause) => return Failure::Down(cause),
            stalled => return stalled,
        },
    };
    if let Some(turn) = turn {
        turn.wait().await;
    }
    lost(poll_fn(|context| pump.poll(context)).await)
}

fn lost(error: io::Error) -> Failure {
    Failure::Lost(match crate::net::wants_client_certificate(&error) {
        true => "it wants a client certificate; set `tls_cert_file` and `tls_key_file` in [redis]"
            .into(),
        false => error.to_string().into(),
    })
}

struct Pump<'a> {
    state: &'a LinkState,
    stream: Stream,
    input: BytesMut,
    read_size: usize,
    scanner: ReplyScanner,
    write_was_blocked: bool,
    finished: bool,
    /// Whether a write may still sit in the TLS layer.
    unflushed: bool,
    /// Those who have been given replies since the last read.
    recipients: Vec<Rc<dyn Recipient>>,
}

impl<'a> Pump<'a> {
    async fn connect(state: &'a LinkState) -> Result<Self, Failure> {
        let node = &state.node;
        let stream = node.dial().await.map_err(|error: io::Error| match error.raw_os_error() {
            // ENFILE and EMFILE are this process's trouble; its open connections still work.
            Some(23 | 24) => Failure::Down(format!("cannot connect to Redis: {error}").into()),
            _ => node.mark_down(error),
        })?;
        let (input, scanner, write_was_blocked, finished, unflushed, recipients) =
            Default::default();
        let mut pump = Self {
            state,
            stream,
            input,
            read_size: SMALLEST_READ,
            scanner,
            write_was_blocked,
            finished,
            unflushed,
            recipients,
        };
        // Nothing queued may go out before Redis has accepted the profile that it was sent under.
        let profile = &state.profile;
        let (why, retry) = match pump.shake_hands(profile.handshake(false)).await {
            Err(Failure::Refused(why)) if why.starts_with("NOPERM") => {
                (why, profile.handshake(true))
            }
            outcome => return outcome.map(|()| pump),
        };
        pump.shake_hands(retry).await.map_err(|_| Failure::Refused(why))?;
        Ok(pump)
    }

    async fn shake_hands(&mut self, handshake: Vec<Request>) -> Result<(), Failure> {
        for request in handshake {
            let reply = self.exchange(&request).await.map_err(lost)?;
            if resp::is_error(&reply) {
                let is_passing = is_unavailable(&reply) || reply.starts_with(b"-ERR max ");
                return Err(if is_passing { Failure::Lost } else { Failure::Refused }(
                    resp::error_text(&reply).into(),
                ));
            }
        }
        Ok(())
    }

    async fn exchange(&mut self, request: &Request) -> io::Result<Bytes> {
        self.stream.write_all(request.frame()).await?;
        self.stream.flush().await?;
        loop {
            if let Some(frame) = self.next_frame()? {
                return Ok(frame);
            }
            if self.stream.read_buf(&mut self.input).await? == 0 {
                return Err(io::Error::other("Redis closed it"));
            }
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        let (state, mut bytes_read) = (self.state, 0);
        loop {
            if state.abandoned.get() {
                return Poll::Ready(io::Error::other("it is no longer needed"));
            }
            if self.write(context).is_err() {
                // Redis may have said why before it hung up, so the read side has the last word.
                state.output.take();
            }
            let ready = state.owner.as_ref().is_none_or(|owner| owner.poll_ready(context));
            if !ready && state.tickets.borrow().is_empty() {
                break;
            }
            match self.read(context) {
                Poll::Pending => break,
                Poll::Ready(Ok(count)) => bytes_read += count,
                Poll::Ready(Err(error)) => return Poll::Ready(error),
            }
            if bytes_read > BYTES_PER_TURN {
                context.waker().wake_by_ref();
                break;
            }
        }
        state.waker.set(Some(context.waker().clone()));
        Poll::Pending
    }

    fn write(&mut self, context: &mut Context<'_>) -> io::Result<()> {
        let mut output = self.state.output.borrow_mut();
        while !output.is_empty() {
            let Poll::Ready(written) =
                Pin::new(&mut self.stream).poll_write(context, output.front())?
            else {
                self.write_was_blocked = true;
                return Ok(());
            };
            output.advance(written);
            self.unflushed = true;
            // A frozen server's kernel takes bytes too, but only until its buffer is full.
            if std::mem::take(&mut self.write_was_blocked) {
                self.state.progress.update(|count| count + 1);
            }
        }
        if self.unflushed {
            self.unflushed = Pin::new(&mut self.stream).poll_flush(context)?.is_pending();
        }
        if self.state.finishing.get() && !self.finished {
            self.finished = Pin::new(&mut self.stream).poll_shutdown(context)?.is_ready();
        }
        Ok(())
    }

    fn read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let announced = self.scanner.known_length().saturating_sub(self.input.len());
        // More room than a large reply needs would double its buffer, which its client then holds.
        let needed = if announced > 0 { announced } else { self.read_size / 2 };
        if self.input.capacity() - self.input.len() < needed {
            self.input.reserve(self.read_size.max(announced));
        }
        let room = self.input.capacity() - self.input.len();
        let count = std::task::ready!(pin!(self.stream.read_buf(&mut self.input)).poll(context))?;
        if count == 0 {
            return Poll::Ready(Err(io::Error::other("Redis closed it")));
        }
        if count == room {
            self.read_size = (self.read_size * 2).min(LARGEST_READ);
        }
        self.state.progress.update(|count| count + 1);
        Poll::Ready(self.deliver().map(|()| count))
    }

    fn deliver(&mut self) -> io::Result<()> {
        let state = self.state;
        if let Some(owner) = state.owner.as_ref().filter(|owner| owner.wants_raw_bytes()) {
            owner.claim(&self.input.split().freeze(), None);
            return Ok(());
        }
        let outcome = loop {
            let frame = match self.next_frame() {
                Ok(Some(frame)) => frame,
                end => break end.map(drop),
            };
            let claimed = match &state.owner {
                Some(owner) => owner.claim(&frame, state.tickets.borrow().front()),
                None => frame.starts_with(b">"),
            };
            if claimed {
                continue;
            }
            let Some(ticket) = state.tickets.borrow_mut().pop_front() else {
                break Err(io::Error::other(resp::error_text(&frame[..frame.len().min(200)])));
            };
            if frame.starts_with(b"-READONLY You can't write") {
                state.node.note_refused_write(&state.profile);
            }
            if !self.recipients.last().is_some_and(|last| Rc::ptr_eq(last, &ticket.to)) {
                self.recipients.push(ticket.to.clone());
            }
            ticket.to.deliver(ticket.tag, ticket.request, Ok(frame));
        };
        self.recipients.drain(..).for_each(|recipient| recipient.flush());
        outcome
    }

    #[inline]
    fn next_frame(&mut self) -> io::Result<Option<Bytes>> {
        let Some(length) = self.scanner.scan(&self.input).map_err(io::Error::other)? else {
            return Ok(None);
        };
        let frame = self.input.split_to(length).freeze();
        if length > LARGEST_READ {
            // Otherwise the rest of the buffer would keep the huge allocation alive.
            self.input = BytesMut::from(&self.input[..]);
        }
        Ok(Some(frame))
    }
}
