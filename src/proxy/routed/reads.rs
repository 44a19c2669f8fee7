//! A routed read on its way out. `pending_read.rs` takes its reply.
//!
//! Invariant: Redis is asked first, under the client's own login, unless the route opts out and
//! Redis has lately let that login read it.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::pending_read::{ClientContext, PendingRead, PinnedRoute};
use super::respelling::respelt;
use crate::cache::{ReadAccess, Route, RouteTable};
use crate::config::{RouteId, ValueType};
use crate::feed::BarrierResult;
use crate::proxy::client::connection::{ClientConnection, Step};
use crate::proxy::command::{Command, ReadOp};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::Link;
use crate::resp::{self, Protocol, Request};

/// A larger reply to `MGET` is left to Redis, since it would be a copy.
const MOST_LOCAL_BYTES: usize = 1 << 20;
const PREFETCHED_REQUESTS: usize = 31;

pub struct RoutedReads {
    worker: Rc<Worker>,
    pub routes: Arc<RouteTable>,
    /// The rest is made for one version of the client's profile.
    profile_version: u64,
    context: Option<Rc<ClientContext>>,
    /// A read whose keys all have one route uses the last such read's again, so a hit allocates
    /// nothing.
    by_route: HashMap<(RouteId, ReadOp), Rc<PendingRead>, foldhash::fast::RandomState>,
    last_barrier: Option<BarrierResult>,
}

impl RoutedReads {
    pub fn new(worker: &Rc<Worker>, routes: &Arc<RouteTable>) -> Self {
        Self {
            worker: worker.clone(),
            routes: routes.clone(),
            profile_version: 0,
            context: None,
            by_route: HashMap::default(),
            last_barrier: None,
        }
    }

    /// A hit must not cost a look at its spelling, unless there are routes where any may be in use.
    /// Gives the request as it was, if it has changed.
    #[inline]
    pub fn respell(
        &self,
        op: ReadOp,
        request: &mut Request,
        upstream: &Upstream,
    ) -> Option<Request> {
        let (routes, db) =
            (Some(&self.routes).filter(|it| it.needs_normalizing())?, upstream.profile().db);
        let is_free = |key: &&[u8]| routes.find(db, key).is_some_and(|it| it.needs_normalizing());
        let stored = respelt(routes, db, request, op.keys(request).filter(is_free))?;
        Some(std::mem::replace(request, stored))
    }

    /// Matches each key once, for the whole of the read. None if no key has a route.
    #[inline]
    pub fn pin_routes(
        &mut self,
        op: ReadOp,
        request: &Request,
        client: &ClientConnection,
        upstream: &Upstream,
        access: &ReadAccess,
    ) -> Option<Rc<PendingRead>> {
        let (table, db) = (&self.routes, upstream.profile().db);
        let mut routes =
            op.keys(request).map(|key| table.find(db, key).filter(|it| op.loads(&it.config)));
        let first = routes.next()?;
        let is_uniform =
            op.is_for_one_key() || routes.all(|it| it.map(|it| it.id) == first.map(|it| it.id));
        if is_uniform
            && let Some(known) = self.by_route.get(&(first?.id, op))
            && self.profile_version == upstream.profile_version()
        {
            return Some(known.clone());
        }
        drop(routes);
        Some(self.pin_anew(op, request, is_uniform, client, upstream, access))
    }

    #[cold]
    fn pin_anew(
        &mut self,
        op: ReadOp,
        request: &Request,
        is_uniform: bool,
        client: &ClientConnection,
        upstream: &Upstream,
        access: &ReadAccess,
    ) -> Rc<PendingRead> {
        if std::mem::replace(&mut self.profile_version, upstream.profile_version())
            != self.profile_version
        {
            self.context = None;
            self.by_route.clear();
        }
        let (worker, profile) = (self.worker.clone(), upstream.profile());
        let context = self
            .context
            .get_or_insert_with(|| Rc::new(ClientContext::new(&worker, client, profile)))
            .clone();
        let mut pin = |route: &Arc<Route>| {
            let new = || {
                let pinned =
                    Rc::new(PinnedRoute { route: route.clone(), proof: access.proof(route.id) });
                Rc::new(PendingRead::new(&context, op, [Some(pinned)].into_iter().collect()))
            };
            self.by_route.entry((route.id, op)).or_insert_with(new).clone()
        };
        let find = |key| self.routes.find(profile.db, key).filter(|it| op.loads(&it.config));
        let mut routes = op.keys(request).map(find).peekable();
        if let Some(Some(route)) = routes.peek().filter(|_| is_uniform) {
            return pin(route);
        }
        let routes = routes.map(|route| pin(route?).routes[0].clone()).collect();
        Rc::new(PendingRead::new(&context, op, routes))
    }

    #[inline]
    pub async fn send(
        &mut self,
        mut read: Rc<PendingRead>,
        request: Request,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &Arc<ReadAccess>,
    ) -> Step {
        let (now, mut at_barrier) = (client.requests.arrived_at, Duration::ZERO);
        if read.has_strict_route {
            read = Box::pin(self.pass_barrier(read, client)).await;
            at_barrier = now.elapsed();
        }
        let unproven =
            read.routes.iter().flatten().filter(|pinned| !pinned.proof.allows(now)).count();
        self.worker.worker_cache.prober.probe_if_due(access, now);
        if unproven == 0 && self.answer_without_redis(&read, &request, client, upstream) {
            return Ok(());
        }
        read.op.keys(&request).for_each(|key| client.in_flight.add(key));
        client.in_flight.begin_read();
        client.in_flight.last_read.set(Some((now, at_barrier)));

        if !read.op.is_for_one_key() && read.routes.iter().any(Option::is_none) {
            let may_wait = read.routes.iter().flatten().any(|it| !it.route.config.kind.is_sql());
            client
                .in_flight
                .may_reread_unrouted
                .update(|may| may || may_wait || read.op == ReadOp::Exists);
        }
        upstream.send_read(client, Command::Read(read.op), read, request).await
    }

