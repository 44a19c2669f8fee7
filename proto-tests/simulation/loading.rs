//! One sidecar's loads. Invariant: it only carries out what the real `FillPolicy` and
//! `LoadScheduler` decide, and checks their deadlines and their budget.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use snowshed::cache::{
    Claim, FillAction, FillEvent, FillPolicy, Job, LEASE_MARGIN, LoadResult, LoadScheduler, Loaded,
    NextQuery, Priority, QueryOutcome, Refusal, Route,
};
use tokio::sync::{Notify, oneshot};
use tokio::time::{timeout, timeout_at};

use crate::clock::milliseconds;
use crate::postgres_model::{ROWS, Row};
use crate::redis_model::RedisModel;
use crate::sidecar::Sidecar;
use crate::world::{LOAD_TIMEOUT, QUERIES_PER_SECOND};

/// A row, and who waits for it.
type Waiter = (usize, oneshot::Sender<Loaded>);

pub struct Loader {
    pub sidecar: Rc<Sidecar>,
    scheduler: RefCell<LoadScheduler<Waiter>>,
    arrivals: Notify,
    /// When the queries so far would have been made, at exactly the budget's rate.
    paid_at: Cell<Instant>,
}

impl Loader {
    pub fn start(sidecar: &Rc<Sidecar>) -> Rc<Self> {
        let (config, now) = (&sidecar.world.settings.config, sidecar.now());
        let scheduler = RefCell::new(LoadScheduler::new(config, now));
        let loader = Rc::new(Self {
            sidecar: sidecar.clone(),
            scheduler,
            arrivals: Notify::new(),
            paid_at: Cell::new(now),
        });
        for _ in 0..sidecar.world.settings.database.settings.limits.max_connections {
            sidecar.world.spawn(loader.clone().keep_querying());
        }
        loader
    }

    pub async fn load(
        self: Rc<Self>,
        route: Arc<Route>,
        row: usize,
        fills: bool,
        priority: Priority,
    ) -> LoadResult {
        let policy = self.policy(route, row);
        let claim = if fills { self.acquire(&policy.key).await } else { None };
        self.run(policy, row, claim, priority).await
    }

    pub async fn refresh(self: Rc<Self>, route: Arc<Route>, row: usize) {
        let (policy, token) = (self.policy(route, row), self.token());
        let acquire = |redis: &mut RedisModel, now| {
            redis.acquire_for_refresh(
                &policy.key,
                token,
                LOAD_TIMEOUT + LEASE_MARGIN,
                Duration::from_hours(1),
                now,
            )
        };
        if let Ok(Some(lease)) = self.sidecar.redis(acquire).await {
            self.run(policy, row, Some(Claim::Granted(lease)), Priority::Normal).await;
        }
    }

    fn policy(&self, route: Arc<Route>, row: usize) -> FillPolicy {
        let Sidecar { world, cache, .. } = &*self.sidecar;
        let key = world.settings.key(&route, row).clone();
        FillPolicy::new(route, key, &cache.local, LOAD_TIMEOUT, world.clock.now())
    }

    async fn run(
        &self,
        mut policy: FillPolicy,
        row: usize,
        claim: Option<Claim>,
        priority: Priority,
    ) -> LoadResult {
        let (sidecar, key, mut event) =
            (&self.sidecar, policy.key.clone(), FillEvent::Claimed(claim));
        let deadline = sidecar.now() + LOAD_TIMEOUT;
        loop {
            event = match policy.handle(event, &sidecar.cache.local, sidecar.now()) {
                FillAction::Acquire => FillEvent::Claimed(self.acquire(&key).await),
                FillAction::Wait(pause) => {
                    sidecar.world.ensure(sidecar.now() < deadline, || {
                        format!("a load of {key:?} waits past its deadline")
                    });
                    sidecar.sleep(pause).await;
                    FillEvent::Waited
                }
                FillAction::Load { deadline } => {
                    FillEvent::Loaded(self.query(&policy.route, row, priority, deadline).await)
                }
                FillAction::WaitForExpiry => {
                    sidecar.sleep(milliseconds(0..300)).await;
                    FillEvent::Waited
                }
                FillAction::Settle(lease, settlement) => {
                    let settle = |redis: &mut RedisModel, now| {
                        let settled = redis.settle(&key, lease, settlement, now);
                        sidecar.log(|| {
                            format!(
                                "settles {key:?}: {settled:?}, leaving {:?}",
                                redis.values.get(&key, now)
                            )
                        });
                        settled
                    };
                    FillEvent::Settled(sidecar.redis(settle).await.ok())
                }
                FillAction::Finish(result) => return result,
            };
        }
    }

