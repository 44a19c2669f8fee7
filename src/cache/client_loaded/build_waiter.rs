//! A miss on a client-loaded route: one reader gets nil and builds the value, and the others wait.
//!
//! Invariant: where fills are guarded, a nil has passed the budget, and has been counted in the
//! key's build record, unless Redis is down or the route has used up its allowance there.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::miss_count::{admit_to_redis, count_miss};
use super::owed_builds::OwedBuilds;
use super::record_store::{Look, MissKind, RecordStore};
use super::shared_look::{LookOutcome, SharedLook};
use crate::cache::cache::Cache;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::{Priority, Refusal};
use crate::cache::local::local_cache::LocalValue;
use crate::cache::read::answer::StoredValue;
use crate::cache::read::fill_policy::{FIRST_PAUSE, LONGEST_PAUSE};
use crate::cache::read::precheck::Miss;
use crate::cache::read::singleflight::LoadKey;
use crate::cache::routes::route::RoutedKey;

/// A longer key is not worth a copy in a lease's name.
const LONGEST_KEY: usize = 4096;

/// One request that has missed, with all of its keys.
pub struct MissedRequest<'a> {
    builds: &'a OwedBuilds,
    /// Whether no other request has arrived behind it.
    is_last: &'a dyn Fn() -> bool,
    has_several_keys: bool,
    asked_at: Instant,
    /// The application cannot build one key while it waits for another.
    must_build: Cell<bool>,
    admission: OnceCell<Result<(), Refusal>>,
}

impl<'a> MissedRequest<'a> {
    pub fn new(builds: &'a OwedBuilds, is_last: &'a dyn Fn() -> bool, key_count: usize) -> Self {
        let (must_build, admission) = Default::default();
        Self {
            builds,
            is_last,
            has_several_keys: key_count > 1,
            asked_at: Instant::now(),
            must_build,
            admission,
        }
    }
}

pub struct BuildWaiter {
    cache: Arc<Cache>,
    records: Rc<RecordStore>,
    invalidator: Invalidator,
}

impl BuildWaiter {
    pub fn new(cache: &Arc<Cache>, invalidator: &Invalidator) -> Self {
        Self {
            cache: cache.clone(),
            records: invalidator.records.clone(),
            invalidator: invalidator.clone(),
        }
    }

    /// The value that another client builds. None if this one is to build it.
    pub async fn wait(
        &self,
        routed: &RoutedKey,
        miss: Miss,
        priority: Priority,
        request: &MissedRequest<'_>,
    ) -> Result<Option<StoredValue>, Refusal> {
        let RoutedKey { route, key } = routed;
        let is_guarded = route.config.kind.is_guarded();
        let admit = || self.cache.loads.admit(route, priority);
        if is_guarded && miss != Miss::Refresh && !admit_to_redis(routed, priority) {
            return request.admission.get_or_init(admit).await.clone().map(|()| None);
        }
        let kind = match miss {
            Miss::Refresh => MissKind::Refresh,
            _ if request.builds.is_reread(key, request.asked_at) => MissKind::Reread,
            Miss::Bypass => MissKind::Untrusted,
            _ if key.len() > LONGEST_KEY => MissKind::Unleased,
            _ => match self.hold(routed, request).await {
                Ok(value) => return Ok(Some(value)),
                Err(kind) => kind,
            },
        };
        if kind == MissKind::Leased {
            request.must_build.set(true);
            request.builds.wake();
        }
        if is_guarded
            && !matches!(kind, MissKind::Refresh | MissKind::Reread)
            && let Err(refusal) = request.admission.get_or_init(admit).await
        {
            if kind == MissKind::Leased {
                self.invalidator.revoke_leases(std::slice::from_ref(routed)).await.ok();
            }
            return Err(refusal.clone());
        }
        // What Redis holds for such a key is from before the outage.
        let is_outdated = kind != MissKind::Reread && self.cache.owed_deletes.includes(route, key);
        let recorded = if is_outdated { MissKind::Untrusted } else { kind };
        if is_guarded && let Some(value) = count_miss(&self.invalidator, routed, recorded).await {
            return Ok(Some(StoredValue::new(value)));
        }
        if !is_guarded && kind != MissKind::Reread {
            route.builds.misses.open(key, None, Instant::now(), Instant::now());
        }
        if matches!(kind, MissKind::Leased | MissKind::Refresh) {
            request.builds.owe(route, key, request.has_several_keys, Instant::now());
        }
        Ok(None)
    }

