//! Logging in, choosing a database and protocol, and naming the connection, all while sharing.
//!
//! Invariant: the client's profile changes only when Redis has agreed to the change, or, while
//! Redis is down, when it had agreed to the same before.

use bytes::Bytes;

use super::doorman::Doorman;
use super::session::{Closed, Session, Step};
use super::verb::{Identity, NameBuffer, Verb, option};
use crate::redis::{Credentials, Profile, Reply};
use crate::resp::{self, Protocol, Request};

const OK: Bytes = Bytes::from_static(b"+OK\r\n");
const MAX_INFO: usize = 4;

/// What the client has called itself, to say again on a connection of its own.
#[derive(Default)]
pub struct Labels {
    name: Option<Bytes>,
    info: Vec<Request>,
}

impl Labels {
    pub fn replay(&self) -> impl Iterator<Item = Request> {
        let name = self.name.iter().map(|name| Request::new(&[b"CLIENT", &b"SETNAME"[..], name]));
        name.chain(self.info.iter().cloned())
    }

    pub fn set_name(&mut self, name: &[u8]) {
        self.name = (!name.is_empty()).then(|| Bytes::copy_from_slice(name));
    }
}

/// `CLIENT REPLY`, kept here so that Redis still answers each request.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Silence {
    #[default]
    Never,
    Once,
    Always,
}

impl Silence {
    /// Whether the next request goes unanswered.
    #[inline]
    pub fn next(&mut self) -> bool {
        let was = *self;
        if was == Self::Once {
            *self = Self::Never;
        }
        was != Self::Never
    }

    fn parse(request: &Request) -> Option<Self> {
        match (option(request.word(2), &mut NameBuffer::default()), request.word_count()) {
            (b"on", 3) => Some(Self::Never),
            (b"skip", 3) => Some(Self::Once),
            (b"off", 3) => Some(Self::Always),
            _ => None,
        }
    }
}

/// What `AUTH`, `HELLO` or `SELECT` asks for, if it is well formed.
struct Wish {
    profile: Profile,
    logs_in: bool,
    name: Option<Bytes>,
}

impl Wish {
    fn parse(identity: Identity, request: &Request, current: &Profile) -> Option<Self> {
        let mut wish = Self { profile: current.clone(), logs_in: false, name: None };
        let mut words = request.words().skip(1);
        match (identity, request.word_count()) {
            (Identity::Auth, 2) => wish.log_in(None, words.next()?),
            (Identity::Auth, 3) => wish.log_in(Some(words.next()?), words.next()?),
            (Identity::Select, 2) => {
                wish.profile.db = resp::integer(words.next()?)?.try_into().ok()?
            }
            (Identity::Hello, 1) => {}
            (Identity::Hello, _) => {
                wish.profile.protocol = match words.next()? {
                    b"2" => Protocol::Resp2,
                    b"3" => Protocol::Resp3,
                    _ => return None,
                };
                while let Some(word) = words.next() {
                    match option(word, &mut NameBuffer::default()) {
                        b"auth" => wish.log_in(Some(words.next()?), words.next()?),
                        b"setname" => wish.name = Some(Bytes::copy_from_slice(words.next()?)),
                        _ => return None,
                    }
                }
            }
            _ => return None,
        }
        Some(wish)
    }

    fn log_in(&mut self, username: Option<&[u8]>, password: &[u8]) {
        (self.profile.credentials, self.logs_in) =
            (Some(Credentials::new(username, password)), true);
    }
}

impl Session {
    /// Finds out whether Redis lets this client in without a password. Gives its reason if not.
    pub async fn greet(&mut self) -> Result<Option<Bytes>, Closed> {
        let ping = Request::new(&["PING"]);
        let reply = match self.private {
            Some(_) if self.cluster.is_none() => match self
                .connect_privately(None)
                .await?
                .map(|()| self.private.as_ref().and_then(|it| it.link()))
            {
                Ok(link) => link.ok_or(Closed)?.call(ping).await,
                Err(failure) => Err(failure),
            },
            _ => {
                let has_precedent = self.worker.cache.permits.last_accepted(&None).is_some();
                self.worker.doorman.rehearse_patiently(None, ping, has_precedent).await
            }
        };
        let permits = &self.worker.cache.permits;
        let wants_password = reply.as_ref().is_ok_and(|frame| frame.starts_with(b"-NOAUTH"));
        let (permit, refusal) = match reply {
            Ok(frame) if wants_password || frame.starts_with(b"-DENIED") => {
                permits.reject(&None);
                (None, frame)
            }
            Ok(frame) => (Some(permits.accept(&None)), frame),
            Err(failure) => {
                (permits.last_accepted(&None).filter(|_| failure.is_outage()), failure.reply())
            }
        };
        self.permit = permit;
        self.set_profile(self.profile.clone());
        self.intake.limits.authenticated = !wants_password;
        Ok(self.permit.is_none().then_some(refusal))
    }

