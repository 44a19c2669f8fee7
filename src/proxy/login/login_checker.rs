//! Asks Redis how it would answer a new connection, without opening one.
//!
//! Invariant: each question has a link to itself and starts with `RESET`, or where Redis lacks
//! that a new link, so no client's answer depends on another's login. Redis checks every password;
//! nothing is believed because it matches a pool.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::proxy::command::Command;
use crate::redis::{Credentials, Failure, Link, Profile, Reply, Sender, Topology};
use crate::resp::{self, Protocol, Request};

/// Redis hangs up on a larger request from a connection that has not logged in.
const MOST_WORDS: usize = 10;
const MOST_BYTES: usize = 16 * 1024;
const MOST_LINKS: usize = 4;

/// What Redis has answered before, for clients that arrive while it is down.
#[derive(Default)]
pub struct HandshakeCache {
    hello: Mutex<[Option<Bytes>; 2]>,
    highest_db: Mutex<u32>,
}

impl HandshakeCache {
    pub fn record_hello(&self, protocol: Protocol, reply: &[u8]) {
        self.hello.lock()[protocol as usize] = Some(Bytes::copy_from_slice(reply));
    }

    pub fn hello(&self, protocol: Protocol) -> Option<Bytes> {
        self.hello.lock()[protocol as usize].clone()
    }

    pub fn record_db(&self, db: u32) {
        let mut highest = self.highest_db.lock();
        *highest = db.max(*highest);
    }

    pub fn has_db(&self, db: u32) -> bool {
        db <= *self.highest_db.lock()
    }
}

pub struct LoginChecker {
    topology: Arc<Topology>,
    idle: RefCell<Vec<Link>>,
    turns: Semaphore,
    lacks_reset: Cell<bool>,
    pub handshakes: Arc<HandshakeCache>,
}

impl LoginChecker {
    pub fn new(topology: Arc<Topology>, handshakes: Arc<HandshakeCache>) -> Self {
        Self {
            topology,
            idle: RefCell::default(),
            turns: Semaphore::new(MOST_LINKS),
            lacks_reset: Cell::new(false),
            handshakes,
        }
    }

    pub fn can_try(request: &Request) -> bool {
        request.word_count() <= MOST_WORDS && request.frame().len() <= MOST_BYTES
    }

    /// The reply that a connection logged in with `credentials` would get.
    pub async fn try_as_new_connection(
        &self,
        credentials: Option<&Credentials>,
        request: Request,
    ) -> Reply {
        let _turn = self.turns.acquire().await;
        match self.try_once(credentials, request.clone()).await {
            // Redis may have closed the connection for being idle, and nothing here has effects.
            Err(Failure::Lost(_)) => {
                self.idle.take();
                self.try_once(credentials, request).await
            }
            reply => reply,
        }
    }

    /// The same, waiting out a stall unless the answer is known from before.
    pub async fn try_through_stall(
        &self,
        credentials: Option<&Credentials>,
        request: Request,
        has_cached_reply: bool,
    ) -> Reply {
        let attempt = async || self.try_as_new_connection(credentials, request.clone()).await;
        if has_cached_reply {
            attempt().await
        } else {
            self.topology.outlasting_stalls(attempt).await
        }
    }

    async fn try_once(&self, credentials: Option<&Credentials>, request: Request) -> Reply {
        let link = self.link()?;
        if self.lacks_reset.get() {
            return ask_new(&link, credentials, request).await;
        }
        let reply = ask(&link, credentials, request.clone()).await;
        if matches!(reply, Err(Failure::Unfit(_))) {
            self.lacks_reset.set(true);
            self.idle.take();
            return ask_new(&self.link()?, credentials, request).await;
        }
        // A link that is still owed replies would give them to the next question.
        if link.is_idle() {
            self.idle.borrow_mut().push(link);
        }
        reply
    }

    fn link(&self) -> Result<Link, Failure> {
        let mut idle = self.idle.borrow_mut();
        idle.retain(|link| !link.is_closed() && link.node().check().is_ok());
        if let Some(link) = idle.pop() {
            return Ok(link);
        }
        let map = self.topology.map();
        let node = map
            .nodes
            .iter()
            .find(|node| node.check().is_ok())
            .map_or_else(|| map.node(None), Ok)?;
        node.check()?;
        Ok(Link::open(node.clone(), Sender::Snowshed, &Profile::default(), None))
    }
}

/// Nothing is sent ahead of a login but what has been answered: see `Command::may_log_in`.
async fn ask(link: &Link, credentials: Option<&Credentials>, request: Request) -> Reply {
    let mut latest = link.call(Request::new(&["RESET"]));
    if let Some(credentials) = credentials {
        accepted(latest.await)?;
        latest = link.call(credentials.auth());
    }
    if Command::parse(&request).may_log_in() {
        accepted(latest.await)?;
        return link.call(request).await;
    }
    let reply = link.call(request);
    accepted(latest.await)?;
    reply.await
}

async fn ask_new(link: &Link, credentials: Option<&Credentials>, request: Request) -> Reply {
    if let Some(credentials) = credentials {
        accepted(link.call(credentials.auth()).await)?;
    }
    link.call(request).await
}

fn accepted(reply: Reply) -> Result<(), Failure> {
    match reply? {
        frame if frame.starts_with(b"-ERR max ") => {
            Err(Failure::Lost(resp::error_text(&frame).into()))
        }
        frame if frame.starts_with(b"-ERR unknown command") => {
            Err(Failure::Unfit(resp::error_text(&frame).into()))
        }
        frame if resp::is_error(&frame) => Err(Failure::Refused(resp::error_text(&frame).into())),
        _ => Ok(()),
    }
}