    /// Gives the value, or else how the reader comes to miss.
    async fn hold(
        &self,
        routed: &RoutedKey,
        request: &MissedRequest<'_>,
    ) -> Result<StoredValue, MissKind> {
        let (RoutedKey { route, key }, builds) = (routed, request.builds);
        let (holds, deadline) = (&route.builds.holds, request.asked_at + route.builds.hold);
        let (mut pause, mut has_waited, mut waiter) = (FIRST_PAUSE, false, None);
        while !holds.is_passed(key, Instant::now()) {
            let mut news = pin!(builds.news.notified());
            let (cache, records, owned) =
                (self.cache.clone(), self.records.clone(), routed.clone());
            // All of this sidecar's waiters share each look.
            let load_key = LoadKey { route: route.id, key: key.clone(), fills: true };
            let shared = self.cache.looks.join(&load_key, move || look(cache, records, owned));
            let (seen, now) = (shared.wait().await, Instant::now());
            let until = match &seen.outcome {
                LookOutcome::Value(_) if seen.as_of < request.asked_at => continue,
                LookOutcome::Value(value) => {
                    if has_waited {
                        builds.note_hold(route, key, true, now);
                    }
                    return Ok(value.clone());
                }
                LookOutcome::Granted { is_unclaimed, .. } if is_unclaimed.swap(false, SeqCst) => {
                    return Err(MissKind::Leased);
                }
                LookOutcome::Held { .. }
                    if !request.has_several_keys && builds.take_over(key, now) =>
                {
                    return Err(MissKind::Leased);
                }
                LookOutcome::Granted { until, .. } | LookOutcome::Held { until } => {
                    deadline.min(*until)
                }
                LookOutcome::Pass => break,
            };
            if request.must_build.get() || !builds.may_wait(route, key, (request.is_last)(), now) {
                break;
            }
            has_waited = true;
            builds.waiting.update(|count| count + 1);
            let waiter = waiter.get_or_insert_with(|| self.cache.lease_waiters.join());
            // The last looks before `until` come as often as usual, so that no value is missed.
            let paced = waiter.pause(
                pause,
                (now - request.asked_at).min(until.saturating_duration_since(now) / 2),
            );
            let next_look = until.min(now + paced);
            tokio::time::timeout_at(next_look.into(), &mut news).await.ok();
            builds.waiting.update(|count| count - 1);
            pause = (pause * 2).min(LONGEST_PAUSE);
            let now = Instant::now();
            if now >= until {
                builds.note_hold(route, key, false, now);
                // Until then the build may only be slow, and one more reader is told to try.
                let unfilled_for = route.builds.misses.unfilled_for(key, now);
                if now >= deadline || unfilled_for >= route.builds.hold.mul_f32(0.9) {
                    holds.note_empty_hold(key, now);
                    break;
                }
            }
        }
        Err(MissKind::Unleased)
    }
}

async fn look(cache: Arc<Cache>, records: Rc<RecordStore>, routed: RoutedKey) -> SharedLook {
    let (RoutedKey { route, key }, as_of) = (&routed, Instant::now());
    let (builds, is_guarded) = (&route.builds, route.config.kind.is_guarded());
    // The builder may have to wait for the budget. Its lease is shortened once it has passed.
    let lease = if is_guarded { builds.hold } else { builds.holds.patience() };
    let granted =
        LookOutcome::Granted { until: as_of + lease, is_unclaimed: AtomicBool::new(true) };
    let outcome = match records.look(route, key, lease).await {
        Ok(Look::Value(_)) if cache.owed_deletes.includes(route, key) => LookOutcome::Pass,
        Ok(Look::Value(value)) => LookOutcome::Value(StoredValue::new(value)),
        Ok(Look::Granted) => granted,
        Ok(Look::HeldFor(left)) => LookOutcome::Held { until: as_of + left },
        Err(failure)
            if is_guarded && !route.config.kind.serving().strict && failure.is_unavailable() =>
        {
            match cache.local.fresh(route, key, Instant::now()) {
                Some(LocalValue::Unfilled(value)) => {
                    LookOutcome::Value(StoredValue::new(Bytes::from_owner(value)))
                }
                _ => (builds.holds.take_local_lease(key, lease, Instant::now()))
                    .map_or(granted, |until| LookOutcome::Held { until }),
            }
        }
        Ok(Look::Pass) | Err(_) => LookOutcome::Pass,
    };
    SharedLook { outcome, as_of }
}