    /// Whether this process knew the answer, and has given it.
    #[inline]
    fn answer_without_redis(
        &self,
        read: &PendingRead,
        request: &Request,
        client: &mut ClientConnection,
        upstream: &Upstream,
    ) -> bool {
        let [Some(pinned)] = &read.routes[..] else { return false };
        let (route, own, now) =
            (&pinned.route, &self.worker.worker_cache, client.requests.arrived_at);
        // Behind a blocked command, an answer from here would be old by the time that it was due.
        let may_skip_redis = (route.config.kind.serving().local
            || route.config.kind.loading().filter_first)
            && match read.op {
                ReadOp::Hash(_) => route.config.value_type() == ValueType::Hash,
                op => matches!(op, ReadOp::Get | ReadOp::Mget),
            }
            && read.may_run(now)
            && read.trusts_redis(route)
            && client.in_flight.writes.get() == 0
            && !upstream.holds_state()
            && upstream.dedicated_link().is_none_or(Link::is_idle);
        let catch_ups = &self.worker.cache.local.catch_ups;
        if !may_skip_redis
            || route.config.kind.serving().local
                && !client.in_flight.script_writes.are_heard_of(&client.replies, catch_ups)
        {
            return false;
        }
        if route.config.kind.serving().local
            && let Some(behind) = client.requests.look_ahead_once(PREFETCHED_REQUESTS)
        {
            // A guess, since a pipeline's requests tend to be alike. A wrong one costs a lookup.
            let alike = std::iter::once(request).chain(behind);
            let alike = alike.take_while(|it| it.word(0) == request.word(0));
            self.worker.cache.local.prefetch(route, alike.flat_map(|it| read.op.keys(it)));
        }
        if read.op == ReadOp::Mget {
            return route.config.kind.serving().local
                && self.answer_from_copies(pinned, request, client, upstream.profile().protocol);
        }
        let (key, protocol) = (request.word(1), upstream.profile().protocol);
        if route.config.kind.serving().local
            && let Some(frame) = self.worker.cache.local.copy(route, key, pinned.proof.login, now)
        {
            own.refresher.local_hit(route, key, &frame);
            match read.op {
                ReadOp::Hash(read) => {
                    let row = resp::bulk_body(frame.as_ref()).unwrap_or_default();
                    client.replies.say_remembered(read.answer(request, row, protocol));
                }
                _ if resp::is_nil(&frame) => client.replies.say_remembered(protocol.nil()),
                _ => client.replies.say_remembered(frame),
            }
            return true;
        }
        let absence = route
            .config
            .kind
            .loading()
            .filter_first
            .then(|| own.read_through.rule_out(route, key, now))
            .flatten();
        absence
            .map(|reply| client.replies.say_remembered(read.op.encode(request, reply, protocol)))
            .is_some()
    }

    /// An `MGET` of keys that all have one.
    fn answer_from_copies(
        &self,
        pinned: &PinnedRoute,
        request: &Request,
        client: &ClientConnection,
        protocol: Protocol,
    ) -> bool {
        let (PinnedRoute { route, proof }, keys) = (pinned, ReadOp::Mget.keys(request));
        let mut room = MOST_LOCAL_BYTES;
        let copy = |key| {
            let frame = self.worker.cache.local.copy(
                route,
                key,
                proof.login,
                client.requests.arrived_at,
            )?;
            room = room.checked_sub(frame.len())?;
            Some(if resp::is_nil(&frame) { protocol.nil()[..].into() } else { frame })
        };
        let Some(frames) = keys.map(copy).collect::<Option<SmallVec<[_; 8]>>>() else {
            return false;
        };
        for (key, frame) in ReadOp::Mget.keys(request).zip(&frames) {
            self.worker.worker_cache.refresher.local_hit(route, key, frame);
        }
        client.replies.say_remembered(resp::array(&frames));
        true
    }

    /// Waits until Redis reflects every commit made before the request arrived, if it soon will.
    async fn pass_barrier(
        &mut self,
        read: Rc<PendingRead>,
        client: &ClientConnection,
    ) -> Rc<PendingRead> {
        let (feed, arrived_at) = (&self.worker.feed, client.requests.arrived_at);
        let strict = || {
            read.routes
                .iter()
                .flatten()
                .map(|it| &*it.route)
                .filter(|it| it.config.kind.serving().strict)
        };
        let covers_request = |result: &BarrierResult| result.covers(arrived_at);
        if strict().all(|route| feed.vouched_era(route).is_some())
            && !self.last_barrier.as_ref().is_some_and(covers_request)
        {
            client.replies.flush();
            self.last_barrier = Some(self.worker.probe_waiter.pass(&feed.strict_reads).await);
        }
        let era = self.last_barrier.filter(covers_request).and_then(|result| result.era);
        let era = era.filter(|_| strict().all(|route| feed.is_trusted(route, era)));
        if era == read.trusted_era {
            return read;
        }
        let read = Rc::new(read.with_trusted_era(era));
        if let [Some(pinned)] = &read.routes[..] {
            self.by_route.insert((pinned.route.id, read.op), read.clone());
        }
        read
    }
}
