//! Where one client's commands go: over a shared connection if they can, else over a dedicated one.
//!
//! Invariant: a client changes connection only with nothing in flight on the old one, so its
//! commands reach Redis in order.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::client_info::ClientInfo;
use super::dedicated::DedicatedConnection;
use super::needs::Needs;
use crate::config::Pooling;
use crate::proxy::client::connection::{ClientConnection, Closed, Halt, Step};
use crate::proxy::client::replies::Replies;
use crate::proxy::cluster::session::ClusterSession;
use crate::proxy::command::Command;
use crate::proxy::transaction::Transaction;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, LARGEST_SHARED, Link, Node, Profile, Recipient, Sender, Spec};
use crate::resp::Request;

/// A command that has not answered this long after its client left is taken to be blocking.
const PARTING_GRACE: Duration = Duration::from_millis(100);

pub struct Upstream {
    pub(super) worker: Rc<Worker>,
    pub(super) replies: Rc<Replies>,
    profile: Profile,
    /// Goes up whenever the profile or the login is set.
    profile_version: u64,
    pub client_info: ClientInfo,
    connection: RedisConnection,
    pub cluster: Option<Box<ClusterSession>>,
    /// Present from `MULTI` until its `EXEC` or `DISCARD` is sent.
    pub transaction: Option<Transaction>,
}

enum RedisConnection {
    Shared(Option<Rc<Link>>),
    /// Redis answers `BUSY` during a long script, but not on that script's own connection. So
    /// scripts share one of their own, where they cannot silence other commands.
    SharedForScripts(Option<Rc<Link>>),
    Dedicated(DedicatedConnection),
}

impl Upstream {
    pub fn new(worker: &Rc<Worker>, replies: &Rc<Replies>) -> Self {
        Self {
            worker: worker.clone(),
            replies: replies.clone(),
            profile: Profile::default(),
            profile_version: 0,
            client_info: ClientInfo::default(),
            connection: match worker.config.redis.pooling {
                Pooling::Shared => RedisConnection::Shared(None),
                Pooling::Dedicated => RedisConnection::Dedicated(DedicatedConnection::new(replies)),
            },
            cluster: worker.topology.is_cluster().then(|| Box::new(ClusterSession::new(worker))),
            transaction: None,
        }
    }

    #[inline]
    pub fn profile(&self) -> &Profile {
        &self.profile
    }

    #[inline]
    pub fn profile_version(&self) -> u64 {
        self.profile_version
    }

    /// Nothing may be in flight.
    pub fn set_profile(&mut self, profile: Profile) {
        match &mut self.connection {
            RedisConnection::Shared(link) | RedisConnection::SharedForScripts(link) => *link = None,
            RedisConnection::Dedicated(dedicated) => dedicated.state.protocol.set(profile.protocol),
        }
        self.cluster.as_ref().inspect(|cluster| cluster.set_profile(&profile));
        (self.profile, self.profile_version) = (profile, self.profile_version + 1);
    }

    /// The database that the next command will run in.
    pub fn db(&self) -> u32 {
        self.transaction.as_ref().and_then(Transaction::last_db).unwrap_or(self.profile.db)
    }

    #[inline]
    pub fn dedicated(&self) -> Option<&DedicatedConnection> {
        if let RedisConnection::Dedicated(dedicated) = &self.connection {
            Some(dedicated)
        } else {
            None
        }
    }

    #[inline]
    pub fn dedicated_link(&self) -> Option<&Link> {
        self.dedicated()?.link()
    }

    #[inline]
    pub fn choose_pool(&mut self, command: Command) {
        self.connection = match (&self.connection, command == Command::Script) {
            (RedisConnection::Shared(_), true) if self.replies.is_answered() => {
                RedisConnection::SharedForScripts(None)
            }
            (RedisConnection::SharedForScripts(_), false) if self.replies.is_answered() => {
                RedisConnection::Shared(None)
            }
            _ => return,
        };
    }

