//! Asks Redis how it would answer a new connection, without opening one.
//!
//! Invariant: each question starts with `RESET`, so no client's answer depends on another's
//! login. Redis checks every password; nothing is believed because it matches a pool.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::redis::{Credentials, Failure, Link, Profile, Reply, Topology};
use crate::resp::{self, Protocol, Request};

/// Redis hangs up on a larger request from a connection that has not logged in.
const MOST_WORDS: usize = 10;
const MOST_BYTES: usize = 16 * 1024;
/// It also hangs up once such a connection has about a kilobyte of replies unsent.
const MOST_AT_ONCE: usize = 4;

/// What Redis has answered before, for clients that arrive while it is down.
#[derive(Default)]
pub struct Precedents {
    hello: Mutex<[Option<Bytes>; 2]>,
    highest_db: Mutex<u32>,
}

impl Precedents {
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

pub struct Doorman {
    topology: Arc<Topology>,
    link: RefCell<Option<Rc<Link>>>,
    turns: Semaphore,
    pub precedents: Arc<Precedents>,
}

impl Doorman {
    pub fn new(topology: Arc<Topology>, precedents: Arc<Precedents>) -> Self {
        Self { topology, link: RefCell::default(), turns: Semaphore::new(MOST_AT_ONCE), precedents }
    }

    pub fn can_rehearse(request: &Request) -> bool {
        request.word_count() <= MOST_WORDS && request.frame().len() <= MOST_BYTES
    }

    /// The reply that a connection logged in with `credentials` would get.
    pub async fn rehearse(&self, credentials: Option<&Credentials>, request: Request) -> Reply {
        let _turn = self.turns.acquire().await;
        match self.try_once(credentials, request.clone()).await {
            // Redis may have closed the connection for being idle, and nothing here has effects.
            Err(Failure::Lost(_)) => self.try_once(credentials, request).await,
            reply => reply,
        }
    }

    async fn try_once(&self, credentials: Option<&Credentials>, request: Request) -> Reply {
        let link = self.link()?;
        let preamble = [Some(Request::new(&["RESET"])), credentials.map(Credentials::auth)];
        let preamble: Vec<_> = preamble.into_iter().flatten().map(|step| link.call(step)).collect();
        let reply = link.call(request);
        for step in preamble {
            match step.await? {
                frame if frame.starts_with(b"-ERR max ") => {
                    return Err(Failure::Lost(resp::error_text(&frame).into()));
                }
                frame if frame.starts_with(b"-ERR unknown command") => {
                    return Err(Failure::Unfit("this Redis has no RESET, which shared connections need; set pooling = \"dedicated\"".into()));
                }
                frame if resp::is_error(&frame) => {
                    return Err(Failure::Refused(resp::error_text(&frame).into()));
                }
                _ => {}
            }
        }
        reply.await
    }

    fn link(&self) -> Result<Rc<Link>, Failure> {
        let mut current = self.link.borrow_mut();
        if let Some(link) =
            current.as_ref().filter(|link| !link.is_closed() && link.node().check().is_ok())
        {
            return Ok(link.clone());
        }
        let map = self.topology.map();
        let node = map
            .nodes
            .iter()
            .find(|node| node.check().is_ok())
            .map_or_else(|| map.node(None), Ok)?;
        node.check()?;
        Ok(current.insert(Rc::new(Link::open(node.clone(), &Profile::default(), None))).clone())
    }
}
