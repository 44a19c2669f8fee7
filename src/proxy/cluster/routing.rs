//! Decides which nodes a command goes to.
//!
//! Invariant: a command is split only where Redis promises nothing across its keys that the
//! split would break, `MSET`'s atomicity aside. The rest get Redis's own `CROSSSLOT`.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::disguise::NO_CLUSTER;
use super::merge::{Merge, ScanPlace};
use super::relay::{Part, Relay};
use super::transaction::{CROSSSLOT, Transaction};
use crate::proxy::forward::Needs;
use crate::proxy::session::{Closed, Session, Step};
use crate::proxy::verb::{Channels, NameBuffer, Verb, lowered};
use crate::proxy::worker::Worker;
use crate::redis::{self, LARGEST_SHARED, Link, Map, Node, Profile, Recipient, Spec, Spread};
use crate::resp::{self, Request};

/// One client's state on Cluster.
pub struct Cluster {
    pub(super) relay: Rc<Relay>,
    pub(super) transaction: Option<Transaction>,
    /// The connection that holds the client's `WATCH`, and its slot.
    pub(super) watch: Option<(Rc<Link>, u16)>,
}

impl Cluster {
    pub fn new(worker: &Worker) -> Self {
        Self { relay: Relay::new(&worker.topology, &worker.pool), transaction: None, watch: None }
    }

    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn is_blocked(&self) -> bool {
        self.relay.blocked.get()
    }

    pub fn set_profile(&self, profile: &Profile) {
        self.relay.profile.replace(profile.clone());
    }

    pub fn reset(&mut self) {
        (self.transaction, self.watch) = (None, None);
        self.relay.own.clear();
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.reset();
    }
}

pub(super) fn slots(verb: Verb, spec: Option<&Spec>, request: &Request) -> Vec<u16> {
    match spec {
        Some(spec) => spec.keys(request).iter().map(|key| redis::slot(key.name)).collect(),
        None if matches!(verb, Verb::Get | Verb::Mget) => {
            request.words().skip(1).map(redis::slot).collect()
        }
        None => Vec::new(),
    }
}

/// The reply to a command that cannot work through a sidecar on Cluster.
pub(super) fn refusal(verb: Verb, request: &Request) -> Option<Bytes> {
    let [name, sub] =
        [0, 1].map(|index| lowered(request.word(index), &mut NameBuffer::default()).to_vec());
    match (verb, &name[..], &sub[..]) {
        (Verb::Subscription { subscribe: true, .. }, ..)
            if request.words().any(|channel| channel.starts_with(b"__key")) =>
        {
            Some(resp::error(
                "ERR",
                "each node of a Redis Cluster announces only its own keys; subscribe on each node",
            ))
        }
        (_, b"cluster" | b"readonly" | b"readwrite" | b"asking", _) => Some(NO_CLUSTER),
        (Verb::Wait | Verb::Monitor | Verb::Tunnel, ..)
        | (_, b"client", b"tracking" | b"caching" | b"no-touch")
        | (_, b"role", _) => Some(resp::error(
            "ERR",
            "this command speaks of one node, and cannot work on Redis Cluster; connect to that node",
        )),
        _ => None,
    }
}

/// Whether the command, outside a transaction, would go to more than one node.
pub(super) fn spans_nodes(spec: Option<&Spec>, request: &Request) -> bool {
    match lowered(request.word(0), &mut NameBuffer::default()) {
        b"ping" => false,
        b"scan" => true,
        _ => spec.is_some_and(|spec| spec.spread.is_some()),
    }
}

impl Session {
    pub async fn route_in_cluster(
        &mut self,
        verb: Verb,
        spec: Option<&Spec>,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let relay = self.cluster.as_ref().ok_or(Closed)?.relay.clone();
        if self.is_in_transaction()
            || matches!(
                verb,
                Verb::Multi | Verb::Exec | Verb::Discard | Verb::Watch | Verb::Unwatch
            )
        {
            return self.transact(verb, spec, to, request).await;
        }
        if let Some(refusal) = refusal(verb, &request) {
            self.replies.say(refusal);
            return Ok(());
        }
        let is_private = needs != Needs::Nothing || request.frame().len() > LARGEST_SHARED;
        // One that visits every node must not arrive before an earlier one that was redirected.
        if !relay.is_ready() || (is_private || spans_nodes(spec, &request)) && !relay.is_idle() {
            self.wait_until(|_| relay.is_idle()).await?;
        }
        let (map, slots) = (relay.map(), slots(verb, spec, &request));
        // Valkey 9.1 does not refuse this itself, and would store keys on the wrong node.
        if slots.iter().any(|slot| *slot != slots[0])
            && request.word(0).eq_ignore_ascii_case(b"msetex")
        {
            self.replies.say(Bytes::from_static(CROSSSLOT));
            return Ok(());
        }
        let (parts, merge) = plan(&map, spec, &slots, &request);
        // A node can put off a command with several keys, and the next must not overtake it.
        let goes_alone = is_private || parts.len() == 1 && slots.len() > 1;
        relay.send(self.ticket(needs, to, request), parts, merge, is_private, goes_alone);
        Ok(())
    }

