//! Decides which queued loads go to Postgres next. It does no I/O and reads no clock.
//!
//! Invariant: queries stay within the budget. Routes take turns and none holds every connection,
//! so a slow or flooded route cannot starve another. Failing routes hold half at most, together.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::breaker::Breaker;
use super::budget::Budget;
use crate::config::{Config, LoadLimits, RouteId};

const FIRST_BATCH: usize = 32;
pub const LARGEST_BATCH: usize = 256;
/// What a query should return at most, by the size of its route's last rows.
const BATCH_BYTES: usize = 4 << 20;
const LARGE_ROW: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Normal,
    /// For keys that probably do not exist: served only when nothing else waits.
    Low,
}

impl Priority {
    fn capacity(self) -> usize {
        [16_384, 1024][self as usize]
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// No query was made.
    #[error("{0}")]
    Shed(Arc<str>),
    #[error("{0}")]
    Failed(Arc<str>),
}

pub struct Job<T> {
    pub waiter: T,
    /// Only jobs with the same plan share a query. With none, the application makes the query, so
    /// it needs the budget and no connection.
    pub plan: Option<usize>,
    /// The most keys that its query may have.
    pub largest_batch: usize,
    /// Starting later than this would leave too little time to be of use.
    pub start_by: Instant,
}

/// The jobs of one query.
pub struct Query<T> {
    pub slot: QuerySlot,
    pub jobs: Vec<Job<T>>,
}

/// A query's hold on a connection, which `finish` gives back.
pub struct QuerySlot {
    pub route: RouteId,
    priority: Priority,
    size: usize,
}

pub enum NextQuery<T> {
    Run(Query<T>),
    /// The application may make its own.
    Admit(T),
    /// The budget allows none for this long.
    Wait(Duration),
    Idle,
}

pub enum QueryOutcome<T> {
    Done {
        bytes: usize,
        was_slow: bool,
    },
    /// Some key in it is at fault, so each half is tried again by itself.
    Split(Vec<Job<T>>),
    Failed(Arc<str>),
}

struct Queue<T> {
    by_priority: [VecDeque<Job<T>>; 2],
    running: usize,
    batch: usize,
    has_large_rows: bool,
    breaker: Breaker,
}

/// What the budget has seen since it was last asked.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub queries: u32,
    /// Whether it has held one back.
    pub was_short: bool,
}

pub struct LoadScheduler<T> {
    queues: BTreeMap<RouteId, Queue<T>>,
    last_served: Option<RouteId>,
    budget: Budget,
    is_low_running: bool,
    running: usize,
    pub limits: LoadLimits,
    /// Whether loaded values hold as much memory as they may.
    pub is_memory_full: bool,
    usage: Usage,
    /// The most connections that one route may use, and that failing routes may between them.
    share: usize,
    failing_share: usize,
    refused: Vec<(T, Refusal)>,
}

impl<T> LoadScheduler<T> {
    pub fn new(config: &Config, now: Instant) -> Self {
        let mut scheduler = Self {
            queues: BTreeMap::new(),
            last_served: None,
            budget: Budget::new(1, now),
            is_low_running: false,
            running: 0,
            limits: LoadLimits::default(),
            is_memory_full: false,
            usage: Usage::default(),
            share: 0,
            failing_share: 0,
            refused: Vec::new(),
        };
        scheduler.configure(config, now);
        scheduler
    }

    pub fn configure(&mut self, config: &Config, now: Instant) {
        let limits = config.postgres.as_ref().map_or(self.limits, |it| it.limits);
        let connections = limits.max_connections;
        let has_several_routes =
            config.routes.iter().filter(|route| route.kind.is_sql()).count() > 1;
        self.share = (connections - usize::from(has_several_routes)).max(1);
        self.failing_share = if has_several_routes { connections.div_ceil(2) } else { connections };
        let had_fleet_budget =
            std::mem::replace(&mut self.limits, limits).fleet_queries_per_second.is_some();
        if !had_fleet_budget || limits.fleet_queries_per_second.is_none() {
            self.set_rate(limits.fleet_queries_per_second.map_or(f64::MAX, f64::from), now);
        }
    }

    /// For this sidecar's share of the fleet's budget. Its own limit still holds.
    pub fn set_rate(&mut self, per_second: f64, now: Instant) {
        self.budget.set_rate(per_second.min(self.limits.max_queries_per_second.into()), now);
    }

    pub fn take_usage(&mut self) -> Usage {
        let is_waiting = self.next_route(Priority::Normal).is_some();
        let was_short = self.usage.was_short && is_waiting;
        std::mem::replace(&mut self.usage, Usage { queries: 0, was_short })
    }

    pub fn is_short(&self) -> bool {
        self.usage.was_short
    }

    /// Drops what is kept for the other routes, once they have no loads.
    pub fn keep_routes(&mut self, is_kept: impl Fn(RouteId) -> bool) {
        self.queues.retain(|route, queue| {
            is_kept(*route)
                || queue.running > 0
                || queue.by_priority.iter().any(|it| !it.is_empty())
        });
    }

    pub fn is_breaker_open(&self, route: RouteId) -> bool {
        self.queues.get(&route).is_some_and(|queue| queue.breaker.is_open())
    }

    pub fn queued(&self, route: RouteId) -> usize {
        self.queues.get(&route).map_or(0, |queue| queue.by_priority.iter().map(VecDeque::len).sum())
    }

    /// The jobs that the calls so far have turned away, which the caller must answer.
    pub fn take_refused(&mut self) -> Vec<(T, Refusal)> {
        std::mem::take(&mut self.refused)
    }

