//! The path of a miss, from Redis's nil to the reply.
//!
//! Invariant: a reader gets only an answer that was still true at some moment after it asked. A
//! failure is never answered as an absence.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::answer::{Answer, ReadReply, StoredValue};
use super::filler::Filler;
use super::precheck::{Heard, Miss, Precheck};
use super::singleflight::LoadKey;
use super::slow_reads::Waits;
use crate::cache::cache::Cache;
use crate::cache::client_loaded::build_waiter::{BuildWaiter, MissedRequest};
use crate::cache::filter::bloom::FilterVerdict;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::{Priority, Refusal};
use crate::cache::routes::route::{Route, RoutedKey};
use crate::config::{OnInvalid, ValueType};
use crate::metrics::{Finding, Served};

pub struct ReadThrough {
    cache: Arc<Cache>,
    filler: Rc<Filler>,
    build_waiter: BuildWaiter,
}

/// What the caller must do before it asks again.
pub enum Detour {
    /// Ask Redis for this key instead, under which the row is stored.
    Alias(Bytes),
    /// Wait until every earlier commit has been heard of.
    Barrier,
}

/// What can be said of a miss with no I/O.
pub enum AtOnce {
    Reply(ReadReply),
    Load(Priority),
    Detour(Detour),
}

impl ReadThrough {
    pub fn new(cache: &Arc<Cache>, filler: &Rc<Filler>, invalidator: &Invalidator) -> Self {
        Self {
            cache: cache.clone(),
            filler: filler.clone(),
            build_waiter: BuildWaiter::new(cache, invalidator),
        }
    }

    /// The reply to a miss if it needs no I/O, or else what comes next.
    pub fn at_once(
        &self,
        route: &Route,
        key: &[u8],
        miss: Miss,
        heard: impl FnOnce() -> Heard,
    ) -> AtOnce {
        let now = Instant::now();
        if route.config.kind.is_observed() {
            return AtOnce::Reply(self.observe(route, key, now));
        }
        self.prechecked(
            route,
            key,
            Precheck::of(&self.cache, route, key, miss, now).confirmed(route, heard),
        )
    }

    fn observe(&self, route: &Route, key: &[u8], now: Instant) -> ReadReply {
        let precheck = Precheck::of_valid_key(&self.cache.local, route, key, Miss::Fill, now);
        let is_absent = precheck.rules_out() && self.cache.routes().is_loadable(route, key);
        route.metrics.observe(Finding::AbsentMisses, key, u32::from(is_absent));
        route.builds.misses.open(key, false, None, now, now);
        route.metrics.served(Served::Client).add(1);
        ReadReply::Nil
    }

    /// The reply of a `filter_first` route, if the key is known not to exist.
    pub fn rule_out(&self, route: &Route, key: &[u8], now: Instant) -> Option<ReadReply> {
        let precheck = Some(Precheck::of(&self.cache, route, key, Miss::Fill, now))
            .filter(Precheck::rules_out)?;
        if let AtOnce::Reply(reply) = self.prechecked(route, key, precheck) {
            Some(reply)
        } else {
            None
        }
    }

    pub async fn read(
        &self,
        route: &Arc<Route>,
        key: &Bytes,
        miss: Miss,
        heard: impl Fn() -> Heard,
        request: &MissedRequest<'_>,
        waits: &mut Waits,
    ) -> Result<ReadReply, Detour> {
        let (asked_at, mut fills) = (Instant::now(), miss == Miss::Fill);
        loop {
            let priority = match self.prechecked(
                route,
                key,
                Precheck::of(&self.cache, route, key, miss, Instant::now())
                    .confirmed(route, &heard),
            ) {
                AtOnce::Reply(reply) => return Ok(reply),
                AtOnce::Detour(detour) => return Err(detour),
                AtOnce::Load(priority) => priority,
            };
            if !route.config.kind.is_sql() {
                let reply =
                    Box::pin(self.wait_for_build(route, key, miss, priority, request)).await;
                waits.lease += asked_at.elapsed();
                return Ok(reply);
            }
            let (filler, owned) =
                (self.filler.clone(), RoutedKey { route: route.clone(), key: key.clone() });
            let start =
                move || async move { filler.load(owned.route, owned.key, fills, priority).await };
            let load = self
                .cache
                .singleflight
                .join(&LoadKey { route: route.id, key: key.clone(), fills }, start);
            let joined_at = Instant::now();
            let result = load.wait().await;
            waits.add_last(result.waits, joined_at.elapsed());
            if result.is_unconfirmed(route, asked_at) {
                match heard() {
                    Heard::Everything => {}
                    Heard::NotAsked => return Err(Detour::Barrier),
                    // The lease would only repeat another sidecar's word.
                    Heard::Unknown => {
                        fills = false;
                        continue;
                    }
                }
            }
            if result.is_good_for(asked_at) {
                let served = match route.config.kind.loading().value_type {
                    _ if result.claim_work() => Served::Loaded,
                    // Redis's nil was for a field, and not for the row.
                    ValueType::Hash if result.was_cached => Served::Redis,
                    _ => Served::Merged,
                };
                return Ok(self.reply(route, key, result.answer.clone(), served));
            }
        }
    }