    #[inline]
    pub async fn send_command(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        spec: Option<&Spec>,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let needs = Needs::of(command, spec);

        if self.cluster.is_some() && !self.is_subscriber() {
            return Box::pin(self.send_to_cluster(client, command, spec, needs, to, request)).await;
        }
        match command {
            _ if command.is_stateless() => self.send(client, needs, to, request).await,
            Command::Interrupt => Box::pin(self.send_interrupt(client, to, request)).await,
            _ => Box::pin(self.send_stateful(client, command, needs, to, request)).await,
        }
    }

    #[inline]
    pub async fn send_read(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if self.cluster.is_some() {
            return Box::pin(self.send_to_cluster(
                client,
                command,
                None,
                Needs::Nothing,
                to,
                request,
            ))
            .await;
        }
        self.send(client, Needs::Nothing, to, request).await
    }

    #[inline]
    pub async fn send(
        &mut self,
        client: &mut ClientConnection,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let is_shareable = needs == Needs::Nothing && request.frame().len() <= LARGEST_SHARED;
        let (kept, pool) = match &mut self.connection {
            RedisConnection::Shared(kept) if is_shareable => (kept, &*self.worker.pool),
            RedisConnection::SharedForScripts(kept) if is_shareable => {
                (kept, &self.worker.script_pool)
            }
            RedisConnection::Dedicated(dedicated) if dedicated.is_connected() => {
                dedicated.send(needs.ticket(&self.replies, to, request));
                return Ok(());
            }
            _ => return Box::pin(self.connect_and_send(client, needs, to, request)).await,
        };
        let ticket = needs.ticket(&self.replies, to, request);
        let link = match kept.take().filter(|link| !link.is_closed()) {
            Some(link) => Ok(link),
            None => self
                .worker
                .topology
                .map()
                .node(None)
                .and_then(|node| pool.link(node, &self.profile)),
        };
        match link
            .map(|link| kept.insert(link))
            .and_then(|link| link.node().check_for(Sender::Clients).map(|()| link))
        {
            Ok(link) => link.send(ticket),
            Err(failure) => ticket.answer(Err(failure)),
        }
        Ok(())
    }

    async fn connect_and_send(
        &mut self,
        client: &mut ClientConnection,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let replies = self.replies.clone();
        let connected = self.connect_dedicated(client, None).await;
        let ticket = needs.ticket(&replies, to, request);
        match connected {
            Ok(dedicated) => dedicated.send(ticket),
            Err(Halt::Failed(failure)) => ticket.answer(Err(failure)),
            Err(Halt::Closed) => return Err(Closed),
        }
        Ok(())
    }

    /// A busy Redis counts as down and refuses `SELECT`, so this takes neither into account.
    async fn send_interrupt(
        &mut self,
        client: &mut ClientConnection,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if self.dedicated().is_some_and(DedicatedConnection::is_connected) {
            return self.send(client, Needs::Blocking, to, request).await;
        }
        self.drain(client).await?;
        let profile = Profile { db: 0, ..self.profile.clone() };
        let link = match self.worker.topology.map().node(None) {
            Ok(node) => Link::open(node.clone(), Sender::Clients, &profile, None),
            Err(failure) => return self.refuse(Command::Interrupt, &failure),
        };
        link.send(Needs::Blocking.ticket(&self.replies, to, request));
        self.drain(client).await
    }

    pub fn halt(&self, command: Command, halt: Halt) -> Step {
        match halt {
            Halt::Closed => Err(Closed),
            Halt::Failed(failure) => self.refuse(command, &failure),
        }
    }

    /// Fails a command without sending it. NodeRequest of a transaction must not fail alone.
    pub fn refuse(&self, command: Command, failure: &Failure) -> Step {
        self.replies.settle(self.replies.reserve(0), Err(failure.clone()));
        if matches!(command, Command::Multi | Command::Watch) || self.is_in_transaction() {
            self.replies.close();
        }
        Ok(())
    }

