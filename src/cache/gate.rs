//! The one way to a load: a bounded queue for each route, served in turn within the budget.
//!
//! Invariant: routes take turns, and none holds every connection, so a slow or flooded route
//! cannot starve another. Routes that are failing hold half of them at most, all together.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::Cache;
use super::breaker::Breaker;
use super::budget::Budget;
use crate::config::Config;
use crate::postgres::Plan;
use crate::route::{Param, RouteId};

const FIRST_BATCH: usize = 32;
const LARGEST_BATCH: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Lane {
    Normal,
    /// For keys that probably do not exist: served only when nothing else waits.
    Low,
}

impl Lane {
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

pub type Loaded = Result<Option<Bytes>, Refusal>;

pub struct Job {
    pub plan: Arc<Plan>,
    pub params: Vec<Param>,
    /// The most keys that it may share a query with, itself included.
    pub company: usize,
    /// Starting later than this would leave too little time to be of use.
    start_by: Instant,
    pub reply: oneshot::Sender<Loaded>,
}

pub struct Work {
    pub route: RouteId,
    pub lane: Lane,
    pub jobs: Vec<Job>,
}

/// How a query went, as far as the gate cares.
pub enum Report {
    Done {
        was_heavy: bool,
    },
    /// Some key in it is at fault; each half is tried again by itself.
    Split(Vec<Job>),
    Failed(Arc<str>),
}

struct Queue {
    lanes: [VecDeque<Job>; 2],
    running: usize,
    batch: usize,
    breaker: Breaker,
}

struct State {
    queues: Vec<Queue>,
    turn: usize,
    budget: Budget,
    low_lane_running: bool,
    /// The most connections that routes which are failing may use between them.
    failing_share: usize,
}

pub struct Gate {
    state: Mutex<State>,
    arrivals: Notify,
    /// The most connections that one route may use.
    share: usize,
    pub(super) timeout: Duration,
}

impl Gate {
    pub(super) fn new(config: &Config) -> Self {
        let (connections, rate, timeout) = (config.postgres.as_ref())
            .map_or((1, 1, Duration::ZERO), |it| {
                (it.max_connections, it.max_queries_per_second, it.timeout)
            });
        let has_rivals = config.routes.iter().filter(|route| route.has_sql()).count() > 1;
        let queue = |_| Queue {
            lanes: Default::default(),
            running: 0,
            batch: FIRST_BATCH,
            breaker: Breaker::CLOSED,
        };
        let queues = config.routes.iter().map(queue).collect();
        Self {
            state: Mutex::new(State {
                queues,
                turn: 0,
                budget: Budget::new(rate, Instant::now()),
                low_lane_running: false,
                failing_share: if has_rivals { connections.div_ceil(2) } else { connections },
            }),
            arrivals: Notify::new(),
            share: (connections - usize::from(has_rivals)).max(1),
            timeout,
        }
    }

    pub fn is_open(&self, route: RouteId) -> bool {
        self.state.lock().queues[route].breaker.is_open()
    }

    pub fn queued(&self, route: RouteId) -> usize {
        self.state.lock().queues[route].lanes.iter().map(VecDeque::len).sum()
    }

    fn enqueue(&self, route: RouteId, lane: Lane, job: Job) -> Result<(), Refusal> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        let queue = &mut state.queues[route];
        queue.breaker.admit(now).map_err(|cause| breaker_open(&cause))?;
        let jobs = &mut queue.lanes[lane as usize];
        shed_overdue(jobs, now);
        if jobs.len() >= lane.capacity() {
            return Err(Refusal::Shed("the queue for Postgres is full".into()));
        }
        jobs.push_back(job);
        Ok(())
    }

    /// Waits for the next query that the budget allows.
    pub(super) async fn take(&self) -> Work {
        loop {
            let next = self.state.lock().next(self.share, Instant::now());
            match next {
                Ok(work) => {
                    // There may be more than this one connection can take.
                    self.arrivals.notify_one();
                    return work;
                }
                Err(Some(delay)) => {
                    drop(tokio::time::timeout(delay, self.arrivals.notified()).await)
                }
                Err(None) => self.arrivals.notified().await,
            }
        }
    }