    async fn wait_for_build(
        &self,
        route: &Arc<Route>,
        key: &Bytes,
        miss: Miss,
        priority: Priority,
        request: &MissedRequest<'_>,
    ) -> ReadReply {
        let routed = RoutedKey { route: route.clone(), key: key.clone() };
        match self.build_waiter.wait(&routed, miss, priority, request).await {
            Ok(Some(value)) => self.reply(route, key, Answer::Value(value), Served::Merged),
            Err(refusal) => self.reply(route, key, Answer::Failed(refusal), Served::Failed),
            Ok(None) => {
                route.metrics.served(Served::Client).add(1);
                ReadReply::Nil
            }
        }
    }

    /// The reply, or else what comes next.
    fn prechecked(&self, route: &Route, key: &[u8], precheck: Precheck) -> AtOnce {
        match precheck {
            Precheck::Answered(answer, served) => {
                AtOnce::Reply(self.reply(route, key, answer, served))
            }
            Precheck::Invalid(invalid)
                if route.config.on_invalid == OnInvalid::Error || !invalid.has_no_row() =>
            {
                route.metrics.served(Served::Invalid).add(1);
                AtOnce::Reply(ReadReply::InvalidKey(invalid))
            }
            Precheck::Invalid(_) => {
                AtOnce::Reply(self.reply(route, key, Answer::Absent, Served::Invalid))
            }
            Precheck::Alias(stored) => AtOnce::Detour(Detour::Alias(stored.into())),
            Precheck::Unconfirmed => AtOnce::Detour(Detour::Barrier),
            Precheck::Load(priority) => AtOnce::Load(priority),
        }
    }

    /// Puts the last known value or the fallback in place of a failure, and counts the read.
    fn reply(&self, route: &Route, key: &[u8], answer: Answer, served: Served) -> ReadReply {
        // Such a key is most likely the application's own, so Redis's nil stands.
        if matches!(answer, Answer::Failed(_))
            && !route.owns(key)
            && !matches!(route.filter.judge(key), FilterVerdict::MayExist)
        {
            route.metrics.served(Served::Filter).add(1);
            return ReadReply::Nil;
        }
        let (config, value) = (&route.config, |bytes| ReadReply::Value(StoredValue::new(bytes)));
        let last_known = || {
            config
                .kind
                .loading()
                .stale_for
                .and_then(|_| self.cache.local.last_known(route, key, Instant::now()))
        };
        let (reply, served) = match answer {
            Answer::Value(found) => (ReadReply::Value(found), served),
            Answer::Absent => (config.absent.clone().map_or(ReadReply::Nil, value), served),
            Answer::Failed(refusal) => match (last_known(), config.fallback.clone(), &refusal) {
                (Some(known), ..) => (value(known), Served::Stale),
                (None, Some(fallback), _) => (value(fallback), Served::Fallback),
                (None, None, Refusal::Shed(_)) => (ReadReply::TryAgain(refusal), Served::Shed),
                (None, None, Refusal::Failed(_)) => (ReadReply::TryAgain(refusal), Served::Failed),
            },
        };
        route.metrics.served(served).add(1);
        reply
    }
}