    /// Moves the client to a dedicated connection, at `node` or the usual one.
    pub async fn connect_dedicated(
        &mut self,
        client: &mut ClientConnection,
        node: Option<&Arc<Node>>,
    ) -> Result<&DedicatedConnection, Halt> {
        if self.dedicated_link().is_none() {
            self.drain(client).await?;
            self.wait_until(client, || !self.replies.is_held()).await?;
        }
        let map = self.worker.topology.map();
        let node = match node
            .map_or_else(|| map.node(None), Ok)
            .and_then(|node| node.check_for(Sender::Clients).map(|()| node))
        {
            Ok(node) => node,
            Err(failure) => return Err(Halt::Failed(failure)),
        };
        if self.dedicated().is_none() {
            self.connection = RedisConnection::Dedicated(DedicatedConnection::new(&self.replies));
        }
        let RedisConnection::Dedicated(dedicated) = &mut self.connection else {
            return Err(Halt::Closed);
        };
        if dedicated.link().is_none_or(|link| !Arc::ptr_eq(link.node(), node)) {
            dedicated.connect(
                node,
                &self.profile,
                &self.worker.connect_order,
                self.client_info.replay(),
            );
        }
        Ok(dedicated)
    }

    /// Reads ahead meanwhile, which is how a blocked client is seen to leave.
    pub async fn wait_until(
        &self,
        client: &mut ClientConnection,
        is_ready: impl Fn() -> bool,
    ) -> Step {
        let ClientConnection { requests, replies, has_dispatched_all, .. } = client;
        let mut grace = None;
        poll_fn(|context| {
            replies.flush();
            if replies.is_closed() {
                return Poll::Ready(Err(Closed));
            }
            if is_ready() {
                return Poll::Ready(Ok(()));
            }
            replies.listen(context, true);
            while !requests.has_ended
                && (!requests.is_full() || !requests.is_overflowing() && self.is_blocked())
                && requests.poll_read(context).is_ready()
            {}
            if requests.has_ended && self.is_blocked() {
                // With nothing left to send, Redis can be told at once and still answer the rest.
                let is_all_sent = *has_dispatched_all && self.cluster.is_none();
                if is_all_sent
                    || grace
                        .get_or_insert_with(|| Box::pin(tokio::time::sleep(PARTING_GRACE)))
                        .as_mut()
                        .poll(context)
                        .is_ready()
                {
                    self.stop_blocking();
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Waits until every request so far has its reply.
    pub async fn drain(&self, client: &mut ClientConnection) -> Step {
        let _no_waiting = client.in_flight.builds.forbid_waiting();
        self.wait_until(client, || self.replies.is_answered()).await
    }

    fn is_blocked(&self) -> bool {
        self.dedicated_link().is_some_and(Link::is_blocked)
            || self.cluster.as_ref().is_some_and(|cluster| cluster.dispatcher.is_blocked())
    }

    /// The client has gone. Redis must see that, or a blocked command would take a job for it.
    fn stop_blocking(&self) {
        if let Some(dedicated) = self.dedicated()
            && let Some(link) = dedicated.link().filter(|link| link.is_blocked())
        {
            dedicated.state.has_other_state.set(true);
            link.finish();
        }
        if self.cluster.as_ref().is_some_and(|cluster| cluster.dispatcher.is_blocked()) {
            self.replies.close();
        }
    }

    /// A tunnel has no tickets to wait for, so it first waits for Redis to hang up.
    pub async fn close(&mut self, client: &mut ClientConnection) {
        if let Some(link) = self.tunnel_link() {
            if client.requests.has_ended {
                link.finish();
            }
            tokio::time::timeout(
                self.worker.config.redis.timeout,
                self.wait_until(client, || false),
            )
            .await
            .ok();
        }
        (self.connection, self.cluster) = (RedisConnection::Shared(None), None);
    }
}
