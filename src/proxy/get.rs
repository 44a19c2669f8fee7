//! `GET` and `MGET` on their way out. `reads.rs` takes their replies.
//!
//! Invariant: Redis is asked first, on the client's own identity, unless the route opts out and
//! Redis has lately let that identity read it.

use std::rc::Rc;

use super::forward::Needs;
use super::reads::Reads;
use super::session::{Closed, Session, Step};
use super::verb::Verb;
use crate::redis::Recipient;
use crate::resp::Request;
use crate::route::RouteId;

impl Session {
    #[inline]
    pub async fn get(&mut self, request: Request) -> Step {
        let key = request.word(1);
        let Some(route) = self.worker.cache.router.find(self.profile.db, key) else {
            return self.send_read(Verb::Get, self.replies.clone(), request).await;
        };
        let bypass =
            self.worker.cache.routes[route].config.strict && !Box::pin(self.catch_up(route)).await;
        if self.may_skip_redis(route) && !bypass && self.answer_here(route, key) {
            return Ok(());
        }
        self.hazards.add(key);
        let reads = self.begin_read(bypass)?;
        self.send_read(Verb::Get, reads, request).await
    }

    pub async fn mget(&mut self, request: Request) -> Step {
        let (worker, db) = (self.worker.clone(), self.profile.db);
        let (mut is_routed, mut bypass) = (false, false);
        for route in request.words().skip(1).filter_map(|key| worker.cache.router.find(db, key)) {
            bypass |= worker.cache.routes[route].config.strict && !self.catch_up(route).await;
            self.keep_proof(route);
            is_routed = true;
        }
        if !is_routed {
            return self.command(Verb::Mget, request).await;
        }
        request.words().skip(1).for_each(|key| self.hazards.add(key));
        let reads = self.begin_read(bypass)?;
        self.send_read(Verb::Mget, reads, request).await
    }

    /// Whether Redis has lately let this client read the route. Asking keeps that up to date.
    #[inline]
    fn keep_proof(&self, route: RouteId) -> bool {
        let (Some(permit), now) = (&self.permit, self.intake.arrived_at) else { return false };
        let is_allowed = permit.allows(route, now);
        self.worker.reader.renew(permit, now);
        is_allowed
    }

    #[inline]
    fn may_skip_redis(&self, route: RouteId) -> bool {
        let config = &self.worker.cache.routes[route].config;
        // Behind a blocked command, an answer from here would be old by the time that it was due.
        let is_queueing = || {
            self.private
                .as_ref()
                .and_then(|private| private.link())
                .is_some_and(|link| !link.is_idle())
        };
        self.keep_proof(route)
            && (config.local || config.filter_first)
            && self.hazards.writes.get() == 0
            && !self.holds_state()
            && !is_queueing()
    }

    /// Whether this process knew the answer, and has given it.
    #[inline]
    fn answer_here(&self, route: RouteId, key: &[u8]) -> bool {
        let (cache, now) = (&self.worker.cache, self.intake.arrived_at);
        let config = &cache.routes[route].config;
        if let Some(value) = self
            .permit
            .as_ref()
            .filter(|_| config.local)
            .and_then(|permit| cache.local_value(route, key, permit, now))
        {
            self.worker.reader.local_hit(route, key);
            self.replies.say_remembered(value);
            return true;
        }
        let absence = config
            .filter_first
            .then(|| cache.rule_out(route, key, self.profile.protocol, now))
            .flatten();
        absence.map(|reply| self.replies.say_remembered(reply)).is_some()
    }

    /// Whether Redis reflects every commit made before the request arrived.
    async fn catch_up(&mut self, route: RouteId) -> bool {
        let feed = &self.worker.feed;
        if feed.vouches_for(route)
            && self.passage.is_none_or(|passage| passage.probed_at < self.intake.arrived_at)
        {
            self.replies.flush();
            self.passage = Some(feed.pass().await);
        }
        feed.vouches_for(route)
            && self.passage.is_some_and(|passage| {
                passage.caught_up && passage.probed_at >= self.intake.arrived_at
            })
    }

    #[inline]
    fn begin_read(&mut self, bypass: bool) -> Result<Rc<dyn Recipient>, Closed> {
        self.hazards.begin_read();
        match &self.reads {
            Some(reads) if reads.bypass == bypass => Ok(reads.clone()),
            _ => Ok(self.reads.insert(Rc::new(Reads::new(self, bypass).ok_or(Closed)?)).clone()),
        }
    }

    #[inline]
    async fn send_read(&mut self, verb: Verb, to: Rc<dyn Recipient>, request: Request) -> Step {
        if self.cluster.is_some() {
            return Box::pin(self.route_in_cluster(verb, None, Needs::Nothing, to, request)).await;
        }
        self.send(Needs::Nothing, to, request).await
    }
}
