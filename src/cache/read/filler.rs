//! Carries out what `FillPolicy` decides, against Redis and the queue for Postgres.
//!
//! Invariant: a miss, a refresh and `snowshed warm` all fill through the same lease and queue.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::answer::{Answer, LoadResult};
use super::fill_policy::{FillAction, FillEvent, FillPolicy};
use super::slow_reads::Waits;
use crate::cache::cache::Cache;
use crate::cache::lease::lease::Claim;
use crate::cache::lease::store::LeaseStore;
use crate::cache::load::scheduler::Priority;
use crate::cache::routes::route::Route;
use crate::redis::Client;
use crate::resp::Value;

/// How shortly before its expiry a refresh may replace a value with another.
pub const LAST_MOMENT: Duration = Duration::from_millis(250);

pub enum Warmed {
    Filled,
    /// It was there, is being loaded, or has no value.
    Skipped,
    Failed(Arc<str>),
}

pub struct Filler {
    cache: Arc<Cache>,
    redis: Client,
    pub leases: LeaseStore,
}

impl Filler {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self { cache: cache.clone(), redis: redis.clone(), leases: LeaseStore::new(cache, redis) }
    }

    /// A value that lasts longer than this cannot be replaced under any lease from before it.
    pub fn life_beyond_leases(&self) -> Duration {
        self.leases.longest_refresh_window() * 2 + LAST_MOMENT
    }

    pub async fn load(
        &self,
        route: Arc<Route>,
        key: Bytes,
        fills: bool,
        priority: Priority,
    ) -> LoadResult {
        let policy = &mut self.policy(route, key);
        let claim = if fills { self.acquire(policy).await } else { None };
        let was_cached = matches!(claim, Some(Claim::Value(_)));
        let mut result = self.run(policy, claim, priority).await;
        result.was_cached = was_cached;
        result
    }

    /// Reloads a key that has at most `window` left, unless another sidecar is doing so.
    pub async fn refresh(&self, route: &Arc<Route>, key: &Bytes, window: Duration) {
        let policy = &mut self.policy(route.clone(), key.clone());
        let life = self.leases.lease_life().max(window + LAST_MOMENT);
        if let Some(lease) = self.leases.acquire_for_refresh(route, key, life, window).await {
            route.metrics.refreshes.add(1);
            self.run(policy, Some(Claim::Granted(lease)), Priority::Normal).await;
        }
    }

    /// Fills one key ahead of any reader.
    pub async fn warm(&self, route: &Arc<Route>, key: &Bytes) -> Warmed {
        if !self.cache.routes().is_loadable(route, key) {
            return Warmed::Skipped;
        }
        let policy = &mut self.policy(route.clone(), key.clone());
        match self.leases.acquire(route, key, self.leases.lease_life()).await {
            Ok(granted @ Claim::Granted(_)) => {
                match self.run(policy, Some(granted), Priority::Normal).await.answer {
                    Answer::Value(_) => Warmed::Filled,
                    Answer::Absent => Warmed::Skipped,
                    Answer::Failed(refusal) => Warmed::Failed(refusal.to_string().into()),
                }
            }
            Ok(_) => Warmed::Skipped,
            Err(failure) => Warmed::Failed(failure.to_string().into()),
        }
    }

    fn policy(&self, route: Arc<Route>, key: Bytes) -> FillPolicy {
        FillPolicy::new(route, key, &self.cache.local, self.cache.loads.timeout, Instant::now())
    }

    async fn run(
        &self,
        policy: &mut FillPolicy,
        claim: Option<Claim>,
        priority: Priority,
    ) -> LoadResult {
        let (mut event, began) = (FillEvent::Claimed(claim), Instant::now());
        let (mut waits, mut waiter, mut cost) = (Waits::default(), None, None);
        loop {
            let action = policy.handle(event, &self.cache.local, Instant::now());
            let FillPolicy { route, key, .. } = &*policy;
            event = match action {
                FillAction::Acquire => FillEvent::Claimed(Box::pin(self.acquire(policy)).await),
                FillAction::Wait(pause) => {
                    let waiter = waiter.get_or_insert_with(|| self.cache.lease_waiters.join());
                    let left = policy.deadline.saturating_duration_since(Instant::now());
                    tokio::time::sleep(waiter.pause(pause, began.elapsed().min(left))).await;
                    waits.lease = began.elapsed();
                    FillEvent::Waited
                }
                FillAction::Load { deadline } => {
                    waiter = None;
                    let (loads, queued_at) = (&self.cache.loads, Instant::now());
                    let cost = cost.insert(loads.new_cost());
                    let found =
                        loads.load_at_cost(route, key, priority, deadline, cost.clone()).await;
                    waits.query = cost.query_time();
                    waits.queue = queued_at.elapsed().saturating_sub(waits.query);
                    FillEvent::Loaded(found)
                }
                FillAction::WaitForExpiry => {
                    // Other loads must not wait as long.
                    cost = None;
                    Box::pin(self.wait_for_expiry(route, key)).await;
                    FillEvent::Waited
                }
                FillAction::Settle(lease, settlement) => {
                    let settled = self.leases.settle(route, key, lease, settlement).await;
                    FillEvent::Settled(settled.inspect_err(|it| self.cache.report_refusal(it)).ok())
                }
                FillAction::Finish(mut result) => {
                    result.waits = waits;
                    return result;
                }
            };
        }
    }

    async fn acquire(&self, FillPolicy { route, key, .. }: &FillPolicy) -> Option<Claim> {
        let claim = self.leases.acquire(route, key, self.leases.lease_life()).await;
        claim.inspect_err(|failure| self.cache.report_refusal(failure)).ok()
    }

    /// A client may have set the value, and chosen how long it should last.
    async fn wait_for_expiry(&self, route: &Route, key: &[u8]) {
        let redis = self.redis.in_db(route.config.db);
        let deadline = Instant::now() + self.leases.longest_refresh_window();
        while let Ok(Value::Integer(left @ 0..)) = redis.call(&[b"PTTL", key]).await
            && let Some(rest) = Duration::from_millis(left.unsigned_abs()).checked_sub(LAST_MOMENT)
            && Instant::now() < deadline
        {
            tokio::time::sleep(rest.min(LAST_MOMENT)).await;
        }
    }
}