    /// For a client that has not been let in: asks again, and answers `request` if it is still no.
    pub async fn admit(&mut self, request: &Request) -> Result<bool, Closed> {
        let Some(refusal) = self.greet().await? else { return Ok(true) };
        // Redis checks a command's name and length first; one that fails those runs nowhere.
        let commands = self.worker.commands();
        let is_malformed = commands.find(request).is_some_and(|spec| !spec.accepts(request));
        if is_malformed && Doorman::can_rehearse(request) {
            let reply = self.worker.doorman.rehearse(None, request.clone()).await;
            self.replies.settle(self.replies.reserve(0), reply);
        } else {
            self.replies.say(refusal);
        }
        Ok(false)
    }

    pub async fn identify(&mut self, identity: Identity, request: Request) -> Step {
        self.drain().await?;
        if self.is_in_transaction() && identity != Identity::Reset {
            return self.identify_in_transaction(identity, request).await;
        }
        let wish = Wish::parse(identity, &request, &self.profile);
        let silence = Silence::parse(&request).filter(|_| identity == Identity::Reply);
        if identity == Identity::Reset && self.silence == Silence::Always {
            self.replies.muted.set(false);
        }
        let (tag, reply) =
            self.consult(identity, &request, wish.as_ref(), silence.is_some()).await?;
        let reply = match reply {
            Err(failure) if failure.is_outage() => {
                self.improvise(identity, wish.as_ref()).ok_or(failure)
            }
            reply => reply,
        };
        match &reply {
            Ok(frame) if resp::is_error(frame) => {
                if let Some(wish) =
                    wish.filter(|wish| wish.logs_in && frame.starts_with(b"-WRONGPASS"))
                {
                    self.worker.cache.permits.reject(&wish.profile.credentials);
                }
                self.replies.settle(tag, reply);
            }
            // A later Redis may take an option that changes who the client is.
            Ok(_) if wish.is_none() && Verb::Identity(identity).may_log_in() => {
                let advice = "snowshed does not know this form of login; leave out its options";
                self.replies.fill(tag, resp::error("ERR", advice));
                return Err(Closed);
            }
            Ok(frame) => {
                let frame = self.adopt(identity, &request, wish, frame.clone());
                match silence {
                    Some(silence) => self.fall_silent(tag, silence),
                    None => self.replies.fill(tag, frame),
                }
                if identity == Identity::Reset {
                    self.greet().await?;
                }
            }
            Err(_) => self.replies.settle(tag, reply),
        }
        Ok(())
    }

    /// Puts the request to Redis: on the client's own connection, or else as a rehearsal.
    async fn consult(
        &mut self,
        identity: Identity,
        request: &Request,
        wish: Option<&Wish>,
        is_silence: bool,
    ) -> Result<(u64, Reply), Closed> {
        let request =
            if is_silence { Request::new(&["CLIENT", "REPLY", "ON"]) } else { request.clone() };
        let is_private = self
            .private
            .as_ref()
            .is_some_and(|private| self.cluster.is_none() || private.link().is_some());
        let (logs_in, can_rehearse) =
            (wish.is_some_and(|wish| wish.logs_in), Doorman::can_rehearse(&request));
        // A push that is waiting to be sent also makes Redis leave out its refusal, and Redis 7.0
        // keeps the login of a HELLO whose later options it refuses.
        let has_later_options = identity == Identity::Hello
            && request.word_count() > 5
            && request.words().any(|word| option(word, &mut NameBuffer::default()) == b"auth");
        let is_risky = logs_in && self.holds_state() || has_later_options && is_private;
        if is_risky && can_rehearse && !self.is_subscriber() {
            let reply = self.worker.doorman.rehearse(None, request.clone()).await;
            let is_refused = |frame: &Bytes| {
                frame.starts_with(b"-WRONGPASS") || has_later_options && frame.starts_with(b"-ERR")
            };
            if reply.as_ref().is_ok_and(is_refused) {
                return Ok((self.replies.reserve(0), reply));
            }
        }
        if is_private || !can_rehearse {
            if Verb::Identity(identity).may_log_in() {
                self.wait_for_replay().await?;
            }
            return self.ask_privately(request).await;
        }
        let is_bare_hello = identity == Identity::Hello && request.word_count() == 1;
        let request = if is_bare_hello && self.profile.protocol == Protocol::Resp3 {
            Request::new(&["HELLO", "3"])
        } else {
            request
        };
        let starts_afresh = identity == Identity::Reset || logs_in;
        let reply = self
            .worker
            .doorman
            .rehearse_patiently(
                self.profile.credentials.as_ref().filter(|_| !starts_afresh),
                request,
                self.improvise(identity, wish).is_some(),
            )
            .await;
        Ok((self.replies.reserve(0), reply))
    }

