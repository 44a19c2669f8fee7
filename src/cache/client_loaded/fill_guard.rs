//! Clients' writes to client-loaded keys: storing and judging them, and what follows one that went
//! straight to Redis.
//!
//! Invariant: the caller has shown that the client may make each write that is passed to `store`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;

use super::miss_count::{admit_to_redis, count_miss};
use super::observer::Observer;
use super::open_misses::OwnMisses;
use super::record_store::{Filled, MissKind};
use super::write::{Effect, KeyHistory, Write};
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::Priority;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::cache::routes::table::Spelling;
use crate::metrics::Verdict;
use crate::problems::Problem;
use crate::redis::{CALLS_AT_ONCE, Failure};
use crate::resp::{Request, Value};

pub struct FillGuard {
    cache: Arc<Cache>,
    invalidator: Invalidator,
    observer: Rc<Observer>,
}

/// One key's writes, whose script has yet to be answered.
pub struct SentFill {
    routed: RoutedKey,
    writes: Vec<Write>,
    own: OwnMisses,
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
    pub async fn store(
        &self,
        routed: &RoutedKey,
        writes: &[Write],
        has_reread: bool,
    ) -> Result<Vec<Value>, Failure> {
        let (history, own) = self.begin(routed, has_reread);
        let filled =
            self.invalidator.records.fill(&routed.route, &routed.key, history, own, writes).await;
        self.conclude(routed, writes, own, filled).await
    }

    /// The same in two steps, for a caller who sends the request. Redis may lack the script if it
    /// `is_first` on its connection.
    pub fn request(
        &self,
        routed: RoutedKey,
        writes: Vec<Write>,
        has_reread: bool,
        is_first: bool,
    ) -> (Request, SentFill) {
        let (history, own) = self.begin(&routed, has_reread);
        (
            self.invalidator.records.fill_request(&routed, history, own, &writes, is_first),
            SentFill { routed, writes, own },
        )
    }

    pub async fn finish(
        &self,
        SentFill { routed, writes, own }: SentFill,
        answers: Result<Value, Failure>,
    ) -> Result<Vec<Value>, Failure> {
        let filled = answers.and_then(|all| Filled::of(all.items().first().unwrap_or(&Value::Nil)));
        self.conclude(&routed, &writes, own, filled).await
    }

    fn begin(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        has_reread: bool,
    ) -> (KeyHistory, OwnMisses) {
        let now = Instant::now();
        let own = route.builds.misses.begin_call(key, self.invalidator.era(), now);
        (self.history(route, key, now), own.with_reread(has_reread))
    }

    async fn conclude(
        &self,
        routed: &RoutedKey,
        writes: &[Write],
        own: OwnMisses,
        filled: Result<Filled, Failure>,
    ) -> Result<Vec<Value>, Failure> {
        let (RoutedKey { route, key }, builds, now) =
            (routed, &routed.route.builds, Instant::now());
        builds.misses.end_call(key, own, filled.as_ref().ok().and_then(|it| it.record), now);
        self.cache.local.forget(route, key);
        let (filled, mut replies) = (filled?, Vec::with_capacity(writes.len()));
        let (mut has_open_miss, mut was_stored) = (false, false);
        let is_unasked = filled.is_unasked;
        for (write, (reply, verdict)) in writes.iter().zip(filled.outcomes) {
            if is_unasked && route.config.kind.serving().strict && verdict == Some(Verdict::Suspect)
            {
                let text = "the application SET a key just after its row changed, with no GET miss first; such a write is dropped, and can let a slower, stale build of the key be read; delete the key instead";
                self.report(route, text);
            }
            if write.effect == Effect::Set && verdict.is_some() {
                self.cache.owed_deletes.remove(std::slice::from_ref(routed));
            }
            if let Some(verdict) = verdict.filter(|_| write.effect.is_fill()) {
                route.metrics.fills(verdict).add(1);
                builds.note_fill(key, now);
            }
            // Of those that change only a TTL, `GETEX` alone gives nil.
            has_open_miss |= write.effect == Effect::Expire && matches!(reply, Value::Nil);
            let has_stored = reply.text() == b"OK" || reply == Value::Integer(1);
            has_open_miss &= !(write.effect.is_fill() && has_stored);
            was_stored |= verdict == Some(Verdict::Stored);
            replies.push(reply);
        }
        if was_stored && is_unasked && builds.changes.note_unasked_fill(key, now) {
            self.cache.owed_deletes.add(routed);
        }
        if has_open_miss && admit_to_redis(routed, Priority::Normal) {
            // If it went uncounted, its fill would pass for that of a later miss.
            Box::pin(count_miss(&self.invalidator, routed, MissKind::Untrusted)).await;
        }
        Ok(replies)
    }

    fn history(&self, route: &Route, key: &[u8], now: Instant) -> KeyHistory {
        match self.cache.routes().spelling(route, key) {
            // Only Postgres can say how to lower it, and a change deletes only the lowered key.
            Spelling::Unknown(_) if route.has_ignored_capital(key) => KeyHistory::Unfollowable,
            // It may be the application's own counter or lock. Its record still shows a late fill.
            Spelling::Unknown(_) => KeyHistory::Unchanged,
            Spelling::Alias(_) if route.expects_feed => {
                let text = "the application spells keys otherwise than Postgres prints their columns, so their values last a second at most; pad the template as in {id:08}, or write UUIDs in lower case with dashes";
                self.report(route, text);
                KeyHistory::Unfollowable
            }
            _ => route.history(key, now),
        }
    }

    fn report(&self, route: &Route, text: &str) {
        let text = format!("route {:?}: {text}", route.name);
        self.cache.metrics.problems.raise_briefly(Problem::Fills, &text, text.clone());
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
        if route.config.kind.is_observed() {
            return self.observer.note_writes(routed, effects()).await;
        }
        let kept = effects().filter(|effect| *effect != Effect::Delete);
        let writes: Vec<_> = kept.map(|effect| Write { effect, words: Vec::new() }).collect();
        if !route.config.kind.is_guarded() || writes.is_empty() {
            if writes.iter().any(|write| write.effect != Effect::Expire) {
                route.builds.note_fill(key, Instant::now());
            }
            return self.invalidator.revoke_leases(std::slice::from_ref(routed)).await;
        }
        if route.config.kind.serving().strict && writes.iter().any(|write| write.effect.is_fill()) {
            let text = "a fill was judged only after Redis had stored it, so a strict read could see it; keep other keys and WATCH out of its MSET or transaction, and allow its Redis user +multi";
            self.report(route, text);
        }
        self.store(routed, &writes, false).await.map(drop)
    }
}
