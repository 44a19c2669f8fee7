//! Sends one client's commands to a cluster, waiting where one could overtake another.
//!
//! Invariant: a command that goes to several nodes, or has a connection of its own, is sent only
//! when nothing is in flight.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::needs::Needs;
use super::upstream::Upstream;
use crate::proxy::client::connection::{ClientConnection, Closed, Step};
use crate::proxy::cluster::routing::{cluster_refusal, request_slots, spans_nodes, split_by_node};
use crate::proxy::cluster::session::CROSSSLOT;
use crate::proxy::verb::{Channels, Verb};
use crate::redis::{LARGEST_SHARED, Recipient, Spec, Ticket, key_slot};
use crate::resp::{self, Request};

impl Upstream {
    pub async fn send_to_cluster(
        &mut self,
        client: &mut ClientConnection,
        verb: Verb,
        spec: Option<&Spec>,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if matches!(verb, Verb::Multi | Verb::Exec | Verb::Discard | Verb::Watch)
            || verb == Verb::Unwatch && !self.is_in_transaction()
        {
            self.drain(client).await?;
            let reply = self.cluster.as_mut().ok_or(Closed)?.transact(verb, spec, &request).await;
            Ticket { to, tag: self.replies.reserve(0), request, may_block: false }.answer(reply);
            return Ok(());
        }
        let cluster = self.cluster.as_mut().ok_or(Closed)?;
        if cluster.is_in_transaction() {
            self.replies.say(cluster.queue(&self.worker, verb, spec, request));
            return Ok(());
        }
        if let Some(refusal) = cluster_refusal(verb, &request) {
            self.replies.say(refusal);
            return Ok(());
        }
        let dispatcher = cluster.dispatcher.clone();
        let is_dedicated = needs != Needs::Nothing || request.frame().len() > LARGEST_SHARED;
        if !dispatcher.is_ready()
            || (is_dedicated || spans_nodes(spec, &request)) && !dispatcher.is_idle()
        {
            self.wait_until(client, || dispatcher.is_idle()).await?;
        }
        let (map, slots) = (dispatcher.map(), request_slots(verb, spec, &request));
        // Valkey 9.1 does not refuse this itself, and would store keys on the wrong node.
        if slots.iter().any(|slot| *slot != slots[0])
            && request.word(0).eq_ignore_ascii_case(b"msetex")
        {
            self.replies.say(Bytes::from_static(CROSSSLOT));
            return Ok(());
        }
        let (parts, merge) = split_by_node(&map, spec, &slots, &request);
        // A node can put off a command with several keys, and the next must not overtake it.
        let goes_alone = is_dedicated || parts.len() == 1 && slots.len() > 1;
        dispatcher.send(
            needs.ticket(&self.replies, to, request),
            parts,
            merge,
            is_dedicated,
            goes_alone,
        );
        Ok(())
    }

    /// Points the dedicated connection at the right node. False if the request has been answered.
    pub async fn prepare_mode_in_cluster(
        &mut self,
        client: &mut ClientConnection,
        verb: Verb,
        request: &Request,
    ) -> Result<bool, Closed> {
        let cluster = self.cluster.as_mut().ok_or(Closed)?;
        if let Some(refusal) =
            cluster.refuse_in_transaction().or_else(|| cluster_refusal(verb, request))
        {
            self.replies.say(refusal);
            return Ok(false);
        }
        if verb != (Verb::Subscription { kind: Channels::Shard, subscribe: true }) {
            return Ok(true);
        }
        let map = self.worker.topology.map();
        let Ok(node) = map.node(Some(key_slot(request.word(1)))) else { return Ok(true) };
        let subscribed_at =
            self.dedicated().filter(|it| it.state.is_subscribed()).and_then(|it| it.link());
        if subscribed_at.is_some_and(|link| !Arc::ptr_eq(link.node(), node)) {
            self.replies.say(resp::error(
                "ERR",
                "this connection is subscribed on another shard; use one connection for each",
            ));
            return Ok(false);
        }
        match self.connect_dedicated(client, Some(node)).await? {
            Ok(_) => Ok(true),
            Err(failure) => self.refuse(verb, &failure).map(|()| false),
        }
    }
}