    /// Points the client's own connection at the right node. False if it has been answered.
    pub async fn prepare_mode_in_cluster(
        &mut self,
        verb: Verb,
        request: &Request,
    ) -> Result<bool, Closed> {
        if self.is_in_transaction() {
            return self
                .spoil_transaction(resp::error(
                    "ERR",
                    "this command cannot be in a transaction on Cluster",
                ))
                .map(|()| false);
        }
        if let Some(refusal) = refusal(verb, request) {
            self.replies.say(refusal);
            return Ok(false);
        }
        if verb != (Verb::Subscription { kind: Channels::Shard, subscribe: true }) {
            return Ok(true);
        }
        let map = self.worker.topology.map();
        let Ok(node) = map.node(Some(redis::slot(request.word(1)))) else { return Ok(true) };
        let subscribed_at =
            self.private.as_ref().filter(|it| it.state.is_subscribed()).and_then(|it| it.link());
        if subscribed_at.is_some_and(|link| !Arc::ptr_eq(link.node(), node)) {
            self.replies.say(resp::error(
                "ERR",
                "this connection is subscribed on another shard; use one connection for each",
            ));
            return Ok(false);
        }
        match self.connect_privately(Some(node)).await? {
            Ok(()) => Ok(true),
            Err(failure) => self.refuse(verb, &failure).map(|()| false),
        }
    }
}

fn plan(map: &Map, spec: Option<&Spec>, slots: &[u16], request: &Request) -> (Vec<Part>, Merge) {
    let at_slot =
        |slot: Option<u16>, request: Request| Part { node: map.node(slot).cloned(), slot, request };
    let at_node =
        |node: &Arc<Node>, request: Request| Part { node: Ok(node.clone()), slot: None, request };
    let whole = |merge: Merge| (vec![at_slot(slots.first().copied(), request.clone())], merge);
    let everywhere = |merge: Merge| {
        (map.nodes.iter().map(|node| at_node(node, request.clone())).collect(), merge)
    };
    let split = |width: usize, spread: Spread| {
        let words: Vec<_> = request.words().collect();
        let part = |(share, slot): (&[&[u8]], &u16)| {
            at_slot(Some(*slot), Request::new(&[&words[..1], share].concat()))
        };
        (words[1..].chunks(width).zip(slots).map(part).collect(), Merge::Spread(spread))
    };
    let spans_slots = slots.iter().any(|slot| *slot != slots[0]);
    match lowered(request.word(0), &mut NameBuffer::default()) {
        _ if map.nodes.is_empty() => whole(Merge::Only),
        b"mget" if spans_slots => split(1, Spread::Concatenated),
        b"del" | b"unlink" | b"exists" | b"touch" if spans_slots => split(1, Spread::Sum),
        b"mset" if spans_slots && request.word_count() % 2 == 1 => split(2, Spread::AllSucceeded),
        b"ping" => whole(Merge::Only),
        b"info" => whole(Merge::Info),
        b"randomkey" => everywhere(Merge::AnyValue),
        // Redis 7.0 gives no tip for these.
        b"acl"
            if [&b"setuser"[..], b"deluser"]
                .iter()
                .any(|it| request.word(1).eq_ignore_ascii_case(it)) =>
        {
            everywhere(Merge::Spread(Spread::AllSucceeded))
        }
        b"scan" => {
            let cursor =
                str::from_utf8(request.word(1)).ok().and_then(|text| text.parse::<u64>().ok());
            let Some(cursor) = cursor else { return whole(Merge::Only) };
            let (place, inner) = ScanPlace::find(map, cursor);
            let inner = inner.to_string();
            let words: Vec<_> = [request.word(0), inner.as_bytes()]
                .into_iter()
                .chain(request.words().skip(2))
                .collect();
            (vec![at_node(&map.nodes[place.node], Request::new(&words))], Merge::Scan(place))
        }
        _ => spec
            .and_then(|spec| spec.spread)
            .map_or_else(|| whole(Merge::Only), |spread| everywhere(Merge::Spread(spread))),
    }
}