    pub fn enqueue(&mut self, route: RouteId, priority: Priority, job: Job<T>, now: Instant) {
        let queue = self.queues.entry(route).or_insert_with(|| Queue {
            by_priority: Default::default(),
            running: 0,
            batch: FIRST_BATCH,
            has_large_rows: false,
            breaker: Breaker::CLOSED,
        });
        if let Err(cause) = queue.breaker.admit(now) {
            return self.refused.push((job.waiter, breaker_open(&cause)));
        }
        let jobs = &mut queue.by_priority[priority as usize];
        shed_overdue(jobs, now, &mut self.refused);
        if jobs.len() >= priority.capacity() {
            return self
                .refused
                .push((job.waiter, Refusal::Shed("the queue for Postgres is full".into())));
        }
        jobs.push_back(job);
    }

    /// Spends the budget on a query of the application's, if nothing waits and there is room.
    pub fn admit_at_once(&mut self, priority: Priority, now: Instant) -> bool {
        let is_free = self.budget.delay(now, priority == Priority::Low).is_zero()
            && self.next_route(Priority::Normal).is_none();
        if is_free {
            self.budget.spend(now);
            self.usage.queries = self.usage.queries.saturating_add(1);
        }
        is_free
    }

    pub fn next(&mut self, now: Instant) -> NextQuery<T> {
        for jobs in self.queues.values_mut().flat_map(|queue| &mut queue.by_priority) {
            shed_overdue(jobs, now, &mut self.refused);
        }
        let low = || self.next_route(Priority::Low).filter(|_| !self.is_low_running);
        let Some((route, priority)) = self.next_route(Priority::Normal).or_else(low) else {
            return NextQuery::Idle;
        };
        let delay = self.budget.delay(now, priority == Priority::Low);
        if !delay.is_zero() {
            self.usage.was_short |= priority == Priority::Normal;
            return NextQuery::Wait(delay);
        }
        let Some(queue) = self.queues.get_mut(&route) else { return NextQuery::Idle };
        self.budget.spend(now);
        self.usage.queries = self.usage.queries.saturating_add(1);
        self.last_served = Some(route);
        let jobs = &mut queue.by_priority[priority as usize];
        if let Some(job) = jobs.pop_front_if(|job| job.plan.is_none()) {
            return NextQuery::Admit(job.waiter);
        }
        self.is_low_running |= priority == Priority::Low;
        self.running += 1;
        queue.running += 1;
        let most = queue.batch.min(jobs[0].largest_batch);
        let size = jobs.iter().take(most).take_while(|job| job.plan == jobs[0].plan).count();
        NextQuery::Run(Query {
            slot: QuerySlot { route, priority, size },
            jobs: jobs.drain(..size).collect(),
        })
    }

    pub fn finish(
        &mut self,
        QuerySlot { route, priority, size }: QuerySlot,
        outcome: QueryOutcome<T>,
        now: Instant,
    ) {
        self.is_low_running &= priority != Priority::Low;
        self.running -= 1;
        let Some(queue) = self.queues.get_mut(&route) else { return };
        queue.running -= 1;
        match outcome {
            QueryOutcome::Done { bytes, was_slow } => {
                let (row, grown) = (bytes / size, queue.batch.max(size * 2).min(LARGEST_BATCH));
                let fitting = (BATCH_BYTES / row.max(1)).max(1);
                queue.batch = fitting.min(if was_slow { size.div_ceil(2) } else { grown });
                queue.has_large_rows = row >= LARGE_ROW;
                queue.breaker = Breaker::CLOSED;
            }
            QueryOutcome::Split(jobs) => {
                let halved = jobs
                    .into_iter()
                    .rev()
                    .map(|job| Job { largest_batch: size.div_ceil(2), ..job });
                halved.for_each(|job| queue.by_priority[priority as usize].push_front(job));
            }
            QueryOutcome::Failed(cause) => {
                queue.batch = queue.batch.min(size.div_ceil(4));
                queue.breaker.fail(cause.clone(), now);
                if queue.breaker.is_open() {
                    let jobs = queue.by_priority.iter_mut().flat_map(|jobs| jobs.drain(..));
                    self.refused.extend(jobs.map(|job| (job.waiter, breaker_open(&cause))));
                }
            }
        }
    }

    /// The first route after the last one served that has a job, and room to run it.
    fn next_route(&self, priority: Priority) -> Option<(RouteId, Priority)> {
        let failing = self.queues.values().filter(|queue| queue.breaker.is_failing());
        let failing_have_room =
            failing.map(|queue| queue.running).sum::<usize>() < self.failing_share;
        let later = self.queues.range((self.last_served.map_or(Unbounded, Excluded), Unbounded));
        let (route, _) = later.chain(&self.queues).find(|(_, queue)| {
            let has_room = self.running < self.limits.max_connections
                && !(self.is_memory_full && queue.has_large_rows)
                && queue.running < self.share
                && (failing_have_room || !queue.breaker.is_failing());
            let next = queue.by_priority[priority as usize].front();
            next.is_some_and(|job| has_room || job.plan.is_none())
        })?;
        Some((*route, priority))
    }
}

fn shed_overdue<T>(jobs: &mut VecDeque<Job<T>>, now: Instant, refused: &mut Vec<(T, Refusal)>) {
    while let Some(job) = jobs.pop_front_if(|job| job.start_by < now) {
        refused
            .push((job.waiter, Refusal::Shed("the query budget for Postgres is used up".into())));
    }
}

fn breaker_open(cause: &str) -> Refusal {
    Refusal::Shed(format!("the circuit breaker is open, because {cause}").into())
}
