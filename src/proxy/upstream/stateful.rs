//! Commands that leave state on their connection: transactions, subscriptions, tunnels.
//!
//! Invariant: state is recorded before the command that makes it is sent, so losing the
//! connection at any moment closes the client, and half a transaction never runs elsewhere.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::dedicated::{DedicatedState, Mode, TransactionState};
use super::needs::Needs;
use super::upstream::Upstream;
use crate::config::Pooling;
use crate::proxy::client::connection::{ClientConnection, Closed, Halt, Step};
use crate::proxy::client::replies::Replies;
use crate::proxy::cluster::session::ClusterSession;
use crate::proxy::cluster::standalone::without_redirect;
use crate::proxy::command::{Command, LoginCommand};
use crate::proxy::transaction::{Keeper, Queued, Transaction};
use crate::redis::{Failure, Link, Profile, Recipient, Reply, Spec, Ticket};
use crate::resp::{self, Protocol, Request};

const TUNNEL_HIGH_WATER: usize = 1 << 20;
const TUNNEL_POLL: Duration = Duration::from_millis(2);

/// Keeps a reply for the session to look at before the client does.
struct HeldReply {
    reply: RefCell<Option<Reply>>,
    replies: Rc<Replies>,
}

impl Recipient for HeldReply {
    fn deliver(self: Rc<Self>, _: u64, _: Request, reply: Reply) {
        self.reply.replace(Some(reply));
        self.replies.wake();
    }
}

impl Upstream {
    #[inline]
    fn state(&self) -> Option<&DedicatedState> {
        self.dedicated().map(|dedicated| &*dedicated.state)
    }

