//! Clients' writes to client-loaded keys: storing and judging them, and what follows one that went
//! straight to Redis.
//!
//! Invariant: the caller has shown that the client may make each write that is passed to `store`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;

use super::observer::Observer;
use super::write::{Effect, KeyHistory, Write};
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::cache::routes::table::Spelling;
use crate::problems::Problem;
use crate::redis::{CALLS_AT_ONCE, Failure};
use crate::resp::Value;

/// How Redis 7.0, and later ones, say that a script's user lacks a permission.
const FORBIDDEN_IN_SCRIPT: [&str; 2] = ["The user executing the script", "ACL failure in script"];

pub struct FillGuard {
    cache: Arc<Cache>,
    invalidator: Invalidator,
    observer: Rc<Observer>,
}

impl FillGuard {
    pub fn new(cache: &Arc<Cache>, invalidator: &Invalidator) -> Rc<Self> {
        Rc::new(Self {
            cache: cache.clone(),
            invalidator: invalidator.clone(),
            observer: invalidator.observer.clone(),
        })
    }

    /// Carries out one key's writes as one step, and gives Redis's reply to each.
    pub async fn store(&self, routed: &RoutedKey, writes: &[Write]) -> Result<Vec<Value>, Failure> {
        let (RoutedKey { route, key }, now) = (routed, Instant::now());
        let (builds, history) = (&route.builds, self.history(route, key, now));
        let own = builds.misses.begin_call(key, self.invalidator.era(), now);
        let filled = self.invalidator.records.fill(route, key, history, own, writes).await;
        let now = Instant::now();
        builds.misses.end_call(key, own, filled.as_ref().ok().and_then(|it| it.record), now);
        self.cache.local.forget(route, key);
        let mut replies = Vec::with_capacity(writes.len());
        for (write, (reply, verdict)) in writes.iter().zip(filled?.outcomes) {
            if let Value::Error(said) = &reply
                && FORBIDDEN_IN_SCRIPT.iter().any(|words| said.contains(words))
            {
                return Err(Failure::Error(said.as_str().into()));
            }
            if let Some(verdict) = verdict.filter(|_| write.effect.is_fill()) {
                route.metrics.fills(verdict).add(1);
                builds.note_fill(key, now);
            }
            replies.push(reply);
        }
        Ok(replies)
    }

    fn history(&self, route: &Route, key: &[u8], now: Instant) -> KeyHistory {
        if !route.expects_feed
            || !matches!(self.cache.routes.spelling(route, key), Spelling::Alias(_))
        {
            return route.history(key, now);
        }
        let text = format!(
            "route {:?}: the application spells keys otherwise than Postgres prints their columns, so their values last a second at most; pad the template as in {{id:08}}, or write UUIDs in lower case with dashes",
            route.name
        );
        self.cache.metrics.problems.raise_briefly(Problem::Fills, &route.name, text);
        KeyHistory::Unfollowable
    }

    /// Redis has carried these out under the client's own login.
    pub async fn follow_up(&self, writes: &[(RoutedKey, Effect)]) {
        for together in writes.chunks(CALLS_AT_ONCE) {
            let runs =
                together.chunk_by(|(a, _), (b, _)| a.key == b.key && a.route.id == b.route.id);
            for failure in join_all(runs.map(|run| self.follow_up_key(run))).await {
                failure.inspect_err(|failure| self.cache.report_refusal(failure)).ok();
            }
        }
    }

    async fn follow_up_key(&self, run: &[(RoutedKey, Effect)]) -> Result<(), Failure> {
        let routed @ RoutedKey { route, key } = &run[0].0;
        let effects = || run.iter().map(|(_, effect)| *effect);
        if route.config.observe {
            return self.observer.note_writes(routed, effects()).await;
        }
        let kept = effects().filter(|effect| *effect != Effect::Delete);
        let writes: Vec<_> = kept.map(|effect| Write { effect, words: Vec::new() }).collect();
        if !route.config.guards_fills() || writes.is_empty() {
            if writes.iter().any(|write| write.effect != Effect::Expire) {
                route.builds.note_fill(key, Instant::now());
            }
            return self.invalidator.revoke_leases(std::slice::from_ref(routed)).await;
        }
        if route.config.strict && writes.iter().any(|write| write.effect.is_fill()) {
            let text = format!(
                "route {:?}: a fill was judged only after Redis had stored it, so a strict read could see it; keep other keys and WATCH out of its MSET or transaction, and allow its Redis user +multi",
                route.name
            );
            self.cache.metrics.problems.raise_briefly(Problem::Fills, &route.name, text);
        }
        self.store(routed, &writes).await.map(drop)
    }
}
