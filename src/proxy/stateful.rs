//! Commands that leave state on their connection: transactions, subscriptions, tunnels.
//!
//! Invariant: state is recorded before the command that makes it is sent, so losing the
//! connection at any moment closes the client, and half a transaction never runs elsewhere.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::forward::Needs;
use super::private::{Private, State};
use super::replies::Replies;
use super::session::{Closed, Session, Step};
use super::verb::Verb;
use crate::config::Pooling;
use crate::redis::{Failure, Node, Recipient, Reply, Sender, Ticket};
use crate::resp::{self, Protocol, Request};

const TUNNEL_HIGH_WATER: usize = 1 << 20;
const TUNNEL_POLL: Duration = Duration::from_millis(2);

/// Keeps a reply for the session to look at before the client does.
struct Inspection {
    reply: Cell<Option<Reply>>,
    replies: Rc<Replies>,
}

impl Recipient for Inspection {
    fn deliver(self: Rc<Self>, _: u64, _: Request, reply: Reply) {
        self.reply.set(Some(reply));
        self.replies.wake();
    }
}

impl Session {
    #[inline]
    fn state(&self) -> Option<&State> {
        self.private.as_ref().map(|private| &*private.state)
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.state().is_some_and(|state| state.in_transaction.get())
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_in_transaction())
    }

    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.state().is_some_and(|state| state.tunnel.get())
    }

    /// In RESP2, a subscribed connection takes no ordinary command.
    #[inline]
    pub fn is_subscriber(&self) -> bool {
        self.profile.protocol == Protocol::Resp2 && self.state().is_some_and(State::is_subscribed)
    }

    /// Whether a read's reply would be its value, so that a nil can be replaced.
    #[inline]
    pub fn is_listening(&self) -> bool {
        self.private.is_none() && self.cluster.is_none()
            || !(self.is_in_transaction() || self.is_tunnel() || self.is_subscriber())
    }

    #[inline]
    pub fn holds_state(&self) -> bool {
        self.state().is_some_and(State::holds_anything)
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_watching())
    }

    /// Whether closing the client now would break off a transaction.
    pub fn is_transacting(&self) -> bool {
        self.is_in_transaction()
            || self.state().is_some_and(|state| state.watching.get())
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_watching())
    }

    pub fn is_blocked(&self) -> bool {
        self.private.as_ref().and_then(Private::link).is_some_and(|link| link.is_blocked())
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_blocked())
    }

    /// Moves the client to a connection of its own, at `node` or the usual one.
    pub async fn connect_privately(
        &mut self,
        node: Option<&Arc<Node>>,
    ) -> Result<Result<(), Failure>, Closed> {
        if self.private.as_ref().and_then(Private::link).is_none() {
            self.drain().await?;
            self.wait_until(|this| !this.replies.is_held()).await?;
        }
        let map = self.worker.topology.map();
        let node = match node
            .map_or_else(|| map.node(None), Ok)
            .and_then(|node| node.check_for(Sender::Clients).map(|()| node))
        {
            Ok(node) => node,
            Err(failure) => return Ok(Err(failure)),
        };
        let private = self.private.get_or_insert_with(|| Private::new(&self.replies));
        if private.link().is_none_or(|link| !Arc::ptr_eq(link.node(), node)) {
            private.connect(node, &self.profile, &self.worker.line, self.labels.replay());
        }
        self.shared = None;
        Ok(Ok(()))
    }

    /// The client's own connection, opened if need be.
    async fn own_connection(&mut self) -> Result<Result<&mut Private, Failure>, Closed> {
        if !self.private.as_ref().is_some_and(Private::is_connected)
            && let Err(failure) = self.connect_privately(None).await?
        {
            return Ok(Err(failure));
        }
        self.private.as_mut().map(Ok).ok_or(Closed)
    }

    /// Opens the client's own connection, and waits until its replayed state has been answered.
    pub async fn wait_for_replay(&mut self) -> Step {
        if let Ok(private) = self.own_connection().await?
            && let Some(link) = private.link().filter(|link| !link.is_idle())
        {
            link.call(Request::new(&["PING"])).await.ok();
        }
        Ok(())
    }

    pub async fn send_stateful(
        &mut self,
        verb: Verb,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if needs == Needs::Nothing && self.private.is_none() {
            return self.send(needs, to, request).await;
        }
        let state = match self.own_connection().await? {
            Ok(private) => private.state.clone(),
            Err(failure) => return self.refuse(verb, &failure),
        };
        let was_in_transaction = state.in_transaction.get();
        match verb {
            Verb::Multi => state.in_transaction.set(true),
            Verb::Watch => state.watching.set(true),
            Verb::Sticky => state.sticky.set(true),
            Verb::Wait if !was_in_transaction => {
                if let Err(failure) = self.catch_up_for_wait().await {
                    return self.refuse(verb, &failure);
                }
            }
            _ => {}
        }
        let ends_transaction = was_in_transaction && matches!(verb, Verb::Exec | Verb::Discard);
        let changes_identity = !self.writing.selects.is_empty() || self.writing.name.is_some();
        if ends_transaction && (verb == Verb::Discard || changes_identity) {
            self.end_transaction(to, request).await?;
            if state.is_queueing() {
                return Ok(());
            }
        } else {
            self.send(needs, to, request).await?;
        }
        // Only now: a connection with no state may be passed over while its node is down.
        if ends_transaction || verb == Verb::Unwatch && !was_in_transaction {
            state.in_transaction.set(false);
            state.watching.set(false);
        }
        Ok(())
    }

    /// `WAIT` counts its own connection's writes, so one is made that replicates after the rest.
    async fn catch_up_for_wait(&mut self) -> Result<(), Failure> {
        let config = &self.worker.config;
        let Some(private) = self
            .private
            .as_mut()
            .filter(|it| !it.is_caught_up && config.redis.pooling == Pooling::Shared)
        else {
            return Ok(());
        };
        let (Some(link), channel) = (private.link(), format!("{}:wait", config.namespace)) else {
            return Ok(());
        };
        let reply = link.call(Request::new(&["PUBLISH", &channel, ""])).await?;
        // Before 7.2, which brought WAITAOF, any command will do.
        if reply.starts_with(b"-NOPERM")
            && self.worker.commands().find(&Request::new(&["WAITAOF"])).is_some()
        {
            return Err(Failure::Unfit(
                format!(
                    "WAIT needs +publish and &{channel} for this user, or pooling = \"dedicated\""
                )
                .into(),
            ));
        }
        private.is_caught_up = true;
        Ok(())
    }

    /// Waits for the outcome: a queued `SELECT` or name counts only if it was carried out, and a
    /// user may be refused `DISCARD`.
    async fn end_transaction(&mut self, to: Rc<dyn Recipient>, request: Request) -> Step {
        let (tag, reply) = self.ask_privately(request.clone()).await?;
        let results: Vec<_> = reply
            .as_ref()
            .ok()
            .and_then(|frame| resp::elements(frame))
            .into_iter()
            .flatten()
            .collect();
        let was_done = |index: &usize| results.get(*index).is_some_and(|it| *it == b"+OK\r\n");
        let selects = std::mem::take(&mut self.writing.selects);
        if let Some((_, db)) = selects.iter().rfind(|(index, _)| was_done(index)) {
            self.set_profile(crate::redis::Profile { db: *db, ..self.profile.clone() });
        }
        if let Some((_, name)) = self.writing.name.take().filter(|(index, _)| was_done(index)) {
            self.labels.set_name(&name);
        }
        Ticket { to, tag, request, patient: false }.answer(reply);
        Ok(())
    }

    /// Sends on the client's own connection, and gives the reply's place and the reply.
    pub async fn ask_privately(&mut self, request: Request) -> Result<(u64, Reply), Closed> {
        let inspection =
            Rc::new(Inspection { reply: Cell::new(None), replies: self.replies.clone() });
        self.send(Needs::Privacy, inspection.clone(), request).await?;
        let tag = self.replies.last_tag();
        let reply = Cell::new(None);
        self.wait_until(|_| inspection.reply.take().map(|found| reply.set(Some(found))).is_some())
            .await?;
        reply.take().map(|reply| (tag, reply)).ok_or(Closed)
    }

    /// Subscriptions, `MONITOR` and tunnels: after these, Redis speaks unasked.
    pub async fn change_mode(&mut self, verb: Verb, request: Request) -> Step {
        self.drain().await?;
        if self.cluster.is_some() && !self.prepare_mode_in_cluster(verb, &request).await? {
            return Ok(());
        }
        if verb == Verb::Tunnel || self.is_in_transaction() {
            return self.tunnel(request).await;
        }
        let state = match self.own_connection().await? {
            Ok(private) => private.state.clone(),
            Err(failure) => return self.refuse(verb, &failure),
        };
        let was_monitoring = state.monitoring.get();
        if verb == Verb::Monitor && was_monitoring && request.word_count() == 1 {
            // Redis ignores this, and says nothing.
            return Ok(());
        }
        state.monitoring.set(was_monitoring || verb == Verb::Monitor);
        // Confirmations are pushes, which CLIENT REPLY does not silence.
        self.replies.muted.update(|muted| muted && verb == Verb::Monitor);
        let (tag, reply) = self.ask_privately(request).await?;
        if !reply.as_ref().is_ok_and(|frame| !resp::is_error(frame)) {
            state.monitoring.set(was_monitoring);
        }
        self.replies.settle(tag, reply.map(super::cluster::without_redirect));
        Ok(())
    }

    /// From here on, Redis's bytes go to the client as they are. Leases are still revoked.
    pub async fn tunnel(&mut self, mut request: Request) -> Step {
        self.drain().await?;
        let commands = self.worker.commands();
        let (verb, spec) = (Verb::of(&request), commands.find(&request));
        if self.touches_routes(verb, spec, &request)
            && self.prepare_routed(verb, spec, &mut request).await?.is_err()
        {
            return Err(Closed);
        }
        let private = match self.own_connection().await? {
            Ok(private) => private,
            Err(failure) => return self.refuse(verb, &failure),
        };
        while !private.state.tunnel.get() && private.link().is_some_and(|link| !link.is_idle())
            || private.link().is_some_and(|link| link.unsent() > TUNNEL_HIGH_WATER)
        {
            tokio::time::sleep(TUNNEL_POLL).await;
        }
        private.state.tunnel.set(true);
        private.link().ok_or(Closed)?.send_unticketed(request.frame());
        Ok(())
    }

    /// The client has gone. Redis must see that, or a blocked command would take a job for it.
    pub fn stop_blocking(&self) {
        if let Some(private) = &self.private
            && let Some(link) = private.link().filter(|link| link.is_blocked())
        {
            private.state.sticky.set(true);
            link.finish();
        }
        if self.cluster.as_ref().is_some_and(|cluster| cluster.is_blocked()) {
            self.replies.close();
        }
    }

    /// A tunnel has no tickets to wait for, so it waits for Redis to hang up.
    pub async fn finish_tunnel(&mut self) {
        if let Some(link) =
            self.private.as_ref().and_then(Private::link).filter(|_| self.is_tunnel())
        {
            if self.intake.has_ended {
                link.finish();
            }
            tokio::time::timeout(self.worker.config.redis.timeout, self.wait_until(|_| false))
                .await
                .ok();
        }
    }
}