    #[inline]
    pub fn is_in_transaction(&self) -> bool {
        self.state().is_some_and(DedicatedState::is_in_transaction)
            || self.transaction.as_ref().is_some_and(|it| !matches!(it.keeper, Keeper::Redis))
    }

    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.state().is_some_and(|state| state.mode.get() == Mode::Tunnel)
    }

    pub fn tunnel_link(&self) -> Option<&Link> {
        self.dedicated_link().filter(|_| self.is_tunnel())
    }

    /// Whether, after this command, there would be no telling which reply belongs to which request.
    pub fn needs_tunnel_for(&self, command: Command) -> bool {
        self.cluster.is_none()
            && match command {
                Command::Tunnel => true,
                Command::Subscription { .. }
                | Command::Monitor
                | Command::Login(LoginCommand::Auth | LoginCommand::Hello | LoginCommand::Reply) => {
                    self.is_in_transaction()
                }
                _ => false,
            }
    }

    /// In RESP2, a subscribed connection takes no ordinary command.
    #[inline]
    pub fn is_subscriber(&self) -> bool {
        self.profile().protocol == Protocol::Resp2
            && self.state().is_some_and(DedicatedState::is_subscribed)
    }

    /// Whether a read's reply would be its value, so that a nil can be replaced.
    #[inline]
    pub fn can_read_through(&self) -> bool {
        self.dedicated().is_none() && self.transaction.is_none()
            || !(self.is_in_transaction() || self.is_tunnel() || self.is_subscriber())
    }

    #[inline]
    pub fn holds_state(&self) -> bool {
        self.state().is_some_and(DedicatedState::holds_anything)
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_watching())
    }

    /// Whether closing the client now would break off a transaction.
    pub fn is_transacting(&self) -> bool {
        self.is_in_transaction()
            || self.state().is_some_and(|state| state.watching.get())
            || self.cluster.as_ref().is_some_and(|cluster| cluster.is_watching())
    }

    /// Whether `EXEC` would run the open transaction. Nothing may be in flight.
    pub fn is_transaction_sure_to_run(&self) -> bool {
        let may_fail = match &self.cluster {
            Some(cluster) => cluster.is_watching(),
            None => self.state().is_none_or(|it| it.has_refused.get() || it.watching.get()),
        };
        self.is_in_transaction() && !may_fail
    }

    /// Adds a command to the open transaction.
    pub async fn queue(
        &mut self,
        client: &mut ClientConnection,
        queued: Queued,
        spec: Option<&Spec>,
        is_routed: bool,
        to: Rc<dyn Recipient>,
    ) -> Step {
        let (Some(transaction), most) =
            (&mut self.transaction, self.replies.limits.get().max_request_size)
        else {
            return Err(Closed);
        };
        let (command, sent) = (queued.command, queued.sent.clone());
        let mut outcome = match &mut transaction.keeper {
            Keeper::Cluster { slot } => {
                ClusterSession::admit(slot, &self.worker, command, spec, &queued.request)
            }
            _ => Ok(()),
        };
        transaction.push(queued, is_routed);
        if transaction.bytes > most {
            outcome = Err(resp::error("ERR", "the transaction is larger than max_request_size"));
        }
        match (outcome, &transaction.keeper) {
            (Ok(()), Keeper::Redis) => {
                return self.send_command(client, command, spec, to, sent).await;
            }
            (Ok(()), _) => self.replies.say(Bytes::from_static(b"+QUEUED\r\n")),
            (Err(refusal), _) => {
                transaction.abort();
                self.replies.say(refusal);
                // Redis has the rest, and only closing the connection keeps it from running them.
                if self.cluster.is_none() {
                    self.drain(client).await?;
                    return Err(Closed);
                }
            }
        }
        Ok(())
    }

    /// Ends any open transaction without running it, and without a reply to the client.
    pub async fn discard_unseen(&mut self, client: &mut ClientConnection) -> Step {
        let was_muted = self.replies.muted.replace(true);
        // A user who may not `DISCARD` can still spoil an `EXEC`.
        for (command, words) in
            [(Command::Discard, &["DISCARD"][..]), (Command::Exec, &["EXEC", ""])]
        {
            if self.is_in_transaction() {
                let (request, commands) = (Request::new(words), self.worker.commands());
                let (spec, to) = (commands.find(&request), self.replies.clone());
                self.send_command(client, command, spec, to, request).await?;
            }
        }
        self.replies.muted.set(was_muted);
        Ok(())
    }

    /// snowshed writes for the client on a connection of its own, which `WAIT` must allow for.
    pub fn note_write_elsewhere(&self) {
        self.state().inspect(|state| state.is_caught_up.set(false));
    }

    /// As `RESET` leaves it.
    pub fn reset(&mut self) {
        self.client_info.set_name(b"");
        self.transaction = None;
        self.state().inspect(|state| state.reset());
        if let Some(cluster) = &mut self.cluster {
            cluster.reset();
        }
        self.set_profile(Profile::default());
    }

    /// The state of the dedicated connection, which is opened if need be.
    async fn open_dedicated(
        &mut self,
        client: &mut ClientConnection,
    ) -> Result<Rc<DedicatedState>, Halt> {
        if let Some(dedicated) = self.dedicated().filter(|it| it.is_connected()) {
            return Ok(dedicated.state.clone());
        }
        Ok(self.connect_dedicated(client, None).await?.state.clone())
    }

    /// Opens the dedicated connection, and waits until its replayed state has been answered.
    pub async fn wait_for_replay(&mut self, client: &mut ClientConnection) -> Step {
        if self.open_dedicated(client).await.is_ok()
            && let Some(link) = self.dedicated_link().filter(|link| !link.is_idle())
        {
            link.call(Request::new(&["PING"])).await.ok();
        }
        Ok(())
    }

    pub async fn send_stateful(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        if needs == Needs::Nothing && self.dedicated().is_none() {
            return self.send(client, needs, to, request).await;
        }
        let state = match self.open_dedicated(client).await {
            Ok(state) => state,
            Err(halt) => return self.halt(command, halt),
        };
        let was_in_transaction = state.is_in_transaction();
        match command {
            Command::Multi if !was_in_transaction => {
                state.transaction.update(TransactionState::after_sending_multi);
                self.transaction = Some(Transaction::new(Keeper::Redis));
            }
            Command::Watch => state.watching.set(true),
            Command::Stateful | Command::Track(_) => state.has_other_state.set(true),
            Command::Wait if !was_in_transaction => {
                if let Err(failure) = self.catch_up_for_wait(&state).await {
                    return self.refuse(command, &failure);
                }
            }
            _ => {}
        }
        let ends_transaction =
            was_in_transaction && matches!(command, Command::Exec | Command::Discard);
        let changes_connection =
            self.transaction.as_ref().is_some_and(Transaction::changes_connection);
        if ends_transaction && (command == Command::Discard || changes_connection) {
            // It waits for the outcome: a user may be refused `DISCARD`.
            let (tag, reply) = self.ask_dedicated(client, request.clone()).await?;
            let is_still_open = state.transaction.get().is_open_in_redis();
            if let Some(queued) = self.transaction.take_if(|_| !is_still_open) {
                let (db, name) = queued.outcome(reply.as_deref().unwrap_or_default());
                db.inspect(|db| self.set_profile(Profile { db: *db, ..self.profile().clone() }));
                name.inspect(|name| self.client_info.set_name(name));
            }
            Ticket { to, tag, request, may_block: false }.answer(reply);
            if is_still_open {
                return Ok(());
            }
        } else {
            self.send(client, needs, to, request).await?;
        }
        // Only now: a connection with no state may be passed over while its node is down.
        if ends_transaction || command == Command::Unwatch && !was_in_transaction {
            state.transaction.update(TransactionState::after_sending_end);
            state.watching.set(false);
            self.transaction = None;
        }
        Ok(())
    }

    /// `WAIT` counts its own connection's writes, so one is made that replicates after the rest.
    async fn catch_up_for_wait(&self, state: &DedicatedState) -> Result<(), Failure> {
        let config = &self.worker.config;
        let writes_elsewhere = config.redis.pooling == Pooling::Shared
            || self.worker.cache.routes().has_guarded_routes();
        let is_needed = !state.is_caught_up.get() && writes_elsewhere;
        let Some(link) = self.dedicated_link().filter(|_| is_needed) else { return Ok(()) };
        let channel = format!("{}:wait", config.namespace);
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
        state.is_caught_up.set(true);
        Ok(())
    }

    /// Sends on the dedicated connection, and gives the reply's place and the reply.
    pub async fn ask_dedicated(
        &mut self,
        client: &mut ClientConnection,
        request: Request,
    ) -> Result<(u64, Reply), Closed> {
        let held = Rc::new(HeldReply { reply: RefCell::default(), replies: self.replies.clone() });
        self.send(client, Needs::Dedicated, held.clone(), request).await?;
        let tag = self.replies.last_tag();
        self.wait_until(client, || held.reply.borrow().is_some()).await?;
        held.reply.take().map(|reply| (tag, reply)).ok_or(Closed)
    }

    /// Subscriptions and `MONITOR`: after these, Redis sends what was not asked for.
    pub async fn change_mode(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        request: Request,
    ) -> Step {
        self.drain(client).await?;
        if self.cluster.is_some()
            && !self.prepare_mode_in_cluster(client, command, &request).await?
        {
            return Ok(());
        }
        let state = match self.open_dedicated(client).await {
            Ok(state) => state,
            Err(halt) => return self.halt(command, halt),
        };
        let earlier = state.mode.get();
        if command == Command::Monitor
            && state.mode.replace(Mode::Monitor) == Mode::Monitor
            && request.word_count() == 1
        {
            // Redis ignores this, and says nothing.
            return Ok(());
        }
        // Confirmations are pushes, which CLIENT REPLY does not silence.
        self.replies.muted.update(|muted| muted && command == Command::Monitor);
        let (tag, reply) = self.ask_dedicated(client, request).await?;
        if !reply.as_ref().is_ok_and(|frame| !resp::is_error(frame)) {
            state.mode.set(earlier);
        }
        self.replies.settle(tag, reply.map(without_redirect));
        Ok(())
    }

    pub async fn send_through_tunnel(
        &mut self,
        client: &mut ClientConnection,
        command: Command,
        request: Request,
    ) -> Step {
        let state = match self.open_dedicated(client).await {
            Ok(state) => state,
            Err(halt) => return self.halt(command, halt),
        };
        let must_wait =
            |link: &Link| !self.is_tunnel() && !link.is_idle() || link.unsent() > TUNNEL_HIGH_WATER;
        while self.dedicated_link().is_some_and(must_wait) {
            tokio::time::sleep(TUNNEL_POLL).await;
        }
        state.mode.set(Mode::Tunnel);
        self.dedicated_link().ok_or(Closed)?.send_unticketed(request.frame());
        Ok(())
    }
}
