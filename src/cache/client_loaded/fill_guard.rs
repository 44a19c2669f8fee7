//! Clients' writes to client-loaded keys: storing and judging them, and what follows one that went
//! straight to Redis.
//!
//! Invariant: the caller has shown that the client may make each write that is passed to `store`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;

use super::clock::now;
use super::habits::Habit;
use super::observer::Observer;
use super::recent_changes::Recency;
use super::record_call::{Filled, RecordCall};
use super::write::{Effect, FillFacts, KeyHistory, Write};
use crate::cache::cache::Cache;
use crate::cache::filter::bloom::FilterVerdict;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::routes::coverage::Coverage;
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
    facts: FillFacts,
}

impl FillGuard {
    pub fn new(cache: &Arc<Cache>, invalidator: &Invalidator) -> Rc<Self> {
        Rc::new(Self {
            cache: cache.clone(),
            invalidator: invalidator.clone(),
            observer: invalidator.observer.clone(),
        })
    }

    /// Whether a write to a guarded key needs no judging, and can go to Redis as it is. If it does,
    /// `note_trusted_write` must follow.
    #[inline]
    pub fn trusts(&self, route: &Route, key: &[u8], now: Instant) -> bool {
        !route.config.kind.serving().strict
            && route.recency(key, now) == Recency::Settled
            && !route.builds.misses.has_any(key, now)
            && !self.cache.owed_deletes.includes(route, key)
    }

    /// Redis has made a write that was sent as if its key had not changed. The leader may have
    /// deleted the key just before, so the key goes again if the news of that follows.
    #[inline]
    pub fn note_trusted_write(&self, route: &Arc<Route>, key: &[u8]) {
        if route.expects_feed() && route.builds.changes.note_trusted_write(key, now()) {
            self.cache
                .owed_deletes
                .add(&RoutedKey { route: route.clone(), key: key.to_vec().into() });
        }
    }

    /// The same for a `SET` that `trusts` has let through.
    #[inline]
    pub fn note_plain_set(&self, route: &Arc<Route>, key: &[u8], value: &[u8]) {
        self.note_trusted_write(route, key);
        route.metrics.fills(Verdict::Stored).add(1);
        route.builds.habits.note_unasked_write(now());
        self.check_for_row(route, key, value);
    }

    /// Carries out one key's writes as one step, and gives Redis's reply to each.
    pub async fn store(
        &self,
        routed: &RoutedKey,
        writes: &[Write],
        is_from_reader: bool,
    ) -> Result<Vec<Value>, Failure> {
        let facts = self.begin(routed, is_from_reader);
        let filled = self.invalidator.records.fill(routed, &facts, writes).await;
        self.conclude(routed, writes, facts, filled)
    }

    /// The same in two steps, for a caller who sends the request. Redis may lack the script if it
    /// `is_first` on its connection.
    pub fn request(
        &self,
        routed: RoutedKey,
        writes: Vec<Write>,
        is_from_reader: bool,
        is_first: bool,
    ) -> (Request, SentFill) {
        let facts = self.begin(&routed, is_from_reader);
        let request =
            self.invalidator.records.request(&routed, &RecordCall::fill(&facts, &writes), is_first);
        (request, SentFill { routed, writes, facts })
    }

    pub fn finish(
        &self,
        SentFill { routed, writes, facts }: SentFill,
        answers: Result<Value, Failure>,
    ) -> Result<Vec<Value>, Failure> {
        let filled = answers.and_then(|all| Filled::of(all.items().first().unwrap_or(&Value::Nil)));
        self.conclude(&routed, &writes, facts, filled)
    }

    /// The reply to `command`, such as `ttl`, that the key would give without its cap. None if it has none.
    pub async fn own_ttl(&self, routed: &RoutedKey, command: &str) -> Option<i64> {
        self.invalidator
            .records
            .run::<Value>(routed, RecordCall::own_ttl(command, true))
            .await
            .ok()?
            .integer()
    }

    /// The same for a caller who sends it in the command's place. Its reply is a list of the answer.
    pub fn own_ttl_request(&self, routed: &RoutedKey, command: &str) -> Request {
        self.invalidator.records.request(routed, &RecordCall::own_ttl(command, false), true)
    }

    fn begin(&self, RoutedKey { route, key }: &RoutedKey, is_from_reader: bool) -> FillFacts {
        let (builds, now) = (&route.builds, now());
        let left = if let Recency::Changed(left) = route.recency(key, now) {
            left
        } else {
            builds.build_timeout
        };
        FillFacts {
            is_from_reader,
            history: self.history(route, key, now),
            cap: builds.draw_cap(left),
            own: builds.misses.begin_call(key, self.invalidator.era(), now),
            has_unasked_writes: builds.habits.has_unasked_writes(now),
        }
    }

