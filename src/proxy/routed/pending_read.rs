//! The reply to a routed read: a hit is passed on, and a miss is read through.
//!
//! Invariant: a key is loaded for a client only if Redis has just let it read that key, or is
//! down and last let it read the route.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use smallvec::SmallVec;

use crate::cache::Ownership;
use crate::cache::{
    Detour, Heard, Miss, MissedRequest, PROOF_LIFE, Proof, ReadReply, Route, Waits,
};
use crate::config::OnInvalid;
use crate::feed::BarrierResult;
use crate::metrics::Served;
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::read_op::ReadOp;
use crate::proxy::worker::Worker;
use crate::redis::{CALLS_AT_ONCE, Client, Failure, Profile, Recipient, Reply, is_unavailable};
use crate::resp::{self, Request, Value};

/// How many of one request's keys are loaded at a time.
const LOADS_AT_ONCE: usize = 512;

/// The client that a read is for.
pub struct ClientContext {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    in_flight: Rc<InFlightKeys>,
    /// Under the client's own login.
    redis: Client,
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

struct MissedKey {
    place: usize,
    route: Rc<PinnedRoute>,
    key: Bytes,
    miss: Miss,
}

type Parts = SmallVec<[Bytes; 1]>;
type Misses = SmallVec<[MissedKey; 1]>;

/// A read that Redis has answered, and some of whose keys have no answer yet.
struct Unanswered {
    tag: u64,
    request: Request,
    parts: Parts,
    misses: Misses,
    arrived_at: Instant,
    waits: Waits,
    /// The outcome of a probe that was sent after it arrived.
    barrier: Option<BarrierResult>,
}

impl Recipient for PendingRead {
    #[inline]
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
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
            let refresher = &self.client.worker.own.refresher;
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
        let has_strict_route = routes.iter().flatten().any(|it| it.route.config.strict);
        Self {
            client: client.clone(),
            op,
            routes,
            has_strict_route,
            allowed_at: Cell::new(None),
            trusted_era: None,
        }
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
        !route.config.strict || self.client.worker.feed.is_trusted(route, self.trusted_era)
    }

