//! The replies to routed reads: a hit is passed on, and a miss is read through.
//!
//! Invariant: a key is loaded for a client only if Redis has just let it read that key, or is
//! down and last let it read the route.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::StreamExt;

use super::hazards::Hazards;
use super::replies::Replies;
use super::session::Session;
use super::worker::Worker;
use crate::cache::{Asker, Miss};
use crate::redis::{self, Recipient, Reply};
use crate::resp::{self, Request};
use crate::route::RouteId;

/// How many of one `MGET`'s keys are loaded at a time.
const MGET_LOADS: usize = 512;

pub struct Reads {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    hazards: Rc<Hazards>,
    asker: Asker,
    /// Whether the feed had not caught up, so that strict routes must not believe Redis.
    pub bypass: bool,
}

impl Recipient for Reads {
    #[inline]
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let mut words = request.words();
        let (Some([_, _, _]), Some(key)) = (words.next(), words.next()) else {
            drop(words);
            return self.deliver_many(tag, request, reply);
        };
        let Some(route) = self.route(key) else { return self.finish(tag, reply) };
        let bypass = self.must_bypass(route);
        match &reply {
            Ok(frame) if is_value(frame) && !bypass => {
                self.worker.reader.hit(route, key, frame.len(), &self.asker.permit)
            }
            Ok(frame) if is_value(frame) || resp::is_nil(frame) => {
                return self.miss(tag, route, key, bypass);
            }
            _ if is_outage(&reply) && self.may_read_unasked(route) => {
                return self.miss(tag, route, key, bypass);
            }
            Ok(frame) if frame.starts_with(b"-NOPERM") => self.asker.permit.revoke(route),
            _ => {}
        }
        self.finish(tag, reply);
    }

    fn flush(&self) {
        self.replies.flush();
    }

    /// Behind a write of the client's own, only Redis knows the answer.
    fn has_fallback(&self, request: &Request) -> bool {
        self.hazards.writes.get() == 0 && self.may_read_all_unasked(request)
    }
}

impl Reads {
    pub fn new(session: &Session, bypass: bool) -> Option<Self> {
        let Session { worker, replies, hazards, profile, permit, .. } = session;
        let asker = Asker {
            redis: worker.redis.with_profile(profile.clone()),
            permit: permit.clone()?,
            holds: hazards.holds.clone(),
        };
        Some(Self {
            worker: worker.clone(),
            replies: replies.clone(),
            hazards: hazards.clone(),
            asker,
            bypass,
        })
    }

    fn miss(self: &Rc<Self>, tag: u64, route: RouteId, key: &[u8], bypass: bool) {
        if let Some(frame) = self.answer_at_once(route, key, bypass) {
            return self.finish(tag, Ok(frame));
        }
        let (this, miss, key) =
            (self.clone(), self.kind_of_miss(key, bypass), Bytes::copy_from_slice(key));
        tokio::task::spawn_local(async move {
            let frame = this.worker.reader.read_through(&this.asker, route, key, miss).await;
            this.finish_later(tag, frame).await;
        });
    }

    fn deliver_many(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let keys = || request.words().skip(1);
        let (nil, count) = (self.asker.redis.profile().protocol.nil(), request.word_count() - 1);
        let listed = reply.as_ref().ok().and_then(|frame| {
            Some(resp::elements(frame)?.map(|item| frame.slice_ref(item)).collect::<Vec<_>>())
        });
        let is_blind = listed.is_none();
        let mut values = match listed {
            Some(values) if values.len() == count => values,
            None if is_outage(&reply) && self.may_read_all_unasked(&request) => {
                vec![nil; count]
            }
            _ => return self.finish(tag, reply),
        };
        let (mut misses, mut is_changed) = (Vec::new(), is_blind);
        for (index, key) in keys().enumerate() {
            let Some(route) = self.route(key) else { continue };
            let bypass = self.must_bypass(route);
            if is_value(&values[index]) && !bypass {
                self.worker.reader.hit(route, key, values[index].len(), &self.asker.permit);
                continue;
            }
            is_changed = true;
            match self.answer_at_once(route, key, bypass) {
                Some(frame) => values[index] = frame,
                None => misses.push((
                    index,
                    route,
                    request.frame().slice_ref(key),
                    self.kind_of_miss(key, bypass),
                )),
            }
        }
        if misses.is_empty() {
            return self.finish(tag, if is_changed { Ok(joined(&values)) } else { reply });
        }
        tokio::task::spawn_local(async move {
            let (reader, asker) = (&self.worker.reader, &self.asker);
            let load = |(index, route, key, miss): (usize, RouteId, Bytes, Miss)| async move {
                (index, reader.read_through(asker, route, key, miss).await)
            };
            let mut loads =
                futures_util::stream::iter(misses).map(load).buffer_unordered(MGET_LOADS);
            while let Some((index, frame)) = loads.next().await {
                values[index] = frame;
                if resp::is_error(&values[index]) {
                    break;
                }
            }
            self.finish_later(tag, joined(&values)).await;
        });
    }

    #[inline]
    fn route(&self, key: &[u8]) -> Option<RouteId> {
        self.worker.cache.router.find(self.asker.redis.profile().db, key)
    }

    /// The feed is asked again, since Redis may have gone back in time while the read was out.
    #[inline]
    fn must_bypass(&self, route: RouteId) -> bool {
        let bypass = self.worker.cache.routes[route].config.strict
            && (self.bypass || !self.worker.feed.vouches_for(route));
        if bypass {
            self.worker.cache.metrics.strict_bypasses.add(1);
        }
        bypass
    }

    fn kind_of_miss(&self, key: &[u8], bypass: bool) -> Miss {
        match bypass {
            true => Miss::Bypass,
            false if self.hazards.may_be_watching(key) => Miss::LeaveUnfilled,
            false => Miss::Fill,
        }
    }

    fn may_read_all_unasked(&self, request: &Request) -> bool {
        request
            .words()
            .skip(1)
            .all(|key| self.route(key).is_some_and(|route| self.may_read_unasked(route)))
    }

    fn may_read_unasked(&self, route: RouteId) -> bool {
        self.worker.cache.routes[route].config.has_sql() && self.asker.permit.stood(route)
    }

    fn answer_at_once(&self, route: RouteId, key: &[u8], bypass: bool) -> Option<Bytes> {
        (!bypass)
            .then(|| {
                self.worker.cache.answer_at_once(route, key, self.asker.redis.profile().protocol)
            })
            .flatten()
    }

    #[inline]
    fn finish(&self, tag: u64, reply: Reply) {
        self.hazards.end_read();
        self.replies.settle(tag, reply);
    }

    /// Lets the other loads that have just landed go out in the same write.
    async fn finish_later(&self, tag: u64, frame: Bytes) {
        self.finish(tag, Ok(frame));
        if self.hazards.has_reads() {
            tokio::task::yield_now().await;
        }
        self.replies.flush();
    }
}

#[inline]
fn is_value(frame: &[u8]) -> bool {
    matches!(frame, [b'$', b'0'..=b'9', ..])
}

fn is_outage(reply: &Reply) -> bool {
    reply.as_ref().map_or_else(redis::Failure::is_outage, |frame| redis::is_unavailable(frame))
}

/// `MGET` has no way to fail one key, and clients would take an error in its place for a value.
fn joined(values: &[Bytes]) -> Bytes {
    values
        .iter()
        .find(|value| resp::is_error(value))
        .cloned()
        .unwrap_or_else(|| resp::array(values))
}
