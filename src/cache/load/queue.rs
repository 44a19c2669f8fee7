//! The scheduler, shared between the threads that miss and the tasks that query.
//!
//! Invariant: every load goes through it, and is answered by its deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::load_cost::{LoadCost, LoadsInFlight};
use super::scheduler::{
    Job, LARGEST_BATCH, LoadScheduler, NextQuery, Priority, Query, QueryOutcome, QuerySlot,
    Refusal, Usage,
};
use crate::cache::routes::route::Route;
use crate::cache::routes::table::RouteTable;
use crate::config::{Config, LoadLimits};
use crate::key::Param;
use crate::postgres::LoadQuery;

/// A key's value in Postgres, if it has one.
pub type Loaded = Result<Option<Bytes>, Refusal>;

pub struct LoadRequest {
    pub route: Arc<Route>,
    /// None for a query that the application makes.
    pub query: Option<Arc<LoadQuery>>,
    pub params: Vec<Param>,
    pub cost: Arc<LoadCost>,
    pub reply: oneshot::Sender<Loaded>,
}

pub struct LoadQueue {
    scheduler: Mutex<LoadScheduler<LoadRequest>>,
    in_flight: Arc<LoadsInFlight>,
    /// Says that the budget has begun to hold loads back, or has other settings.
    pub shortage: Notify,
    pub timeout: Duration,
}

impl LoadQueue {
    pub fn new(config: &Config) -> Self {
        Self {
            scheduler: Mutex::new(LoadScheduler::new(config, Instant::now())),
            in_flight: Arc::default(),
            shortage: Notify::new(),
            timeout: config.postgres.as_ref().map_or(Duration::ZERO, |it| it.timeout),
        }
    }

    pub fn configure(&self, config: &Config, routes: &RouteTable) {
        self.schedule(|scheduler, now| {
            scheduler.configure(config, now);
            scheduler.keep_routes(|route| routes.get(route).is_some());
        });
        self.in_flight.news.notify_one();
        self.shortage.notify_one();
    }

    pub fn limits(&self) -> LoadLimits {
        self.scheduler.lock().limits
    }

    pub fn set_rate(&self, per_second: f64) {
        self.schedule(|scheduler, now| scheduler.set_rate(per_second, now));
        self.in_flight.news.notify_one();
    }

    pub fn take_usage(&self) -> Usage {
        self.scheduler.lock().take_usage()
    }

    pub fn new_cost(&self) -> Arc<LoadCost> {
        LoadCost::new(&self.in_flight)
    }

    pub fn is_breaker_open(&self, route: &Route) -> bool {
        self.scheduler.lock().is_breaker_open(route.id)
    }

    pub fn queued(&self, route: &Route) -> usize {
        self.scheduler.lock().queued(route.id)
    }

    /// `key` must be in the spelling that is stored.
    pub async fn load(
        &self,
        route: &Arc<Route>,
        key: &[u8],
        priority: Priority,
        deadline: Instant,
    ) -> Loaded {
        self.load_at_cost(route, key, priority, deadline, self.new_cost()).await
    }

    /// For a caller who holds the value for a while, and keeps `cost` as long.
    pub async fn load_at_cost(
        &self,
        route: &Arc<Route>,
        key: &[u8],
        priority: Priority,
        deadline: Instant,
        cost: Arc<LoadCost>,
    ) -> Loaded {
        let plan = route.plan().map_err(Refusal::Failed)?;
        let readings = plan
            .codec
            .readings(key)
            .map_err(|invalid| Refusal::Failed(invalid.to_string().into()))?;
        let query = plan
            .load
            .as_ref()
            .or(plan.row_check.as_ref())
            .cloned()
            .ok_or(Refusal::Failed("the route has no SQL".into()))?;
        let mut found = None;
        for params in readings {
            let loaded = self
                .submit(route, Some(query.clone()), params, priority, deadline, cost.clone())
                .await?;
            if loaded.is_some() && std::mem::replace(&mut found, loaded).is_some() {
                return Err(Refusal::Failed("several rows have this key, as a part holds the text that follows it; choose another separator".into()));
            }
        }
        Ok(found)
    }

