//! The reply to a routed read: a hit is passed on, and a miss is read through.
//!
//! Invariant: a strict route's hit is passed on only in the era of Redis in which its read passed
//! the barrier.

mod misses;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

pub use self::misses::LOADS_AT_ONCE;
use self::misses::Misses;
use crate::cache::{Behind, Effect, PROOF_LIFE, Proof, Recency, Route, RoutedKey, Waits};
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::command::ReadOp;
use crate::proxy::worker::Worker;
use crate::redis::{Client, Profile, Recipient, Reply};
use crate::resp::Request;

/// The client that a read is for.
pub struct ClientContext {
    pub worker: Rc<Worker>,
    pub replies: Rc<Replies>,
    pub in_flight: Rc<InFlightKeys>,
    /// Under the client's own login.
    pub redis: Client,
}

impl ClientContext {
    pub fn new(worker: &Rc<Worker>, client: &ClientConnection, profile: &Profile) -> Self {
        Self {
            worker: worker.clone(),
            replies: client.replies.clone(),
            in_flight: client.in_flight.clone(),
            redis: worker.redis.with_profile(profile.clone()),
        }
    }

    fn behind(&self, tag: u64) -> Behind {
        let later = self.replies.last_tag().wrapping_sub(tag) as usize;
        match self.in_flight.reads_of_one_key() {
            Some(reads) if reads > later.max(1) => Behind::SameKey(reads),
            _ if later == 0 => Behind::Nothing,
            _ => Behind::OtherWork,
        }
    }
}

pub struct PinnedRoute {
    pub route: Arc<Route>,
    pub proof: Arc<Proof>,
}

/// Each key's route, or just one if it is every key's.
pub type PinnedRoutes = SmallVec<[Option<Rc<PinnedRoute>>; 8]>;

#[derive(Clone)]
pub struct PendingRead {
    client: Rc<ClientContext>,
    pub op: ReadOp,
    pub routes: PinnedRoutes,
    pub has_strict_route: bool,
    /// When Redis last let this client run the command, which a proof for the route does not show.
    allowed_at: Cell<Option<Instant>>,
    /// The era of Redis in which the read passed the barrier, if it did.
    pub trusted_era: Option<u64>,
}

impl Recipient for PendingRead {
    #[inline]
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        if self.op == ReadOp::Getex
            && reply.as_ref().is_ok_and(|frame| self.op.is_hit(frame))
            && let Some(capping) = self.keep_cap(request.word(1))
        {
            return drop(tokio::task::spawn_local(async move {
                capping.await;
                self.clone().take_reply(tag, request, reply);
                self.flush();
            }));
        }
        self.take_reply(tag, request, reply);
    }

    fn flush(&self) {
        self.client.replies.flush();
    }

    /// Behind a write of the client's own, only Redis knows the answer.
    fn has_fallback(&self, request: &Request) -> bool {
        self.client.in_flight.writes.get() == 0 && self.may_read_without_redis(request)
    }
}

impl PendingRead {
    pub fn new(client: &Rc<ClientContext>, op: ReadOp, routes: PinnedRoutes) -> Self {
        let has_strict_route =
            routes.iter().flatten().any(|it| it.route.config.kind.serving().strict);
        Self {
            client: client.clone(),
            op,
            routes,
            has_strict_route,
            allowed_at: Cell::new(None),
            trusted_era: None,
        }
    }

