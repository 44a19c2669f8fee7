//! Asks Redis whether a login may make a write, without making it.
//!
//! Invariant: a command is sent only on a connection whose `MULTI` Redis has accepted, and `EXEC`
//! never is. Redis checks permissions as it queues a command.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::OnceCell;

use crate::net::Address;
use crate::redis::{
    Credentials, Failure, Link, Profile, Sender, Topology, is_unavailable, key_slot,
};
use crate::resp::{self, Request};

/// Redis keeps what is queued until the connection is closed.
const MOST_QUEUED_BYTES: usize = 256 * 1024;
const MOST_CONNECTIONS: usize = 64;
/// Each refused `MULTI` lands in `ACL LOG`, so a connection's answer stands for this long.
const LONGEST_USE: Duration = Duration::from_secs(30);

pub struct WriteChecker {
    topology: Arc<Topology>,
    own: Option<Credentials>,
    open: RefCell<HashMap<(Address, Profile), Rc<OpenTransaction>>>,
}

struct OpenTransaction {
    link: Link,
    opened_at: Instant,
    is_accepted: OnceCell<Result<bool, Failure>>,
    queued_bytes: Cell<usize>,
}

impl WriteChecker {
    pub fn new(topology: &Arc<Topology>) -> Rc<Self> {
        let own = topology.credentials();
        Rc::new(Self { topology: topology.clone(), own, open: RefCell::default() })
    }

    /// Whether Redis would check a write that snowshed makes just as it would this login's.
    pub fn is_own(&self, credentials: &Option<Credentials>) -> bool {
        match (credentials, &self.own) {
            (Some(theirs), Some(own)) => theirs.is_same_login(own),
            (theirs, own) => theirs == own,
        }
    }

    /// `request` writes only `key`. A login that may not run `MULTI` cannot show that it may.
    pub async fn allows(
        &self,
        profile: &Profile,
        key: &[u8],
        request: Request,
    ) -> Result<bool, Failure> {
        let transaction = self.transaction(profile, key)?;
        let begin = async || match transaction.link.call(Request::new(&["MULTI"])).await? {
            reply if is_unavailable(&reply) => Err(Failure::Error(resp::error_text(&reply).into())),
            reply => Ok(!resp::is_error(&reply)),
        };
        if !transaction.is_accepted.get_or_init(begin).await.clone()? {
            return Ok(false);
        }
        transaction.queued_bytes.update(|bytes| bytes + request.frame().len());
        let reply = transaction.link.call(request).await?;
        // Redirects, and a Redis that is full or busy, come after the check of permissions.
        Ok(!["-NOPERM", "-NOAUTH", "-ERR "].iter().any(|code| reply.starts_with(code.as_bytes())))
    }

    fn transaction(&self, profile: &Profile, key: &[u8]) -> Result<Rc<OpenTransaction>, Failure> {
        let (map, mut open) = (self.topology.map(), self.open.borrow_mut());
        let node = map.node(self.topology.is_cluster().then(|| key_slot(key)))?;
        node.check()?;
        let is_usable = |it: &Rc<OpenTransaction>| {
            !it.link.is_closed()
                && !matches!(it.is_accepted.get(), Some(Err(_)))
                && it.queued_bytes.get() < MOST_QUEUED_BYTES
                && it.opened_at.elapsed() < LONGEST_USE
        };
        let name = (node.address.clone(), profile.clone());
        if let Some(known) = open.get(&name).filter(|it| is_usable(it)) {
            return Ok(known.clone());
        }
        let is_crowded = open.len() >= MOST_CONNECTIONS;
        open.retain(|_, it| is_usable(it) && !is_crowded);
        let new = Rc::new(OpenTransaction {
            link: Link::open(node.clone(), Sender::Snowshed, profile, None),
            opened_at: Instant::now(),
            is_accepted: OnceCell::new(),
            queued_bytes: Cell::new(0),
        });
        open.insert(name, new.clone());
        Ok(new)
    }
}