    fn heard(&self, route: &Route, barrier: Option<BarrierResult>) -> Heard {
        match route.config.strict {
            false => self.client.worker.feed.heard(route, barrier),
            true if self.trusts_redis(route) => Heard::Everything,
            true => Heard::Unknown,
        }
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

    fn note_miss(&self, missed: &MissedKey, arrived_at: Instant, waits: Waits) {
        let (route, took) = (&missed.route.route, arrived_at.elapsed());
        route.metrics.read_time.observe(took);
        self.note_if_slow(route, &missed.key, took, waits);
    }

    fn may_read_without_redis(&self, request: &Request) -> bool {
        self.op.keys(request).enumerate().all(|(place, key)| {
            self.route(place).is_some_and(|pinned| {
                let PinnedRoute { route, proof } = &**pinned;
                (route.config.is_loaded_by_sql() || route.config.guards_fills())
                    && route.owns(key)
                    && proof.was_allowed()
            })
        })
    }

    /// None if the key is the application's own, so that Redis's reply stands.
    #[cold]
    fn missed(
        &self,
        place: usize,
        pinned: &Rc<PinnedRoute>,
        request: &Request,
        key: &[u8],
        is_hit: bool,
    ) -> Option<MissedKey> {
        let config = &pinned.route.config;
        if !config.is_loaded_by_sql() {
            match pinned.route.ownership(key) {
                Ownership::Owned => {}
                Ownership::Foreign if config.on_invalid != OnInvalid::Build && !config.observe => {}
                Ownership::Foreign | Ownership::Doubtful => return None,
            }
        }
        let miss = if is_hit {
            Miss::Refresh
        } else if !self.trusts_redis(&pinned.route) {
            self.client.worker.cache.metrics.strict_bypasses.add(1);
            Miss::Bypass
        } else if self.client.in_flight.may_be_watching(key) {
            Miss::LeaveUnfilled
        } else {
            Miss::Fill
        };
        Some(MissedKey { place, route: pinned.clone(), key: request.frame().slice_ref(key), miss })
    }

    #[inline(never)]
    fn deliver_misses(self: Rc<Self>, tag: u64, owned: Request, reply: Reply, mut misses: Misses) {
        let request = &owned;
        if let (ReadOp::Exists, Ok(sum @ [b':', ..])) = (self.op, reply.as_deref()) {
            return self.deliver_sum(
                tag,
                owned,
                Value::decode(&Bytes::copy_from_slice(sum)).integer(),
            );
        }
        let listed =
            |frame: &Bytes| Some(self.op.split(frame)?.map(|part| frame.slice_ref(part)).collect());
        let parts: Parts = match reply.as_ref().ok().and_then(listed) {
            Some(parts) => parts,
            None if is_outage(&reply) && self.may_read_without_redis(request) => {
                let keys = self.op.keys(request).enumerate();
                misses.extend(keys.filter_map(|(place, key)| {
                    self.missed(place, self.route(place)?, request, key, false)
                }));
                misses.iter().map(|_| Bytes::new()).collect()
            }
            None => {
                if self.op.is_probed()
                    && reply.as_ref().is_ok_and(|frame| frame.starts_with(b"-NOPERM"))
                {
                    self.routes.iter().flatten().for_each(|pinned| pinned.proof.revoke());
                }
                return self.finish(tag, reply);
            }
        };
        let (arrived_at, waits) = self.timing();
        let barrier = self.client.worker.probe_waiter.passed_since(arrived_at);
        self.answer_misses(Unanswered {
            tag,
            request: owned,
            parts,
            misses,
            arrived_at,
            waits,
            barrier,
        });
    }

    fn answer_misses(self: Rc<Self>, mut read: Unanswered) {
        let Unanswered { request, parts, misses, arrived_at, waits, barrier, .. } = &mut read;
        let mut needs_barrier = false;
        misses.retain(|it| {
            let (route, read_through) = (&it.route.route, &self.client.worker.own.read_through);
            match read_through.at_once(route, &it.key, it.miss, || self.heard(route, *barrier)) {
                Ok(reply) => {
                    self.note_miss(it, *arrived_at, *waits);
                    parts[it.place] = self.encode(request, reply);
                    false
                }
                Err(next) => {
                    needs_barrier |= matches!(next, Err(Detour::Barrier));
                    true
                }
            }
        });
        if misses.is_empty() {
            return self.finish(read.tag, Ok(self.op.join(&read.parts)));
        }
        if !needs_barrier {
            return self.load_misses(read);
        }
        let (worker, since) = (self.client.worker.clone(), Instant::now());
        worker.probe_waiter.park(&worker.feed.strict_reads, *arrived_at, move |result| {
            (read.barrier, read.waits.barrier) =
                (Some(result), read.waits.barrier + since.elapsed());
            self.clone().answer_misses(read);
            self
        });
    }

    fn load_misses(self: Rc<Self>, read: Unanswered) {
        let Unanswered { tag, request: owned, mut parts, misses, arrived_at, waits, barrier } =
            read;
        tokio::task::spawn_local(async move {
            let is_last = || self.client.replies.last_tag() == tag;
            let missed = MissedRequest::new(&self.client.in_flight.builds, &is_last, parts.len());
            let load = async |it: &MissedKey| {
                let mut waits = waits;
                let part = self.read_through(it, &owned, &missed, barrier, &mut waits).await;
                self.note_miss(it, arrived_at, waits);
                (it.place, part)
            };
            if let [only] = &misses[..] {
                parts[only.place] = load(only).await.1;
            } else {
                let mut loads =
                    futures_util::stream::iter(&misses).map(load).buffer_unordered(LOADS_AT_ONCE);
                let (replies, mut gathered) = (&self.client.replies, 0);
                while let Some((place, part)) = loads.next().await {
                    gathered += part.len();
                    if !replies.share.add_gathered(part.len()) {
                        replies.abort();
                        parts.clear();
                        break;
                    }
                    parts[place] = part;
                    if resp::is_error(&parts[place]) {
                        break;
                    }
                }
                replies.share.remove_gathered(gathered);
            }
            self.finish(tag, Ok(self.op.join(&parts)));
            // Lets the other loads that have just ended go out in the same write.
            if self.client.in_flight.has_reads() {
                tokio::task::yield_now().await;
            }
            self.client.replies.flush();
        });
    }

    /// `EXISTS` does not say which keys it found, unless it found all of them or none.
    fn deliver_sum(self: Rc<Self>, tag: u64, request: Request, sum: Option<i64>) {
        let count = self.op.keys(&request).count();
        if let Some(sum) = sum.filter(|sum| [0, count as i64].contains(sum)) {
            let parts = resp::array(&vec![resp::number(sum.min(1)); count]);
            return self.deliver(tag, request, Ok(parts));
        }
        tokio::task::spawn_local(async move {
            let ask = |key| self.client.redis.raw(Some(key), self.op.request_for(&request, key));
            let asking = futures_util::stream::iter(self.op.keys(&request)).map(ask);
            let parts: Result<Vec<_>, _> = asking.buffered(CALLS_AT_ONCE).try_collect().await;
            let reply = parts.map(|parts| {
                parts
                    .iter()
                    .find(|it| resp::is_error(it))
                    .cloned()
                    .unwrap_or_else(|| resp::array(&parts))
            });
            self.clone().deliver(tag, request, reply);
            self.flush();
        });
    }

    async fn read_through(
        &self,
        MissedKey { route: pinned, key, miss, .. }: &MissedKey,
        request: &Request,
        missed: &MissedRequest<'_>,
        mut barrier: Option<BarrierResult>,
        waits: &mut Waits,
    ) -> Bytes {
        let (worker, route) = (&self.client.worker, &pinned.route);
        // A slice would keep the client's whole read buffer alive.
        let (mut key, mut miss) = (Bytes::copy_from_slice(key), *miss);
        loop {
            let heard = || self.heard(route, barrier);
            let part =
                match worker.own.read_through.read(route, &key, miss, heard, missed, waits).await {
                    Ok(reply @ ReadReply::Value(_))
                        if self.op == ReadOp::Getex && miss != Miss::Bypass =>
                    {
                        // Now that there is a key, it takes the TTL.
                        let again = self.op.request_for(request, &key);
                        match Box::pin(self.client.redis.raw(Some(&key), again)).await {
                            Ok(part) if !resp::is_nil(&part) && !is_unavailable(&part) => part,
                            _ => self.encode(request, reply),
                        }
                    }
                    Ok(reply) => self.encode(request, reply),
                    Err(Detour::Barrier) => {
                        barrier = Some(worker.probe_waiter.pass(&worker.feed.strict_reads).await);
                        continue;
                    }
                    Err(Detour::Alias(stored)) => {
                        key = stored;
                        let Some(part) =
                            Box::pin(self.ask_again(pinned, request, &key, miss)).await
                        else {
                            continue;
                        };
                        part
                    }
                };
            // The answer may have come from Redis, which may have gone back in time meanwhile.
            let is_for_building = !route.config.is_loaded_by_sql() && resp::is_nil(&part);
            if miss == Miss::Bypass
                || is_for_building
                || resp::is_error(&part)
                || self.trusts_redis(route)
            {
                return part;
            }
            worker.cache.metrics.strict_bypasses.add(1);
            miss = Miss::Bypass;
        }
    }

    /// Asks for the stored spelling of a key. Gives Redis's reply, unless a load must follow.
    async fn ask_again(
        &self,
        pinned: &PinnedRoute,
        request: &Request,
        key: &[u8],
        miss: Miss,
    ) -> Option<Bytes> {
        let reply = self.client.redis.raw(Some(key), self.op.request_for(request, key)).await;
        let must_load = match &reply {
            _ if is_outage(&reply) => pinned.proof.was_allowed(),
            Ok(part) if !resp::is_error(part) => !self.op.is_hit(part) || miss == Miss::Bypass,
            _ => false,
        };
        pinned.route.metrics.served(Served::Redis).add(usize::from(!must_load));
        (!must_load).then(|| reply.unwrap_or_else(|failure| failure.reply()))
    }

    fn encode(&self, request: &Request, reply: ReadReply) -> Bytes {
        self.op.encode(request, reply, self.client.redis.profile().protocol)
    }

    #[inline]
    fn finish(&self, tag: u64, reply: Reply) {
        self.client.in_flight.end_read();
        self.client.replies.settle(tag, reply);
    }
}

fn is_outage(reply: &Reply) -> bool {
    reply.as_ref().map_or_else(Failure::is_outage, |frame| is_unavailable(frame))
}
