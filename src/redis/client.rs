//! Commands that snowshed sends by itself, from one thread.
//!
//! Invariant: callers name a slot and never a node, so redirects are followed in one place.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::connection::link::Link;
use super::connection::node::{Failure, Node};
use super::connection::pool::Pool;
use super::connection::profile::Profile;
use super::connection::ticket::Reply;
use super::keyspace::key_slot;
use super::redirect::{Attempt, Redirect};
use super::script::Script;
use super::topology::outage::Outage;
use super::topology::topology::Topology;

use crate::resp::{self, Request, Value};

/// How many calls one task should await together. Joining more than tokio lets it poll in one
/// turn takes time that grows with their square.
pub const CALLS_AT_ONCE: usize = 100;
const SCAN_PAGE: usize = 1000;
/// A slot can stay half moved for ever, so the caller soon hears of it and goes another way.
const SPLIT_SLOT_TRIES: usize = 4;
/// A scan rests this many times as long as each page took, to leave Redis to its other clients.
const SCAN_REST: u32 = 4;
/// A page that took longer has mostly waited for others.
const LONGEST_SCAN_REST: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub struct Client {
    pub topology: Arc<Topology>,
    pool: Rc<Pool>,
    profile: Profile,
}

impl Client {
    /// On snowshed's identity, in database 0.
    pub fn new(topology: Arc<Topology>) -> Self {
        let profile = Profile { credentials: topology.credentials(), ..Profile::default() };
        Self { topology, pool: Pool::own(), profile }
    }

    pub fn with_profile(&self, profile: Profile) -> Self {
        Self { profile, ..self.clone() }
    }

    /// The same, on connections of its own.
    pub fn apart(&self) -> Self {
        Self { pool: Pool::own(), ..self.clone() }
    }

    pub fn in_db(&self, db: u32) -> Self {
        self.with_profile(Profile { db, ..self.profile.clone() })
    }

    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    pub fn link(&self, node: &Arc<Node>) -> Result<Rc<Link>, Failure> {
        self.pool.link(node, &self.profile)
    }

    /// The reply as Redis sent it. `key` is any key of the request.
    pub async fn raw(&self, key: Option<&[u8]>, request: Request) -> Reply {
        if !self.topology.is_cluster() {
            let link = self.link(self.topology.map().node(None)?)?;
            let reply = link.call(request).await?;
            // The only sign that one address hides a cluster. Some put `ERR` before the code.
            if reply.starts_with(b"-CROSSSLOT") || reply.starts_with(b"-ERR CROSSSLOT") {
                self.topology.note_slots();
            }
            return Ok(reply);
        }
        let mut tries = 0;
        let attempt = async |link: Rc<Link>| {
            let reply = link.call(request.clone()).await?;
            tries += 1;
            let gives_up = tries > SPLIT_SLOT_TRIES && reply.starts_with(b"-TRYAGAIN");
            let redirect = Redirect::parse(&reply, &self.topology).filter(|_| !gives_up);
            Ok(redirect.map_or(Attempt::Answered(reply), Attempt::Redirected))
        };
        Redirect::follow(&self.topology, key.map(key_slot), |node| self.link(node), attempt).await
    }

    /// A command whose first argument is its key.
    pub async fn call(&self, words: &[&[u8]]) -> Result<Value, Failure> {
        decoded(self.raw(words.get(1).copied(), Request::new(words)).await)
    }

    pub async fn call_node(&self, node: &Arc<Node>, words: &[&[u8]]) -> Result<Value, Failure> {
        decoded(self.link(node)?.call(Request::new(words)).await)
    }

    pub async fn eval(
        &self,
        script: &Script,
        keys: &[&[u8]],
        arguments: &[&[u8]],
    ) -> Result<Value, Failure> {
        let key = keys.first().copied();
        let reply = self.raw(key, script.by_hash(keys, arguments)).await?;
        if reply.starts_with(b"-NOSCRIPT") {
            return decoded(self.raw(key, script.in_full(keys, arguments)).await);
        }
        decoded(Ok(reply))
    }

    /// Moves the cursor on, to `0` after the last page.
    pub(super) async fn scan_page(
        &self,
        node: &Arc<Node>,
        cursor: &mut Bytes,
        pattern: &[u8],
        count: usize,
    ) -> Result<Vec<Bytes>, Failure> {
        let page = self
            .call_node(
                node,
                &[b"SCAN", cursor, b"MATCH", pattern, b"COUNT", count.to_string().as_bytes()],
            )
            .await?;
        let [Value::Text(next), keys] = page.items() else {
            return Err(Failure::Error("an odd reply to SCAN".into()));
        };
        *cursor = next.clone();
        Ok(keys.items().iter().map(|key| Bytes::copy_from_slice(key.text())).collect())
    }

    /// Hands `visit` each page of the keys that match `pattern`, on every node outside `outage`.
    pub async fn scan<E: From<Failure>>(
        &self,
        pattern: &[u8],
        outage: &Outage,
        mut visit: impl AsyncFnMut(Vec<Bytes>) -> Result<(), E>,
    ) -> Result<(), E> {
        let map = self.topology.map();
        map.node(None)?;
        for node in map.nodes.iter().filter(|node| !outage.has_node(node)) {
            let (mut cursor, mut round_trip) = (Bytes::from_static(b"0"), Duration::MAX);
            // Time on the network is none of Redis's.
            for _ in 0..2 {
                let asked_at = Instant::now();
                self.call_node(node, &[b"PING"]).await?;
                round_trip = round_trip.min(asked_at.elapsed());
            }
            loop {
                let asked_at = Instant::now();
                let keys = self.scan_page(node, &mut cursor, pattern, SCAN_PAGE).await?;
                let rest = (asked_at.elapsed().saturating_sub(round_trip) * SCAN_REST)
                    .min(LONGEST_SCAN_REST);
                let rested_at = Instant::now() + rest;
                visit(keys).await?;
                if cursor == "0" {
                    break;
                }
                tokio::time::sleep_until(rested_at.into()).await;
            }
        }
        Ok(())
    }
}

pub fn decoded(reply: Reply) -> Result<Value, Failure> {
    match reply? {
        frame if resp::is_error(&frame) => Err(Failure::Error(resp::error_text(&frame).into())),
        frame => Ok(Value::decode(&frame)),
    }
}
