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
use crate::proxy::command::{Channels, ClusterRule, Command};
use crate::redis::{LARGEST_SHARED, Recipient, Spec, Ticket, key_slot};
use crate::resp::{self, Request};

impl Upstream {
    pub async fn send_to_cluster(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        spec: Option<&Spec>,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if !command.is_queued() || command == Command::Unwatch {
            self.drain(client).await?;
            let reply = self
                .cluster
                .as_mut()
                .ok_or(Closed)?
                .transact(&mut self.transaction, command, spec, &request)
                .await;
            Ticket { to, tag: self.replies.reserve(0), request, may_block: false }.answer(reply);
            return Ok(());
        }
        let cluster = self.cluster.as_mut().ok_or(Closed)?;
        let rule = ClusterRule::of(command, &request);
        if let Some(refusal) = cluster_refusal(rule) {
            self.replies.say(refusal);
            return Ok(());
        }
        let dispatcher = cluster.dispatcher.clone();
        let is_dedicated = needs != Needs::Nothing || request.frame().len() > LARGEST_SHARED;
        if !dispatcher.is_ready()
            || (is_dedicated || spans_nodes(rule, spec)) && !dispatcher.is_idle()
        {
            self.wait_until(client, || dispatcher.is_idle()).await?;
        }
        let (map, slots) = (dispatcher.map(), request_slots(command, spec, &request));

        if slots.iter().any(|slot| *slot != slots[0]) && rule == Some(ClusterRule::OneSlot) {
            self.replies.say(Bytes::from_static(CROSSSLOT));
            return Ok(());
        }
        let (parts, merge) = split_by_node(&map, rule, spec, &slots, &request);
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

    /// The error for a command that cannot be in a transaction on Cluster, if one is open.
    pub fn refuse_in_cluster_transaction(&mut self) -> Option<Bytes> {
        self.transaction.as_mut().filter(|_| self.cluster.is_some())?.abort();
        Some(resp::error("ERR", "this command cannot be in a transaction on Cluster"))
    }

    /// Points the dedicated connection at the right node. False if the request has been answered.
    pub async fn prepare_mode_in_cluster(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        request: &Request,
    ) -> Result<bool, Closed> {
        if let Some(refusal) = self
            .refuse_in_cluster_transaction()
            .or_else(|| cluster_refusal(ClusterRule::of(command, request)))
        {
            self.replies.say(refusal);
            return Ok(false);
        }
        if command != (Command::Subscription { kind: Channels::Shard, subscribe: true }) {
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
        match self.connect_dedicated(client, Some(node)).await {
            Ok(_) => Ok(true),
            Err(halt) => self.halt(command, halt).map(|()| false),
        }
    }
}