    fn token(&self) -> Bytes {
        Bytes::copy_from_slice(&self.sidecar.world.issue().to_be_bytes())
    }

    async fn acquire(&self, key: &Bytes) -> Option<Claim> {
        self.sidecar
            .redis(|redis, now| redis.acquire(key, self.token(), LOAD_TIMEOUT + LEASE_MARGIN, now))
            .await
            .ok()
    }

    async fn query(
        &self,
        route: &Route,
        row: usize,
        priority: Priority,
        deadline: Instant,
    ) -> Loaded {
        let (reply, loaded) = oneshot::channel();
        let job = Job {
            waiter: (row, reply),
            plan: Some(0),
            largest_batch: 8,
            start_by: deadline - LOAD_TIMEOUT / 10,
        };
        self.schedule(|scheduler, now| scheduler.enqueue(route.id, priority, job, now));
        self.arrivals.notify_one();
        match self.sidecar.wait(timeout_at(deadline.into(), loaded)).await {
            Ok(Ok(loaded)) => loaded,
            _ => Err(Refusal::Failed("too late".into())),
        }
    }

    async fn keep_querying(self: Rc<Self>) {
        let (sidecar, world) = (&self.sidecar, &self.sidecar.world);
        loop {
            let query = match self.schedule(LoadScheduler::next) {
                NextQuery::Run(query) => query,
                NextQuery::Admit(_) => unreachable!("every job has a plan"),
                NextQuery::Wait(delay) => {
                    sidecar.wait(timeout(delay, self.arrivals.notified())).await.ok();
                    continue;
                }
                NextQuery::Idle => {
                    sidecar.wait(self.arrivals.notified()).await;
                    continue;
                }
            };
            self.arrivals.notify_one();
            self.check_budget();
            let table = self.read_table().await;
            let rows: Vec<_> = query.jobs.iter().map(|job| table[job.waiter.0].value()).collect();
            let has_failed = !world.is_calm.get() && fastrand::u8(..100) == 0;
            for (job, value) in query.jobs.into_iter().zip(rows) {
                job.waiter
                    .1
                    .send(if has_failed {
                        Err(Refusal::Failed("simulated".into()))
                    } else {
                        Ok(value)
                    })
                    .ok();
            }
            let outcome = if has_failed {
                QueryOutcome::Failed("simulated".into())
            } else {
                QueryOutcome::Done { bytes: 0, was_slow: false }
            };
            self.schedule(|scheduler, now| scheduler.finish(query.slot, outcome, now));
        }
    }

    /// As `ReplicaPool` does it: from the replica, if that has come as far as the primary had.
    async fn read_table(&self) -> [Row; ROWS] {
        let (sidecar, world) = (&self.sidecar, &self.sidecar.world);
        if let Some(replica) = &world.replica {
            let needed = sidecar.postgres(|postgres| postgres.position()).await;
            let read = |_: &mut _| {
                Some(replica.borrow()).filter(|it| it.replayed >= needed).map(|it| it.rows)
            };
            if let Some(rows) = sidecar.postgres(read).await {
                world.counts.borrow_mut().replica_loads += 1;
                return rows;
            }
        }
        sidecar.postgres(|postgres| postgres.rows).await
    }

    /// Queries may run a tenth of a second ahead of the rate.
    fn check_budget(&self) {
        let now = self.sidecar.now();
        let is_within = self.paid_at.get() <= now + Duration::from_millis(101);
        self.sidecar.world.ensure(is_within, || "the query budget is exceeded".into());
        self.paid_at.update(|at| at.max(now) + Duration::from_secs(1) / QUERIES_PER_SECOND);
    }

    fn schedule<T>(&self, step: impl FnOnce(&mut LoadScheduler<Waiter>, Instant) -> T) -> T {
        let mut scheduler = self.scheduler.borrow_mut();
        let outcome = step(&mut scheduler, self.sidecar.now());
        for ((_, reply), refusal) in scheduler.take_refused() {
            reply.send(Err(refusal)).ok();
        }
        outcome
    }
}