    /// Waits until the budget has room for a query that the application will make, if the user
    /// has asked for a budget.
    pub async fn admit(&self, route: &Arc<Route>, priority: Priority) -> Result<(), Refusal> {
        if !self.limits().is_budget_chosen {
            route.metrics.queries.add(1);
        } else if !self.admit_at_once(route, priority) {
            let deadline = Instant::now() + self.timeout;
            self.submit(route, None, Vec::new(), priority, deadline, self.new_cost()).await?;
            route.metrics.queries.add(1);
        }
        Ok(())
    }

    pub fn admit_at_once(&self, route: &Route, priority: Priority) -> bool {
        let is_admitted = self.scheduler.lock().admit_at_once(priority, Instant::now());
        route.metrics.queries.add(usize::from(is_admitted));
        is_admitted
    }

    async fn submit(
        &self,
        route: &Arc<Route>,
        query: Option<Arc<LoadQuery>>,
        params: Vec<Param>,
        priority: Priority,
        deadline: Instant,
        cost: Arc<LoadCost>,
    ) -> Loaded {
        let (reply, loaded) = oneshot::channel();
        let batches = query.as_ref().is_some_and(|query| query.batches);
        let job = Job {
            plan: query.as_ref().map(|query| Arc::as_ptr(query).addr()),
            largest_batch: if batches { LARGEST_BATCH } else { 1 },
            start_by: deadline - self.timeout / 10,
            waiter: LoadRequest { route: route.clone(), query, params, cost, reply },
        };
        self.schedule(|scheduler, now| scheduler.enqueue(route.id, priority, job, now));
        // Lets the other misses of this wake-up join the queue, so that they share a query.
        tokio::task::yield_now().await;
        self.in_flight.news.notify_one();
        let loaded = match tokio::time::timeout_at(deadline.into(), loaded).await {
            Ok(Ok(loaded)) => loaded,
            _ => Err(Refusal::Failed(
                format!(
                    "Postgres gave no answer within {}",
                    humantime::format_duration(self.timeout)
                )
                .into(),
            )),
        };
        route.metrics.loads_shed.add(usize::from(matches!(loaded, Err(Refusal::Shed(_)))));
        loaded
    }

    /// Waits for the next query that the budget allows.
    pub async fn take(&self) -> Query<LoadRequest> {
        loop {
            match self.schedule(LoadScheduler::next) {
                NextQuery::Run(query) => return query,
                NextQuery::Admit(request) => drop(request.reply.send(Ok(None))),
                NextQuery::Wait(delay) => {
                    drop(tokio::time::timeout(delay, self.in_flight.news.notified()).await)
                }
                NextQuery::Idle => self.in_flight.news.notified().await,
            }
        }
    }

    /// Gives whether the route's breaker is open, if that has just changed.
    pub fn finish(&self, slot: QuerySlot, outcome: QueryOutcome<LoadRequest>) -> Option<bool> {
        self.in_flight.news.notify_one();
        self.schedule(|scheduler, now| {
            let (route, was_open) = (slot.route, scheduler.is_breaker_open(slot.route));
            scheduler.finish(slot, outcome, now);
            Some(scheduler.is_breaker_open(route)).filter(|is_open| *is_open != was_open)
        })
    }

    fn schedule<T>(&self, step: impl FnOnce(&mut LoadScheduler<LoadRequest>, Instant) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        scheduler.is_memory_full = self.in_flight.is_full();
        let was_short = scheduler.is_short();
        let outcome = step(&mut scheduler, Instant::now());
        if scheduler.is_short() && !was_short {
            self.shortage.notify_one();
        }
        for (request, refusal) in scheduler.take_refused() {
            request.reply.send(Err(refusal)).ok();
        }
        outcome
    }
}