    fn conclude(
        &self,
        routed: &RoutedKey,
        writes: &[Write],
        facts: FillFacts,
        filled: Result<Filled, Failure>,
    ) -> Result<Vec<Value>, Failure> {
        let (RoutedKey { route, key }, builds, now) = (routed, &routed.route.builds, now());
        builds.misses.end_call(key, facts.own, filled.as_ref().ok().and_then(|it| it.receipt), now);
        self.cache.local.forget(route, key);
        let (Filled { habit, outcomes, .. }, mut is_trusted) = (filled?, false);
        for (write, (_, verdict)) in writes.iter().zip(&outcomes) {
            let Some(verdict) = *verdict else { continue };
            if write.effect == Effect::Set {
                self.cache.owed_deletes.remove(std::slice::from_ref(routed));
            }
            route.metrics.fills(verdict).add(1);
            builds.note_fill(key, now);
            write
                .words
                .iter()
                .skip(2)
                .max_by_key(|it| it.len())
                .inspect(|value| self.check_for_row(route, key, value));
            is_trusted = verdict == Verdict::Stored;
            if verdict == Verdict::Capped && facts.history == KeyHistory::Unchanged {
                builds.changes.note_cap(key, now);
            }
        }
        // In a bulk of changes Redis keeps no record of each, so it may have had none to judge by.
        if is_trusted && facts.own.recorded == 0 {
            self.note_trusted_write(route, key);
        }
        if let Some(habit) = habit {
            self.note_habit(route, habit, facts.has_unasked_writes, now);
        }
        Ok(outcomes.into_iter().map(|(reply, _)| reply).collect())
    }

    fn note_habit(&self, route: &Route, habit: Habit, has_unasked_writes: bool, now: Instant) {
        let is_strict = route.config.kind.serving().strict;
        if habit != Habit::UnfilledMisses {
            route.builds.habits.note_unasked_write(now);
        }
        let text = match habit {
            _ if is_strict && (habit != Habit::UnfilledMisses || has_unasked_writes) => {
                "the application writes keys with no miss first, as when it sets them after a commit, writes hits back or rebuilds early; such a write could pass for a fill, so no key is cached for `build_timeout` after its row changes; have it delete the key instead, or use consistency = \"eventual\""
            }
            Habit::UnaskedWrites => return,
            Habit::DroppedWrites => {
                "the application keeps writing changed keys with no miss first, and those writes are dropped; it may read them in a script, or write each hit back with a new date in it, which can keep a stale value alive; have it read with GET, and prolong keys with EXPIRE"
            }
            Habit::UnfilledMisses => {
                "many misses have had no fill, as when builds fail or are slow, or the library looks twice; each may yet bring a stale value, so changed keys go uncached meanwhile; lower `build_timeout`, or use consistency = \"eventual\""
            }
        };
        self.report(route, text);
    }

    /// A key that spells its column in a way of its own is never named by a change.
    #[inline]
    fn check_for_row(&self, route: &Route, key: &[u8], value: &[u8]) {
        if matches!(route.filter.judge(key), FilterVerdict::Absent)
            && route.builds.habits.note_rowless_fill(value, now())
        {
            let text = "the application fills many keys that no row has, so no change would delete them; if it URL-encodes a column, set `encoding = \"url\"` in `params`; if it changes one otherwise, use `depends_on` with a `lookup`; if those values only say \"not found\", set `absent`";
            self.report(route, text);
        }
    }

    fn history(&self, route: &Route, key: &[u8], now: Instant) -> KeyHistory {
        match self.cache.routes().spelling(route, key) {
            // Only Postgres can say how to lower it, and a change deletes only the lowered key.
            Spelling::Unknown(_) if route.has_ignored_capital(key) => KeyHistory::Unfollowable,
            // It may be the application's own counter or lock. Its record still shows a late fill.
            Spelling::Unknown(_) => KeyHistory::Unchanged,
            Spelling::Alias(_) if route.expects_feed() => {
                let text = "the application spells keys otherwise than Postgres prints their columns, so their values last a second at most; pad the template as in {id:08}, or write UUIDs in lower case with dashes";
                self.report(route, text);
                KeyHistory::Unfollowable
            }
            // Sidecars that agree with the leader would serve it, and the leader may not make our misses stale.
            _ if route.config.kind.serving().strict && route.coverage() == Coverage::Uncovered => {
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
            // Its values are not at hand, so each key counts as another.
            effects().find(|it| it.is_fill()).inspect(|_| self.check_for_row(route, key, key));
            return self.observer.note_writes(routed, effects()).await;
        }
        let kept = effects().filter(|effect| *effect != Effect::Delete);
        let writes: Vec<_> = kept.map(|effect| Write { effect, words: Vec::new() }).collect();
        if !route.config.kind.is_guarded() || writes.is_empty() {
            if writes.iter().any(|write| write.effect != Effect::Expire) {
                route.builds.note_fill(key, now());
            }
            return self.invalidator.revoke_leases(std::slice::from_ref(routed)).await;
        }
        if route.config.kind.serving().strict
            && writes.iter().any(|write| write.effect != Effect::Expire)
        {
            let text = "a write was judged only after Redis had stored it, so a strict read could see it; keep scripts, WATCH and other keys out of fills, and allow their Redis user +multi";
            self.report(route, text);
        }
        self.store(routed, &writes, false).await.map(drop)
    }
}
