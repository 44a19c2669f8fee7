//! One client, from its first request to its last reply.
//!
//! Invariant: requests are dispatched strictly in order, and each takes its place among the
//! replies as it is. Replies come back by themselves, without waking this task.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;

use super::cluster::Cluster;
use super::hazards::Hazards;
use super::identity::{Labels, Silence};
use super::intake::Intake;
use super::private::Private;
use super::reads::Reads;
use super::replies::Replies;
use super::verb::Verb;
use super::worker::Worker;
use super::writes::Writing;
use crate::cache::Permit;
use crate::config::Pooling;
use crate::feed::Passage;
use crate::net::Reader;
use crate::redis::{Link, Profile};
use crate::resp::{Request, RequestLimits};

/// A client that fills both directions and reads nothing for this long will not read until it
/// has written all of its pipeline.
const STALL: Duration = Duration::from_millis(100);
/// Closing with input unread resets the connection, which can destroy the last reply.
const LINGER: Duration = Duration::from_millis(200);
/// A command that has not answered this long after its client left is taken to be blocking.
const PARTING_GRACE: Duration = Duration::from_millis(100);
const LAST_WRITE: Duration = Duration::from_secs(30);

/// The session is over.
pub struct Closed;

pub type Step = Result<(), Closed>;

pub struct Session {
    pub worker: Rc<Worker>,
    pub intake: Intake,
    pub replies: Rc<Replies>,
    pub profile: Profile,
    /// Present once Redis has let the client in.
    pub permit: Option<Arc<Permit>>,
    pub labels: Labels,
    pub silence: Silence,
    pub shared: Option<Rc<Link>>,
    /// Whether `shared` is the connection kept for scripts.
    pub is_scripting: bool,
    /// Present once the client has a connection of its own.
    pub private: Option<Private>,
    pub cluster: Option<Box<Cluster>>,
    pub hazards: Rc<Hazards>,
    /// Made on the first routed read under each profile.
    pub reads: Option<Rc<Reads>>,
    pub passage: Option<Passage>,
    pub writing: Writing,
    has_dispatched_all: bool,
}

impl Session {
    pub fn new(worker: Rc<Worker>, reader: Reader, replies: Rc<Replies>) -> Self {
        let limits =
            RequestLimits { max_bytes: worker.config.limits.max_request_size, authenticated: true };
        let private =
            (worker.config.redis.pooling == Pooling::Dedicated).then(|| Private::new(&replies));
        let cluster = worker.topology.is_cluster().then(|| Box::new(Cluster::new(&worker)));
        let (profile, permit, labels, silence, shared, hazards, reads, passage, writing) =
            Default::default();
        Self {
            intake: Intake::new(reader, limits),
            worker,
            replies,
            profile,
            permit,
            labels,
            silence,
            shared,
            is_scripting: false,
            private,
            cluster,
            hazards,
            reads,
            passage,
            writing,
            has_dispatched_all: false,
        }
    }

    pub async fn run(&mut self) {
        if Box::pin(self.greet()).await.is_ok() && self.serve().await.is_ok() {
            self.has_dispatched_all = true;
            self.drain().await.ok();
        }
        Box::pin(self.hang_up()).await;
    }

    async fn serve(&mut self) -> Step {
        loop {
            match self.intake.next() {
                Ok(Some(request)) => {
                    self.worker.cache.metrics.commands.add(1);
                    if !self.replies.has_room() {
                        Box::pin(self.wait_for_room()).await?;
                    }
                    self.dispatch(request).await?;
                    if self.replies.is_closed() {
                        return Err(Closed);
                    }
                }
                Ok(None) => {
                    if !self.wait_for_input().await? {
                        return Ok(());
                    }
                }
                Err(violation) => {
                    self.worker.cache.metrics.protocol_errors.add(1);
                    self.replies.muted.set(self.silence.next());
                    match self.private.as_ref().and_then(Private::link).filter(|_| self.is_tunnel())
                    {
                        // Only Redis knows where among its bytes the error belongs.
                        Some(link) => link.send_unticketed(&self.intake.take_rest()),
                        None => self.replies.say(violation.reply()),
                    }
                    return Ok(());
                }
            }
        }
    }