    /// The reply that Redis would give if it were up, where that is known.
    fn improvise(&self, identity: Identity, wish: Option<&Wish>) -> Option<Bytes> {
        let (cache, precedents) = (&self.worker.cache, &self.worker.doorman.precedents);
        if let Some(wish) = wish.filter(|wish| wish.logs_in || self.permit.is_none()) {
            cache.permits.last_accepted(&wish.profile.credentials)?;
        }
        match (identity, wish) {
            _ if cache.router.is_empty() => None,
            (Identity::Hello, Some(wish)) => precedents.hello(wish.profile.protocol),
            (Identity::Select, Some(wish)) => precedents.has_db(wish.profile.db).then_some(OK),
            (Identity::Auth, Some(_)) | (Identity::SetName | Identity::SetInfo, _) => Some(OK),
            _ => None,
        }
    }

    /// Records what has been agreed to, and gives the reply for the client.
    fn adopt(
        &mut self,
        identity: Identity,
        request: &Request,
        wish: Option<Wish>,
        reply: Bytes,
    ) -> Bytes {
        if let Some(Wish { profile, logs_in, name }) = wish {
            if logs_in || self.permit.is_none() {
                self.permit = Some(self.worker.cache.permits.accept(&profile.credentials));
                self.intake.limits.authenticated = true;
            }
            name.inspect(|name| self.labels.set_name(name));
            self.worker.doorman.precedents.record_db(profile.db);
            self.set_profile(profile);
        }
        match identity {
            Identity::Hello => {
                let reply = if self.cluster.is_some() {
                    super::cluster::as_standalone_hello(&reply)
                } else {
                    reply
                };
                self.worker.doorman.precedents.record_hello(self.profile.protocol, &reply);
                return reply;
            }
            // On the client's own connection, Redis knows best.
            Identity::GetName if self.private.is_none() || self.cluster.is_some() => {
                return self
                    .labels
                    .name
                    .as_deref()
                    .map_or_else(|| self.profile.protocol.nil(), resp::bulk);
            }
            Identity::SetName => self.labels.set_name(request.word(2)),
            Identity::SetInfo => {
                self.labels
                    .info
                    .retain(|earlier| !earlier.word(2).eq_ignore_ascii_case(request.word(2)));
                self.labels.info.truncate(MAX_INFO - 1);
                self.labels.info.push(Request::new(&request.words().collect::<Vec<_>>()));
            }
            Identity::Reset => {
                (self.labels.name, self.silence, self.permit, self.writing) = Default::default();
                self.hazards.unwatch();
                self.private.as_ref().inspect(|private| private.state.reset());
                if let Some(cluster) = &mut self.cluster {
                    cluster.reset();
                }
                self.set_profile(Profile::default());
            }
            _ => {}
        }
        reply
    }

    fn fall_silent(&mut self, tag: u64, wanted: Silence) {
        self.replies.fill(tag, Bytes::new());
        if wanted != Silence::Once || self.silence != Silence::Always {
            self.silence = wanted;
        }
        if wanted == Silence::Never {
            self.replies.muted.set(false);
            self.replies.say(OK);
        }
    }

    async fn identify_in_transaction(&mut self, identity: Identity, request: Request) -> Step {
        if self.cluster.is_some() {
            return self.spoil_transaction(resp::error(
                "ERR",
                "this command cannot be in a transaction on Cluster",
            ));
        }
        if matches!(identity, Identity::Auth | Identity::Hello | Identity::Reply) {
            return self.tunnel(request).await;
        }
        let wish = Wish::parse(identity, &request, &self.profile);
        let name = (identity == Identity::SetName).then(|| Bytes::copy_from_slice(request.word(2)));
        let (tag, reply) = self.ask_privately(request).await?;
        let place = self.writing.queued;
        match (reply.as_deref(), wish, name) {
            (Ok(b"+QUEUED\r\n"), Some(wish), _) => {
                self.writing.selects.push((place, wish.profile.db))
            }
            (Ok(b"+QUEUED\r\n"), _, Some(name)) => self.writing.name = Some((place, name)),
            // Redis had refused the MULTI.
            (Ok(b"+OK\r\n"), Some(wish), _) => self.set_profile(wish.profile),
            (Ok(b"+OK\r\n"), _, Some(name)) => self.labels.set_name(&name),
            _ => {}
        }
        self.writing.queued += 1;
        self.replies.settle(tag, reply);
        Ok(())
    }

    /// Nothing may be in flight.
    pub fn set_profile(&mut self, profile: Profile) {
        self.private.as_ref().inspect(|private| private.state.protocol.set(profile.protocol));
        self.cluster.as_ref().inspect(|cluster| cluster.set_profile(&profile));
        (self.profile, self.shared, self.reads) = (profile, None, None);
        if let Some(permit) = &self.permit {
            self.worker.reader.renew(permit, std::time::Instant::now());
        }
    }
}
