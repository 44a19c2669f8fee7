//! Logging in, choosing a database and protocol, and naming the connection, all while sharing.
//!
//! Invariant: the client's profile changes only when Redis has agreed to the change, or, while
//! Redis is down, when it had agreed to the same before.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::login_checker::LoginChecker;
use crate::cache::ReadAccess;
use crate::proxy::client::connection::{ClientConnection, Closed, Halt, Step};
use crate::proxy::client::replies::Replies;
use crate::proxy::cluster::standalone::as_standalone_hello;
use crate::proxy::command::{Command, LoginCommand, ProfileChange, ReplyMode};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::{Profile, Reply};
use crate::resp::{self, Protocol, Request};

const OK: Bytes = Bytes::from_static(b"+OK\r\n");
pub struct Login {
    worker: Rc<Worker>,
    /// Present once Redis has let the client in.
    pub access: Option<Arc<ReadAccess>>,
    pub reply_mode: ReplyMode,
}

impl Login {
    pub fn new(worker: &Rc<Worker>) -> Self {
        Self { worker: worker.clone(), access: None, reply_mode: ReplyMode::On }
    }

    /// Finds out whether Redis lets this client in without a password. Gives its reason if not.
    pub async fn greet(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
    ) -> Result<Option<Bytes>, Closed> {
        let (ping, logins) = (Request::new(&["PING"]), &self.worker.cache.logins);
        let reply = if upstream.dedicated().is_some() && upstream.cluster.is_none() {
            match upstream.connect_dedicated(client, None).await {
                Ok(dedicated) => dedicated.link().ok_or(Closed)?.call(ping).await,
                Err(Halt::Failed(failure)) => Err(failure),
                Err(Halt::Closed) => return Err(Closed),
            }
        } else {
            self.worker
                .login_checker
                .try_through_stall(None, ping, logins.last_accepted(&None).is_some())
                .await
        };
        let wants_password = reply.as_ref().is_ok_and(|frame| frame.starts_with(b"-NOAUTH"));
        let (access, refusal) = match reply {
            Ok(frame) if wants_password || frame.starts_with(b"-DENIED") => {
                logins.reject(&None);
                (None, frame)
            }
            Ok(frame) => (Some(logins.accept(&None)), frame),
            Err(failure) => {
                (logins.last_accepted(&None).filter(|_| failure.is_outage()), failure.reply())
            }
        };
        self.access = access;
        self.set_profile(upstream, upstream.profile().clone());
        client.requests.limits.authenticated = !wants_password;
        Ok(self.access.is_none().then_some(refusal))
    }

    /// For a client that has not been let in: asks again, and answers `request` if it is still no.
    pub async fn admit(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        request: &Request,
    ) -> Result<bool, Closed> {
        let Some(refusal) = self.greet(client, upstream).await? else { return Ok(true) };
        // Redis checks a command's name and length first; one that fails those runs nowhere.
        let commands = self.worker.commands();
        let is_malformed = commands.find(request).is_some_and(|spec| !spec.accepts(request));
        if is_malformed && LoginChecker::can_try(request) {
            let reply =
                self.worker.login_checker.try_as_new_connection(None, request.clone()).await;
            client.replies.settle(client.replies.reserve(0), reply);
        } else {
            client.replies.say(refusal);
        }
        Ok(false)
    }

    pub async fn handle(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: LoginCommand,
        request: Request,
    ) -> Step {
        upstream.drain(client).await?;
        let change = ProfileChange::parse(command, &request, upstream.profile());
        if upstream.is_in_transaction() && command != LoginCommand::Reset {
            return self.queue(client, upstream, command, change, request).await;
        }
        let reply_mode = ReplyMode::parse(&request).filter(|_| command == LoginCommand::Reply);
        if command == LoginCommand::Reset && self.reply_mode == ReplyMode::Off {
            client.replies.muted.set(false);
        }
        let asked = if reply_mode.is_some() {
            Request::new(&["CLIENT", "REPLY", "ON"])
        } else {
            request.clone()
        };
        let (tag, reply) =
            self.ask_redis(client, upstream, command, asked, change.as_ref()).await?;
        let reply = match reply {
            Err(failure) if failure.is_outage() => {
                self.cached_reply(command, change.as_ref()).ok_or(failure)
            }
            reply => reply,
        };
        match &reply {
            Ok(frame) if resp::is_error(frame) => {
                if let Some(change) =
                    change.filter(|change| change.logs_in && frame.starts_with(b"-WRONGPASS"))
                {
                    self.worker.cache.logins.reject(&change.profile.credentials);
                }
                client.replies.settle(tag, reply);
            }
            // A later Redis may take an option that changes who the client is.
            Ok(_) if change.is_none() && Command::Login(command).may_log_in() => {
                let advice = "snowshed does not know this form of login; leave out its options";
                client.replies.fill(tag, resp::error("ERR", advice));
                return Err(Closed);
            }
            Ok(frame) => {
                let frame = self.adopt(client, upstream, command, &request, change, frame.clone());
                match reply_mode {
                    Some(wanted) => self.set_reply_mode(&client.replies, tag, wanted),
                    None => client.replies.fill(tag, frame),
                }
                if command == LoginCommand::Reset {
                    return self.greet(client, upstream).await.map(drop);
                }
            }
            Err(_) => client.replies.settle(tag, reply),
        }
        Ok(())
    }