    #[inline]
    async fn dispatch(&mut self, request: Request) -> Step {
        let verb = Verb::of(&request);
        self.replies.muted.set(self.silence.next());
        self.writing.advance();
        self.choose_pool(verb);
        if self.permit.is_none()
            && !verb.needs_no_login()
            && !Box::pin(self.admit(&request)).await?
        {
            return Ok(());
        }
        match verb {
            Verb::Get if self.is_listening() => self.get(request).await,
            Verb::Other | Verb::Ping | Verb::Script if !self.is_tunnel() => {
                self.command(verb, request).await
            }
            _ => Box::pin(self.dispatch_rare(verb, request)).await,
        }
    }

    async fn dispatch_rare(&mut self, verb: Verb, request: Request) -> Step {
        match verb {
            _ if self.is_tunnel() => self.tunnel(request).await,
            Verb::Mget if self.is_listening() => self.mget(request).await,
            Verb::Quit | Verb::Http => {
                if verb == Verb::Quit {
                    self.replies.say(Bytes::from_static(b"+OK\r\n"));
                }
                self.drain().await?;
                Err(Closed)
            }
            Verb::Identity(identity) => self.identify(identity, request).await,
            Verb::Subscription { .. } | Verb::Monitor | Verb::Tunnel => {
                self.change_mode(verb, request).await
            }
            _ => self.command(verb, request).await,
        }
    }

    /// False when there will be no more: the client has finished, or is idle during a drain.
    #[inline]
    async fn wait_for_input(&mut self) -> Result<bool, Closed> {
        self.replies.flush();
        poll_fn(|context| {
            if self.replies.is_closed() {
                return Poll::Ready(Err(Closed));
            }
            let may_leave =
                self.worker.draining.get() && self.intake.is_empty() && !self.is_transacting();
            if self.intake.has_ended || may_leave && self.replies.is_answered() {
                return Poll::Ready(Ok(false));
            }
            self.replies.listen(context, may_leave);
            self.intake.poll_read(context).map(|()| Ok(true))
        })
        .await
    }

    /// Reads ahead meanwhile, which is how a blocked client is seen to leave.
    pub async fn wait_until(&mut self, is_ready: impl Fn(&Self) -> bool) -> Step {
        let mut grace = None;
        poll_fn(|context| {
            self.replies.flush();
            if self.replies.is_closed() {
                return Poll::Ready(Err(Closed));
            }
            if is_ready(self) {
                return Poll::Ready(Ok(()));
            }
            self.replies.listen(context, true);
            while !self.intake.has_ended
                && (!self.intake.is_full() || !self.intake.is_overflowing() && self.is_blocked())
                && self.intake.poll_read(context).is_ready()
            {}
            if self.intake.has_ended && self.is_blocked() {
                // With nothing left to send, Redis can be told at once and still answer the rest.
                let is_all_sent = self.has_dispatched_all && self.cluster.is_none();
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
    pub async fn drain(&mut self) -> Step {
        let _hurry = self.hazards.holds.hurry();
        self.wait_until(|this| this.replies.is_answered()).await
    }

    async fn wait_for_room(&mut self) -> Step {
        loop {
            self.wait_until(|this| {
                this.replies.has_room()
                    || this.replies.is_backlogged() && !this.replies.stalled.get()
            })
            .await?;
            if self.replies.has_room() {
                return Ok(());
            }
            let written = self.replies.written.get();
            if timeout(STALL, self.wait_until(|this| this.replies.has_room())).await.is_err() {
                self.replies
                    .stalled
                    .set(self.intake.is_full() && self.replies.written.get() == written);
            }
        }
    }

    async fn hang_up(&mut self) {
        self.finish_tunnel().await;
        (self.private, self.shared, self.cluster) = (None, None, None);
        self.replies.resume();
        self.replies.close();
        let replies = self.replies.clone();
        let last_write = |context: &mut std::task::Context<'_>| {
            replies.listen(context, true);
            if replies.is_written() { Poll::Ready(()) } else { Poll::Pending }
        };
        // A slow reader gets all the time that it needs; one that has stopped does not.
        let mut written = None;
        while written.replace(replies.written.get()) != Some(replies.written.get())
            && timeout(LAST_WRITE, poll_fn(last_write)).await.is_err()
        {}
        replies.end_output();
        let lingering = poll_fn(|context| {
            while !self.intake.has_ended {
                self.intake.take_rest();
                std::task::ready!(self.intake.poll_read(context));
            }
            Poll::Ready(())
        });
        timeout(LINGER, lingering).await.ok();
        replies.abort();
    }
}