    #[inline]
    fn take_reply(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let mut misses = Misses::new();
        let parts = reply.as_ref().ok().and_then(|frame| self.op.split(frame));
        let is_refused = parts.is_none();
        if !self.op.is_probed() {
            self.allowed_at.set((!is_refused).then(|| self.timing().0));
        }
        for (place, (key, part)) in
            self.op.keys(&request).zip(parts.into_iter().flatten()).enumerate()
        {
            let Some(pinned) = self.route(place) else { continue };
            let has_value = self.op.is_hit(part);
            let is_hit = has_value
                && self.trusts_redis(&pinned.route)
                && !self.is_owed_a_delete(&pinned.route, key);
            let refresher = &self.client.worker.worker_cache.refresher;
            if !(is_hit && refresher.hit(&pinned.route, key, part.len(), &pinned.proof)) {
                // Whatever is wrong with the feed, the application's own values stand.
                let is_the_applications = has_value && !pinned.route.owns(key);
                misses.extend(
                    self.missed(place, pinned, &request, key, is_hit)
                        .filter(|_| !is_the_applications),
                );
            }
        }
        if is_refused || !misses.is_empty() || self.op == ReadOp::Exists {
            return self.deliver_misses(tag, request, reply, misses);
        }
        // Of a pipeline's hits, the last is the slowest.
        if self.client.in_flight.has_one_read()
            && let Some(pinned) = self.route(0)
        {
            let (arrived_at, waits) = self.timing();
            self.note_if_slow(&pinned.route, request.word(1), arrived_at.elapsed(), waits);
        }
        self.finish(tag, reply);
    }

    /// `GETEX` has given a key a new TTL. Gives what must follow if the key may have had a cap.
    #[cold]
    fn keep_cap(&self, key: &[u8]) -> Option<impl Future<Output = ()> + use<>> {
        let route = &self
            .route(0)
            .filter(|it| it.route.config.kind.is_guarded() && it.route.owns(key))?
            .route;
        if route.recency(key, Instant::now()) == Recency::Settled {
            return None;
        }
        let guard = self.client.worker.worker_cache.fill_guard.clone();
        let routed = RoutedKey { route: route.clone(), key: key.to_vec().into() };
        Some(async move { guard.follow_up(&[(routed, Effect::Expire)]).await })
    }

    pub fn with_trusted_era(&self, trusted_era: Option<u64>) -> Self {
        Self { trusted_era, ..self.clone() }
    }

    #[inline]
    pub fn may_run(&self, now: Instant) -> bool {
        self.op.is_probed() || self.allowed_at.get().is_some_and(|at| now < at + PROOF_LIFE)
    }

    /// It is asked again at each step, since Redis may go back in time while the read is out.
    #[inline]
    pub fn trusts_redis(&self, route: &Route) -> bool {
        !route.config.kind.serving().strict
            || self.client.worker.feed.is_trusted(route, self.trusted_era)
    }

    #[inline]
    fn is_owed_a_delete(&self, route: &Route, key: &[u8]) -> bool {
        self.client.worker.cache.owed_deletes.includes(route, key)
    }

    #[inline]
    fn route(&self, place: usize) -> Option<&Rc<PinnedRoute>> {
        self.routes.get(place).or(self.routes.first())?.as_ref()
    }

    /// The client's latest read stands for those before it that are still out.
    #[inline]
    fn timing(&self) -> (Instant, Waits) {
        let last = self.client.in_flight.last_read.get();
        let (arrived_at, barrier) = last.unwrap_or_else(|| (Instant::now(), Duration::ZERO));
        (arrived_at, Waits { barrier, ..Waits::default() })
    }

    #[inline]
    fn note_if_slow(&self, route: &Route, key: &[u8], took: Duration, waits: Waits) {
        let slow_reads = &self.client.worker.cache.slow_reads;
        if slow_reads.is_slow(took) {
            slow_reads.add(route, key, took, waits);
        }
    }

    fn may_read_without_redis(&self, request: &Request) -> bool {
        self.op.keys(request).enumerate().all(|(place, key)| {
            self.route(place).is_some_and(|pinned| {
                let PinnedRoute { route, proof } = &**pinned;
                (route.config.kind.is_sql() || route.config.kind.is_guarded())
                    && route.owns(key)
                    && proof.was_allowed()
            })
        })
    }

    #[inline]
    fn finish(&self, tag: u64, reply: Reply) {
        self.client.in_flight.end_read();
        self.client.replies.settle(tag, reply);
    }
}
