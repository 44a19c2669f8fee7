//! A client's requests, as they arrive.
//!
//! Invariant: requests come out in order, and a violation only after every request before it.

use std::collections::VecDeque;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncReadExt;

use super::buffer_memory::BufferShare;
use crate::net::Reader;
use crate::proxy::command::{Command, LoginCommand};
use crate::resp::{Request, RequestLimits, RequestScanner, Violation};

const SMALLEST_READ: usize = 1024;
const LARGEST_READ: usize = 64 * 1024;
/// A client that waits keeps no larger buffer, since only what it holds is counted.
const MOST_KEPT: usize = 8 * 1024;
/// How much is read while earlier requests are held up.
const READ_AHEAD: usize = 256 * 1024;
/// And while one is blocked, when only the end of the input shows that the client has left.
const BLOCKED_READ_AHEAD: usize = 16 << 20;
const LOOK_AHEAD: usize = 256;

pub struct Requests {
    reader: Reader,
    share: Rc<BufferShare>,
    input: BytesMut,
    read_size: usize,
    /// The size of the allocation that `input` is the rest of.
    allocated: usize,
    scanner: RequestScanner,
    scanned: VecDeque<Request>,
    violation: Option<Violation>,
    pub limits: RequestLimits,
    pub has_ended: bool,
    /// Whether the last read filled its buffer.
    has_more: bool,
    /// Every request read so far had been sent by then.
    pub arrived_at: Instant,
}

impl Requests {
    pub fn new(reader: Reader, limits: RequestLimits, share: Rc<BufferShare>) -> Self {
        let (input, scanner, scanned, violation, has_ended) = Default::default();
        Self {
            reader,
            share,
            input,
            read_size: SMALLEST_READ,
            allocated: 0,
            scanner,
            scanned,
            violation,
            limits,
            has_ended,
            has_more: false,
            arrived_at: Instant::now(),
        }
    }

    #[inline]
    pub fn next(&mut self) -> Result<Option<Request>, Violation> {
        match self.scanned.pop_front() {
            Some(request) => Ok(Some(request)),
            None => self.scan(),
        }
    }

    /// The next few requests that have arrived whole.
    pub fn look_ahead(&mut self) -> &VecDeque<Request> {
        // A client's first reads are small, and the rest of its pipeline is in the socket.
        while self.has_more
            && self.scan_ahead(LOOK_AHEAD).len() < LOOK_AHEAD
            && !self.is_full()
            && self.poll_read(&mut Context::from_waker(Waker::noop())).is_ready()
        {}
        self.scan_ahead(LOOK_AHEAD)
    }

    /// At most so many of the same, unless an earlier look has seen the next request.
    #[inline]
    pub fn look_ahead_once(&mut self, most: usize) -> Option<&VecDeque<Request>> {
        let is_new = self.scanned.is_empty() && !self.input.is_empty();
        is_new.then(|| self.scan_ahead(most))
    }

    fn scan_ahead(&mut self, most: usize) -> &VecDeque<Request> {
        // The requests after a `RESET` may have lower limits.
        let is_reset =
            |request: &Request| Command::parse(request) == Command::Login(LoginCommand::Reset);
        while self.scanned.len() < most
            && !self.scanned.back().is_some_and(|last| last.word_count() == 1 && is_reset(last))
            && let Ok(Some(request)) = self.scan()
        {
            self.scanned.push_back(request);
        }
        &self.scanned
    }

    #[inline]
    fn scan(&mut self) -> Result<Option<Request>, Violation> {
        if let Some(violation) = self.violation {
            return Err(violation);
        }
        let request = self
            .scanner
            .next(&mut self.input, self.limits)
            .inspect_err(|violation| self.violation = Some(*violation))?;
        if request.as_ref().is_some_and(|request| request.frame().len() > READ_AHEAD) {
            // Otherwise the rest of the buffer would keep the huge allocation alive.
            self.input = BytesMut::from(&self.input[..]);
        }
        self.share.set_input(self.input.len());
        Ok(request)
    }

    pub fn is_empty(&self) -> bool {
        self.input.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.input.len() >= READ_AHEAD
    }

    pub fn is_overflowing(&self) -> bool {
        self.input.len() >= BLOCKED_READ_AHEAD
    }

    pub fn take_rest(&mut self) -> Bytes {
        self.input.split().freeze()
    }

    /// Reads once. An error ends the input, as the client's leaving does.
    #[inline]
    pub fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if self.input.capacity() - self.input.len() < self.read_size / 2 {
            // Doubling keeps a large request linear, without believing a length that it only
            // claims.
            self.input.reserve(self.read_size.max(self.input.len()));
            self.allocated = self.input.capacity();
        }
        let room = self.input.capacity() - self.input.len();
        let Poll::Ready(count) = pin!(self.reader.read_buf(&mut self.input)).poll(context) else {
            if self.allocated > MOST_KEPT && self.input.len() < SMALLEST_READ {
                (self.input, self.allocated) = (BytesMut::from(&self.input[..]), 0);
            }
            return Poll::Pending;
        };
        let count = count.unwrap_or(0);
        (self.has_ended, self.has_more) = (count == 0, count == room);
        self.share.set_input(self.input.len());
        self.arrived_at = Instant::now();
        if count == room {
            self.read_size = (self.read_size * 2).min(LARGEST_READ);
        } else if count < self.read_size / 16 {
            self.read_size = (self.read_size / 2).max(SMALLEST_READ);
        }
        Poll::Ready(())
    }
}
