//! `GET` and `MGET` on their way out. `reads.rs` takes their replies.
//!
//! Invariant: Redis is asked first, on the client's own identity, unless the route opts out and
//! Redis has lately let that identity read it.

use std::rc::Rc;

use bytes::Bytes;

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
        if let Some(reply) = self.shortcut(route, key, bypass) {
            self.replies.say(reply);
            return Ok(());
        }
        self.hazards.add(key);
        let reads = self.begin_read(bypass)?;
        self.send_read(Verb::Get, reads, request).await
    }

    pub async fn mget(&mut self, request: Request) -> Step {
        let (worker, db) = (self.worker.clone(), self.profile.db);
        let (mut is_routed, mut bypass) = (false, false);
        for (route, key) in request
            .words()
            .skip(1)
            .filter_map(|key| Some((worker.cache.router.find(db, key)?, key)))
        {
            bypass |= worker.cache.routes[route].config.strict && !self.catch_up(route).await;
            self.shortcut(route, key, true);
            is_routed = true;
        }
        if !is_routed {
            return self.command(Verb::Mget, request).await;
        }
        request.words().skip(1).for_each(|key| self.hazards.add(key));
        let reads = self.begin_read(bypass)?;
        self.send_read(Verb::Mget, reads, request).await
    }

    /// The reply, if this process may give it without asking Redis.
    #[inline]
    fn shortcut(&self, route: RouteId, key: &[u8], bypass: bool) -> Option<Bytes> {
        let (permit, now, cache) =
            (self.permit.as_ref()?, self.intake.arrived_at, &self.worker.cache);
        let is_allowed = permit.allows(route, now);
        self.worker.reader.renew(permit, now);
        let config = &cache.routes[route].config;
        if !(config.local || config.filter_first)
            || !is_allowed
            || bypass
            || self.hazards.writes.get() > 0
            || self.holds_state()
        {
            return None;
        }
        // Behind a blocked command, the answer would be old by the time that it was due.
        if self
            .private
            .as_ref()
            .and_then(|private| private.link())
            .is_some_and(|link| !link.is_idle())
        {
            return None;
        }
        if let Some(value) =
            config.local.then(|| cache.local_value(route, key, permit, now)).flatten()
        {
            self.worker.reader.local_hit(route, key);
            return Some(value);
        }
        config
            .filter_first
            .then(|| cache.rule_out(route, key, self.profile.protocol, now))
            .flatten()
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
