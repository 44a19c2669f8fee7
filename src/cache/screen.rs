//! The answers that need no I/O: validation, the filter and memory.
//!
//! Invariant: while the feed cannot vouch for a route, its filter rejects nothing and what is
//! remembered counts for a second at most.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::filter::Verdict;
use super::flight::Answer;
use super::gate::{Lane, Refusal};
use super::memory::{Entry, Fact};
use super::route::BRIEFLY;
use super::{Cache, Coverage, Permit};
use crate::metrics::Served;
use crate::postgres::Plan;
use crate::resp::{self, Protocol};
use crate::route::{Invalid, RouteId};

pub(super) enum Screened {
    Settled(Answer, Served),
    /// Another spelling of this key.
    Alias(Vec<u8>),
    Load(Lane),
}

impl Cache {
    pub(super) fn screen(&self, route: RouteId, key: &[u8], now: Instant) -> Screened {
        if let Some(screened) = self.validate(route, key) {
            return screened;
        }
        let coverage = self.routes[route].coverage();
        let lane = match self.routes[route].filter.judge(key) {
            Verdict::MayExist => Lane::Normal,
            Verdict::Absent if !coverage.is_doubtful() => {
                return Screened::Settled(Answer::Absent, Served::Filter);
            }
            Verdict::Absent | Verdict::ProbablyAbsent => Lane::Low,
        };
        let entry = self.memory.get(route, key).filter(|entry| is_fresh(entry, coverage, now));
        match entry.as_ref().map(|entry| &entry.fact) {
            Some(Fact::Absent) => Screened::Settled(Answer::Absent, Served::Negative),
            Some(Fact::Unfilled(value)) => {
                Screened::Settled(Answer::Value(Bytes::copy_from_slice(value)), Served::Local)
            }
            _ => Screened::Load(lane),
        }
    }

    /// Nothing if the key is valid and canonical.
    pub(super) fn validate(&self, route: RouteId, key: &[u8]) -> Option<Screened> {
        let canonical = |plan: &Plan| match plan.codec.canonical(key) {
            Ok(Cow::Borrowed(_)) => None,
            Ok(Cow::Owned(canonical)) if self.owns(route, &canonical) => {
                Some(Screened::Alias(canonical))
            }
            Ok(Cow::Owned(_)) => Some(self.reject(route, &Invalid::foreign())),
            Err(invalid) => Some(self.reject(route, &invalid)),
        };
        self.routes[route].with_plan(canonical).unwrap_or_else(|why| {
            Some(Screened::Settled(Answer::Failed(Refusal::Failed(why)), Served::Failed))
        })
    }

    /// Whether `key` is the route's, valid, and in the spelling that is stored.
    pub fn is_loadable(&self, route: RouteId, key: &[u8]) -> bool {
        self.owns(route, key) && self.validate(route, key).is_none()
    }

    /// The key that is stored in place of `key`, if that is another.
    pub fn canonical_spelling(&self, route: RouteId, key: &[u8]) -> Option<Vec<u8>> {
        match self.validate(route, key)? {
            Screened::Alias(canonical) => Some(canonical),
            _ => None,
        }
    }

    fn reject(&self, route: RouteId, invalid: &Invalid) -> Screened {
        let is_error = self.routes[route].config.invalid_is_error;
        Screened::Settled(
            if is_error { Answer::Value(resp::error("ERR", invalid)) } else { Answer::Absent },
            Served::Invalid,
        )
    }

    /// The reply to a miss, if it needs no load.
    pub fn answer_at_once(&self, route: RouteId, key: &[u8], protocol: Protocol) -> Option<Bytes> {
        match self.routes[route]
            .config
            .has_sql()
            .then(|| self.screen(route, key, Instant::now()))?
        {
            Screened::Settled(answer, served) => {
                Some(self.reply(route, key, answer, served, protocol))
            }
            Screened::Alias(_) | Screened::Load(_) => None,
        }
    }

    /// The reply of a `filter_first` route, if the key is known not to exist.
    pub fn rule_out(
        &self,
        route: RouteId,
        key: &[u8],
        protocol: Protocol,
        now: Instant,
    ) -> Option<Bytes> {
        match self.screen(route, key, now) {
            Screened::Settled(
                answer,
                served @ (Served::Invalid | Served::Filter | Served::Negative),
            ) => Some(self.reply(route, key, answer, served, protocol)),
            _ => None,
        }
    }

    #[inline]
    pub fn local_value(
        &self,
        route: RouteId,
        key: &[u8],
        permit: &Permit,
        now: Instant,
    ) -> Option<Arc<[u8]>> {
        let entry = self
            .memory
            .get(route, key)
            .filter(|entry| is_fresh(entry, self.routes[route].coverage(), now))?;
        let Fact::Local { value, tracking, readers } = entry.fact else { return None };
        (self.memory.tracking() == Some(tracking) && readers.contains(&permit.id)).then_some(value)
    }

    /// Turns an answer into the client's frame, degrading a failure, and counts it.
    pub(super) fn reply(
        &self,
        route: RouteId,
        key: &[u8],
        answer: Answer,
        served: Served,
        protocol: Protocol,
    ) -> Bytes {
        let config = &self.routes[route].config;
        let (frame, served) = match answer {
            Answer::Value(frame) => (frame, served),
            Answer::Absent => {
                (config.absent.as_deref().map_or_else(|| protocol.nil(), resp::bulk), served)
            }
            Answer::Failed(refusal) => {
                match (
                    config.stale_for.and_then(|_| self.memory.last_known(route, key)),
                    &config.fallback,
                    &refusal,
                ) {
                    (Some(value), ..) => (value, Served::Stale),
                    (None, Some(fallback), _) => (resp::bulk(fallback), Served::Fallback),
                    (None, None, Refusal::Shed(_)) => {
                        (resp::error("TRYAGAIN", refusal), Served::Shed)
                    }
                    (None, None, Refusal::Failed(_)) => {
                        (resp::error("TRYAGAIN", refusal), Served::Failed)
                    }
                }
            }
        };
        self.metrics.routes[route].served(served).add(1);
        frame
    }
}

#[inline]
fn is_fresh(entry: &Entry, coverage: Coverage, now: Instant) -> bool {
    now < entry.fresh_until && (!coverage.is_doubtful() || now < entry.asked_at + BRIEFLY)
}
