//! Answers the keys of a routed read that Redis has missed.
//!
//! Invariant: a key is loaded for a client only if Redis has just let it read that key, or is
//! down and last let it read the route.

use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, TryStreamExt};
use smallvec::SmallVec;

use super::{PendingRead, PinnedRoute};
use crate::cache::{
    AtOnce, Detour, Heard, Miss, MissedRequest, Ownership, ReadReply, Route, RoutedKey, Waits,
};
use crate::config::{OnInvalid, ValueType};
use crate::feed::BarrierResult;
use crate::metrics::Served;
use crate::proxy::command::ReadOp;
use crate::redis::{CALLS_AT_ONCE, Failure, Recipient, Reply, is_unavailable};
use crate::resp::{self, Request, Value};

/// How many of one request's keys are loaded at a time.
pub const LOADS_AT_ONCE: usize = 512;

pub struct MissedKey {
    place: usize,
    route: Rc<PinnedRoute>,
    key: Bytes,
    miss: Miss,
}

type Parts = SmallVec<[Bytes; 1]>;
pub type Misses = SmallVec<[MissedKey; 1]>;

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
    /// The missed keys of a client that tracks them.
    made: Vec<RoutedKey>,
}

impl PendingRead {
    /// None if the key is the application's own, so that Redis's reply stands.
    #[cold]
    pub(super) fn missed(
        &self,
        place: usize,
        pinned: &Rc<PinnedRoute>,
        request: &Request,
        key: &[u8],
        is_hit: bool,
    ) -> Option<MissedKey> {
        let config = &pinned.route.config;
        if !config.kind.is_sql() {
            match pinned.route.ownership(key) {
                Ownership::Owned => {}
                Ownership::Foreign
                    if config.on_invalid != OnInvalid::Build && !config.kind.is_observed() => {}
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
    pub(super) fn deliver_misses(
        self: Rc<Self>,
        tag: u64,
        owned: Request,
        reply: Reply,
        mut misses: Misses,
    ) {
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
        let tracked = misses.iter().filter(|_| self.client.is_tracking());
        let made = tracked
            .map(|it| RoutedKey { route: it.route.route.clone(), key: it.key.clone() })
            .collect();
        self.answer_misses(Unanswered {
            tag,
            request: owned,
            parts,
            misses,
            arrived_at,
            waits,
            barrier,
            made,
        });
    }

    fn answer_misses(self: Rc<Self>, mut read: Unanswered) {
        let Unanswered { request, parts, misses, arrived_at, waits, barrier, .. } = &mut read;
        let mut needs_barrier = false;
        misses.retain(|it| {
            let (route, read_through) =
                (&it.route.route, &self.client.worker.worker_cache.read_through);
            match read_through.at_once(route, &it.key, it.miss, || self.heard(route, *barrier)) {
                AtOnce::Reply(reply) => {
                    self.note_miss(it, *arrived_at, *waits);
                    parts[it.place] = self.encode(request, reply);
                    false
                }
                next => {
                    needs_barrier |= matches!(next, AtOnce::Detour(Detour::Barrier));
                    true
                }
            }
        });
        if misses.is_empty() {
            return self.finish(
                read.tag,
                Ok(self.client.with_invalidation(self.op.join(&read.parts), read.made)),
            );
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
        let Unanswered { tag, request: owned, mut parts, misses, arrived_at, waits, barrier, made } =
            read;
        tokio::task::spawn_local(async move {
            let behind = || self.client.behind(tag);
            let mut missed = MissedRequest::new(&self.client.in_flight.builds, &behind);
            missed.is_probe = self.op == ReadOp::Exists;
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
            let has_waited = |it: &MissedKey| {
                !it.route.route.config.kind.is_sql()
                    && parts.get(it.place).is_some_and(|it| self.op.is_hit(it))
            };
            if parts.len() > misses.len() && misses.iter().any(has_waited) {
                Box::pin(self.reread_others(&owned, &mut parts)).await;
            }
            self.finish(tag, Ok(self.client.with_invalidation(self.op.join(&parts), made)));
            // Lets the other loads that have just ended go out in the same write.
            if self.client.in_flight.has_reads() {
                tokio::task::yield_now().await;
            }
            self.client.replies.flush();
        });
    }

    /// A builder may have stored other keys together with the one that was waited for.
    async fn reread_others(&self, request: &Request, parts: &mut Parts) {
        let keys: Vec<_> = self.op.keys(request).collect();
        let ask = |request: Request| async move {
            self.client.redis.raw(Some(request.word(1)), request.clone()).await
        };
        let fresh: Option<Vec<Bytes>> = match &ask(request.clone()).await {
            Ok(frame) if let Some(fresh) = self.op.split(frame) => {
                Some(fresh.map(|it| frame.slice_ref(it)).collect())
            }
            // On Cluster they may lie in several slots.
            _ => futures_util::stream::iter(keys)
                .map(|key| ask(self.op.request_for(request, key)))
                .buffered(CALLS_AT_ONCE)
                .try_collect()
                .await
                .ok(),
        };
        for (place, (part, fresh)) in parts.iter_mut().zip(fresh.unwrap_or_default()).enumerate() {
            // A nil that was given for building, or that nobody has counted, must not change.
            let may_change = |it: &Rc<PinnedRoute>| {
                self.op.is_hit(part) && self.op.is_hit(&fresh) && self.trusts_redis(&it.route)
            };
            if !resp::is_error(&fresh) && self.route(place).is_none_or(may_change) {
                *part = fresh;
            }
        }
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
            let part = match worker
                .worker_cache
                .read_through
                .read(route, &key, miss, heard, missed, waits)
                .await
            {
                Ok(reply @ ReadReply::Value(_))
                    if self.op == ReadOp::Getex && miss != Miss::Bypass =>
                {
                    // Now that there is a key, it takes the TTL.
                    let again = self.op.request_for(request, &key);
                    match Box::pin(self.client.redis.raw(Some(&key), again)).await {
                        Ok(part) if !resp::is_nil(&part) && !is_unavailable(&part) => {
                            OptionFuture::from(self.keep_cap(&key)).await;
                            part
                        }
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
                    let Some(part) = Box::pin(self.ask_again(pinned, request, &key, miss)).await
                    else {
                        continue;
                    };
                    part
                }
            };
            // The answer may have come from Redis, which may have gone back in time meanwhile.
            let is_for_building = !route.config.kind.is_sql() && resp::is_nil(&part);
            if is_for_building
                && miss == Miss::Fill
                && route.config.kind.serving().local
                && matches!(self.op, ReadOp::Get | ReadOp::Mget)
                && route.config.value_type() == ValueType::String
            {
                worker.worker_cache.refresher.miss(route, &key, &pinned.proof);
            }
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

    fn heard(&self, route: &Route, barrier: Option<BarrierResult>) -> Heard {
        match route.config.kind.serving().strict {
            false => self.client.worker.feed.heard(route, barrier),
            true if self.trusts_redis(route) => Heard::Everything,
            true => Heard::Unknown,
        }
    }

    fn note_miss(&self, missed: &MissedKey, arrived_at: Instant, waits: Waits) {
        let (route, took) = (&missed.route.route, arrived_at.elapsed());
        route.metrics.read_time.observe(took);
        self.note_if_slow(route, &missed.key, took, waits);
    }
}

fn is_outage(reply: &Reply) -> bool {
    reply.as_ref().map_or_else(Failure::is_outage, |frame| is_unavailable(frame))
}
