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

use super::clock::now;
use super::miss_count::{admit_to_redis, count_miss};
use super::owed_builds::{Behind, OwedBuilds};
use super::record_call::{Look, MissKind, RecordCall};
use super::record_store::RecordStore;
use super::row_check::{CHECK_AFTER, check_row};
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
    behind: &'a dyn Fn() -> Behind,
    /// Whether it only asks if the key exists. A read of the value usually comes before or after.
    pub is_probe: bool,
    asked_at: Instant,
    /// The application cannot build one key while it waits for another.
    must_build: Cell<bool>,
    admission: OnceCell<Result<(), Refusal>>,
}

impl<'a> MissedRequest<'a> {
    pub fn new(builds: &'a OwedBuilds, behind: &'a dyn Fn() -> Behind) -> Self {
        let (must_build, admission) = Default::default();
        Self { builds, behind, is_probe: false, asked_at: now(), must_build, admission }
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

            _ if request.is_probe && route.builds.misses.is_being_built(key, now()) => {
                MissKind::Reread
            }
            Miss::Bypass => MissKind::Untrusted,
            _ if request.is_probe => MissKind::Probe,
            _ if key.len() > LONGEST_KEY => MissKind::Unleased,
            _ => match self.hold(routed, request).await {
                Ok(value) => return Ok(Some(value)),
                Err(kind) => kind,
            },
        };
        request.must_build.update(|must| must || kind == MissKind::Leased);
        // Before any wait, so that the connection's other reads of the key know of it.
        if !request.is_probe && kind != MissKind::Reread {
            request.builds.owe(route, key, now());
        }
        if is_guarded
            && !matches!(kind, MissKind::Refresh | MissKind::Reread | MissKind::Probe)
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
            request.builds.note_hold(route, key, true, now());
            return Ok(Some(StoredValue::new(value)));
        }
        if !is_guarded && kind != MissKind::Reread {
            route.builds.misses.open(key, false, None, now(), now());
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
        let (mut pause, mut waiter) = (FIRST_PAUSE, None);
        while !holds.is_passed(key, now()) {
            let mut news = pin!(builds.news.notified());
            let (cache, records, owned) =
                (self.cache.clone(), self.records.clone(), routed.clone());
            // All of this sidecar's waiters share each look.
            let load_key = LoadKey { route: route.id, key: key.clone(), fills: true };
            let shared = self.cache.looks.join(&load_key, move || look(cache, records, owned));
            let (seen, seen_at) = (shared.wait().await, now());
            let until = match &seen.outcome {
                LookOutcome::Value(_) if seen.as_of < request.asked_at => continue,
                LookOutcome::Value(value) => {
                    builds.note_hold(route, key, true, seen_at);
                    return Ok(value.clone());
                }
                LookOutcome::Granted { is_unclaimed, .. } if is_unclaimed.swap(false, SeqCst) => {
                    return Err(MissKind::Leased);
                }
                LookOutcome::Granted { until, .. } | LookOutcome::Held { until } => {
                    deadline.min(*until)
                }
                LookOutcome::Pass => break,
            };
            let (waiters, behind) = (&self.cache.lease_waiters, (request.behind)());
            let others_wait = waiter.is_some() || waiters.count() > 0;
            if request.must_build.get()
                || !builds.may_wait(route, key, behind, others_wait, seen_at)
            {
                break;
            }
            if seen_at - request.asked_at >= CHECK_AFTER {
                check_row(&self.cache, routed, seen_at);
            }
            if let Some(LocalValue::Absent) = self.cache.local.fresh(route, key, seen_at) {
                break;
            }
            let (waiter, _) = waiter.get_or_insert_with(|| (waiters.join(), builds.hold_read()));
            // The last looks before `until` come as often as usual, so that no value is missed.
            let paced =
                waiter.pause(pause, (seen_at - request.asked_at).min((until - seen_at) / 2));
            tokio::time::timeout_at(until.min(seen_at + paced).into(), &mut news).await.ok();
            pause = (pause * 2).min(LONGEST_PAUSE);
            let woken_at = now();
            if woken_at >= until {
                builds.note_hold(route, key, false, woken_at);
                // Until then the build may only be slow, and one more reader is told to try.
                let build =
                    route.builds.misses.latest_build(key, woken_at).filter(|it| it.fills == 0);
                let is_overdue =
                    build.is_some_and(|it| woken_at - it.began >= route.builds.hold.mul_f32(0.9));
                if woken_at >= deadline || is_overdue {
                    holds.note_empty_hold(key, woken_at);
                    break;
                }
            }
        }
        Err(MissKind::Unleased)
    }
}

async fn look(cache: Arc<Cache>, records: Rc<RecordStore>, routed: RoutedKey) -> SharedLook {
    let (RoutedKey { route, key }, as_of) = (&routed, now());
    let (builds, is_guarded) = (&route.builds, route.config.kind.is_guarded());
    // The builder may have to wait for the budget. Its lease is shortened once it has passed.
    let lease = if is_guarded { builds.hold } else { builds.holds.patience() };
    let granted =
        LookOutcome::Granted { until: as_of + lease, is_unclaimed: AtomicBool::new(true) };
    let outcome = match records.run(&routed, RecordCall::look(lease)).await {
        Ok(Look::Value(_)) if cache.owed_deletes.includes(route, key) => LookOutcome::Pass,
        Ok(Look::Value(value)) => LookOutcome::Value(StoredValue::new(value)),
        Ok(Look::Granted) => granted,
        Ok(Look::HeldFor(left)) => LookOutcome::Held { until: as_of + left },
        Err(failure)
            if is_guarded && !route.config.kind.serving().strict && failure.is_unavailable() =>
        {
            match cache.local.fresh(route, key, now()) {
                Some(LocalValue::Unfilled(value)) => {
                    LookOutcome::Value(StoredValue::new(Bytes::from_owner(value)))
                }
                _ => (builds.holds.take_local_lease(key, lease, now()))
                    .map_or(granted, |until| LookOutcome::Held { until }),
            }
        }
        Ok(Look::Pass) | Err(_) => LookOutcome::Pass,
    };
    SharedLook { outcome, as_of }
}