    /// Returns whether the route's breaker opened or closed.
    pub(super) fn finish(&self, route: RouteId, lane: Lane, size: usize, report: Report) -> bool {
        let mut state = self.state.lock();
        state.low_lane_running &= lane != Lane::Low;
        let queue = &mut state.queues[route];
        let was_open = queue.breaker.is_open();
        queue.running -= 1;
        match report {
            Report::Done { was_heavy } => {
                queue.batch = if was_heavy {
                    size.div_ceil(2)
                } else {
                    queue.batch.max(size * 2).min(LARGEST_BATCH)
                };
                queue.breaker = Breaker::CLOSED;
            }
            Report::Split(jobs) => {
                let halved =
                    jobs.into_iter().rev().map(|job| Job { company: size.div_ceil(2), ..job });
                halved.for_each(|job| queue.lanes[lane as usize].push_front(job));
            }
            Report::Failed(cause) => {
                queue.batch = queue.batch.min(size.div_ceil(4));
                queue.breaker.fail(cause.clone(), Instant::now());
                if queue.breaker.is_open() {
                    for job in queue.lanes.iter_mut().flat_map(|jobs| jobs.drain(..)) {
                        job.reply.send(Err(breaker_open(&cause))).ok();
                    }
                }
            }
        }
        was_open != queue.breaker.is_open()
    }
}

impl State {
    /// The next query; or how long until the budget allows one, if any waits.
    fn next(&mut self, share: usize, now: Instant) -> Result<Work, Option<Duration>> {
        self.queues
            .iter_mut()
            .flat_map(|queue| &mut queue.lanes)
            .for_each(|jobs| shed_overdue(jobs, now));
        let routes = (1..=self.queues.len()).map(|step| (self.turn + step) % self.queues.len());
        let lanes =
            [Lane::Normal, Lane::Low].into_iter().take(if self.low_lane_running { 1 } else { 2 });
        let mut candidates = lanes.flat_map(|lane| routes.clone().map(move |route| (route, lane)));
        let failing = self.queues.iter().filter(|queue| queue.breaker.is_failing());
        let failing_have_room =
            failing.map(|queue| queue.running).sum::<usize>() < self.failing_share;
        let is_ready = |(route, lane): &(RouteId, Lane)| {
            let queue = &self.queues[*route];
            queue.running < share
                && (failing_have_room || !queue.breaker.is_failing())
                && !queue.lanes[*lane as usize].is_empty()
        };
        let (route, lane) = candidates.find(is_ready).ok_or(None)?;
        let delay = self.budget.delay(now, lane == Lane::Low);
        if !delay.is_zero() {
            return Err(Some(delay));
        }
        self.budget.spend(now);
        self.turn = route;
        self.low_lane_running |= lane == Lane::Low;
        let queue = &mut self.queues[route];
        queue.running += 1;
        let jobs = &mut queue.lanes[lane as usize];
        let same_plan = jobs
            .iter()
            .take(queue.batch.min(jobs[0].company))
            .take_while(|job| Arc::ptr_eq(&job.plan, &jobs[0].plan));
        Ok(Work { route, lane, jobs: jobs.drain(..same_plan.count()).collect() })
    }
}

fn shed_overdue(jobs: &mut VecDeque<Job>, now: Instant) {
    while let Some(job) = jobs.pop_front_if(|job| job.start_by < now) {
        job.reply.send(Err(Refusal::Shed("the query budget for Postgres is used up".into()))).ok();
    }
}

fn breaker_open(cause: &str) -> Refusal {
    Refusal::Shed(format!("the circuit breaker is open, because {cause}").into())
}

impl Cache {
    /// A canonical key's value in Postgres, by `deadline`.
    pub async fn load(&self, route: RouteId, key: &[u8], lane: Lane, deadline: Instant) -> Loaded {
        let gate = &self.gate;
        let plan = self.routes[route].plan().map_err(Refusal::Failed)?;
        let params = plan
            .codec
            .params(key)
            .map_err(|invalid| Refusal::Failed(invalid.to_string().into()))?;
        let (reply, loaded) = oneshot::channel();
        let company = if plan.batches { LARGEST_BATCH } else { 1 };
        let job = Job { plan, params, company, start_by: deadline - gate.timeout / 10, reply };
        let loading = async {
            gate.enqueue(route, lane, job)?;
            // Lets the other misses of this wake-up join the queue, so that they share a query.
            tokio::task::yield_now().await;
            gate.arrivals.notify_one();
            match tokio::time::timeout_at(deadline.into(), loaded).await {
                Ok(Ok(loaded)) => loaded,
                _ => Err(Refusal::Failed(
                    format!(
                        "Postgres gave no answer within {}",
                        humantime::format_duration(gate.timeout)
                    )
                    .into(),
                )),
            }
        };
        let loaded = loading.await;
        self.metrics.routes[route]
            .loads_shed
            .add(usize::from(matches!(loaded, Err(Refusal::Shed(_)))));
        loaded
    }
}