    /// On the client's dedicated connection if it has one, or else as if on a new connection.
    async fn ask_redis(
        &self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: LoginCommand,
        request: Request,
        change: Option<&ProfileChange>,
    ) -> Result<(u64, Reply), Closed> {
        let checker = &self.worker.login_checker;
        let is_dedicated = upstream
            .dedicated()
            .is_some_and(|it| upstream.cluster.is_none() || it.link().is_some());
        let (logs_in, can_try) =
            (change.is_some_and(|change| change.logs_in), LoginChecker::can_try(&request));
        // A push that is waiting to be sent also makes Redis leave out its refusal, and Redis 7.0
        // keeps the login of a HELLO whose later options it refuses.
        let has_later_options = ProfileChange::has_later_options(command, &request);
        let is_risky = logs_in && upstream.holds_state() || has_later_options && is_dedicated;
        if is_risky && can_try && !upstream.is_subscriber() {
            let reply = checker.try_as_new_connection(None, request.clone()).await;
            let is_refused = |frame: &Bytes| {
                frame.starts_with(b"-WRONGPASS") || has_later_options && frame.starts_with(b"-ERR")
            };
            if reply.as_ref().is_ok_and(is_refused) {
                return Ok((client.replies.reserve(0), reply));
            }
        }
        if is_dedicated || !can_try {
            if Command::Login(command).may_log_in() {
                upstream.wait_for_replay(client).await?;
            }
            return upstream.ask_dedicated(client, request).await;
        }
        let is_bare_hello = command == LoginCommand::Hello && request.word_count() == 1;
        let request = if is_bare_hello && upstream.profile().protocol == Protocol::Resp3 {
            Request::new(&["HELLO", "3"])
        } else {
            request
        };
        let credentials = upstream
            .profile()
            .credentials
            .as_ref()
            .filter(|_| command != LoginCommand::Reset && !logs_in);
        let reply = checker
            .try_through_stall(credentials, request, self.cached_reply(command, change).is_some())
            .await;
        Ok((client.replies.reserve(0), reply))
    }

    /// The reply that Redis would give if it were up, where that is known.
    fn cached_reply(&self, command: LoginCommand, change: Option<&ProfileChange>) -> Option<Bytes> {
        let (cache, handshakes) = (&self.worker.cache, &self.worker.login_checker.handshakes);
        if let Some(change) = change.filter(|change| change.logs_in || self.access.is_none()) {
            cache.logins.last_accepted(&change.profile.credentials)?;
        }
        match (command, change) {
            _ if cache.routes().is_empty() => None,
            (LoginCommand::Hello, Some(change)) => handshakes.hello(change.profile.protocol),
            (LoginCommand::Select, Some(change)) => {
                handshakes.has_db(change.profile.db).then_some(OK)
            }
            (LoginCommand::Auth, Some(_)) | (LoginCommand::SetName | LoginCommand::SetInfo, _) => {
                Some(OK)
            }
            _ => None,
        }
    }

    /// Records what Redis has agreed to, and gives the reply for the client.
    fn adopt(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: LoginCommand,
        request: &Request,
        change: Option<ProfileChange>,
        reply: Bytes,
    ) -> Bytes {
        let handshakes = &self.worker.login_checker.handshakes;
        if let Some(ProfileChange { profile, logs_in, name }) = change {
            if logs_in || self.access.is_none() {
                self.access = Some(self.worker.cache.logins.accept(&profile.credentials));
                client.requests.limits.authenticated = true;
            }
            name.inspect(|name| upstream.client_info.set_name(name));
            handshakes.record_db(profile.db);
            self.set_profile(upstream, profile);
        }
        match command {
            LoginCommand::Hello => {
                let reply =
                    if upstream.cluster.is_some() { as_standalone_hello(&reply) } else { reply };
                handshakes.record_hello(upstream.profile().protocol, &reply);
                return reply;
            }
            // On a dedicated connection, Redis has the name.
            LoginCommand::GetName
                if upstream.dedicated().is_none() || upstream.cluster.is_some() =>
            {
                return upstream
                    .client_info
                    .name()
                    .map_or_else(|| upstream.profile().protocol.nil(), resp::bulk);
            }
            LoginCommand::SetName => upstream.client_info.set_name(request.word(2)),
            LoginCommand::SetInfo => upstream.client_info.set_info(request),
            LoginCommand::Reset => {
                (self.reply_mode, self.access) = (ReplyMode::On, None);
                client.in_flight.unwatch();
                client.replies.tracking.take();
                upstream.reset();
            }
            _ => {}
        }
        reply
    }

    fn set_reply_mode(&mut self, replies: &Replies, tag: u64, wanted: ReplyMode) {
        replies.fill(tag, Bytes::new());
        if wanted != ReplyMode::Skip || self.reply_mode != ReplyMode::Off {
            self.reply_mode = wanted;
        }
        if wanted == ReplyMode::On {
            replies.muted.set(false);
            replies.say(OK);
        }
    }

    /// The command is inside a transaction.
    async fn queue(
        &self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: LoginCommand,
        change: Option<ProfileChange>,
        request: Request,
    ) -> Step {
        if let Some(refusal) = upstream.refuse_in_cluster_transaction() {
            client.replies.say(refusal);
            return Ok(());
        }
        let name =
            (command == LoginCommand::SetName).then(|| Bytes::copy_from_slice(request.word(2)));
        let (tag, reply) = upstream.ask_dedicated(client, request).await?;
        if let (Ok(b"+QUEUED\r\n"), Some(queued)) = (reply.as_deref(), &mut upstream.transaction) {
            change.inspect(|change| queued.select(change.profile.db));
            name.into_iter().for_each(|name| queued.set_name(name));
            queued.skip();
        }
        client.replies.settle(tag, reply);
        Ok(())
    }

    fn set_profile(&self, upstream: &mut Upstream, profile: Profile) {
        upstream.set_profile(profile);
        if let Some(access) = &self.access {
            self.worker.worker_cache.prober.probe_if_due(access, Instant::now());
        }
    }
}
