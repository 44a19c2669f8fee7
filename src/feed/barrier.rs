//! Strict reads: waits until this sidecar has applied every commit made before a request came.
//!
//! Invariant: a probe serves only those who arrived before it was sent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use super::Feed;
use crate::cache::{Budget, Coverage};
use crate::postgres::{
    Connection, Database, Error, LONGEST_IDLE, Method, Purpose, STRICT_AGE, WAL_PAGE,
};
use crate::route::RouteId;

const PROBES_PER_SECOND: u32 = 2000;
const NUDGE_AFTER: Duration = Duration::from_millis(2);
/// After this, asking Postgres is quicker than waiting for the feed.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const REST_AFTER_FAILURE: Duration = Duration::from_millis(200);
const NO_ERA: u64 = u64::MAX;

/// The outcome of one probe.
#[derive(Clone, Copy)]
pub struct Passage {
    /// It holds for requests that arrived before this.
    pub probed_at: Instant,
    pub caught_up: bool,
}

type Round = Arc<SetOnce<Passage>>;

pub struct Barrier {
    /// Those who wait for the next probe.
    boarding: Mutex<Option<Round>>,
    /// Rounds whose position has yet to be applied, oldest first.
    waiting: Mutex<VecDeque<(u64, Instant, Round)>>,
    wanted: Notify,
    applied: AtomicU64,
    /// The era of Redis in which `applied` holds.
    era: AtomicU64,
}

impl Barrier {
    pub fn new() -> Self {
        let (boarding, waiting, wanted, applied) = Default::default();
        Self { boarding, waiting, wanted, applied, era: AtomicU64::new(NO_ERA) }
    }

    pub fn withdraw(&self) {
        self.era.store(NO_ERA, SeqCst);
        self.applied.store(0, SeqCst);
    }

    pub fn advance(&self, position: u64, era: u64) {
        self.applied.store(position, SeqCst);
        self.era.store(era, SeqCst);
        self.release();
    }

    fn release(&self) {
        let (mut waiting, applied) = (self.waiting.lock(), self.applied.load(SeqCst));
        let is_over = |(position, at, _): &mut (u64, Instant, Round)| {
            *position <= applied || at.elapsed() > LONGEST_WAIT
        };
        while let Some((position, probed_at, round)) = waiting.pop_front_if(is_over) {
            round.set(Passage { probed_at, caught_up: position <= applied }).ok();
        }
    }
}

impl Feed {
    /// Whether what Redis holds for the route reflects every position that has been applied.
    #[inline]
    pub fn vouches_for(&self, route: RouteId) -> bool {
        self.cache.routes[route].coverage() == Coverage::Live
            && self.barrier.era.load(SeqCst) == self.topology.era()
    }

    /// Whether, after a short wait, everything committed before the call has been invalidated.
    pub async fn has_caught_up(&self) -> bool {
        if self.method == Some(Method::Logical) {
            return self.pass().await.caught_up;
        }
        tokio::time::sleep(LONGEST_WAIT).await;
        self.standing().lag.is_some_and(|lag| lag < LONGEST_WAIT)
    }

    pub async fn pass(&self) -> Passage {
        let round = self.barrier.boarding.lock().get_or_insert_default().clone();
        self.barrier.wanted.notify_one();
        let late = || Passage { probed_at: Instant::now(), caught_up: false };
        tokio::time::timeout(LONGEST_WAIT * 2, round.wait())
            .await
            .map_or_else(|_| late(), |passage| *passage)
    }
}

pub async fn keep_probing(feed: Arc<Feed>, database: Arc<Database>) {
    let mut prober = Prober { feed: &feed, database: &database, connection: None, nudged_past: 0 };
    let (barrier, mut budget) = (&feed.barrier, Budget::new(PROBES_PER_SECOND, Instant::now()));
    loop {
        if barrier.waiting.lock().is_empty() {
            if tokio::time::timeout(LONGEST_IDLE, barrier.wanted.notified()).await.is_err() {
                prober.disconnect();
                continue;
            }
        } else {
            tokio::time::timeout(NUDGE_AFTER, barrier.wanted.notified()).await.ok();
        }
        let delay = budget.delay(Instant::now(), true);
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let round = barrier.boarding.lock().take();
        let probed_at = Instant::now();
        if round.is_some() {
            budget.spend(probed_at);
        }
        if let Err(error) = prober.step(round.clone(), probed_at).await {
            tracing::debug!("a strict read's probe failed: {error}");
            prober.connection = None;
            round.map(|round| round.set(Passage { probed_at, caught_up: false }));
            tokio::time::sleep(REST_AFTER_FAILURE).await;
        }
        barrier.release();
    }
}

struct Prober<'a> {
    feed: &'a Feed,
    database: &'a Database,
    /// With its server's timeline.
    connection: Option<(Connection, Option<u32>)>,
    nudged_past: u64,
}

impl Prober<'_> {
    fn disconnect(&mut self) {
        self.connection.take().map(|(connection, _)| tokio::task::spawn_local(connection.close()));
    }

    async fn step(&mut self, round: Option<Round>, probed_at: Instant) -> Result<(), Error> {
        let whereabouts = &self.database.whereabouts;
        whereabouts.is_in_use.store(true, SeqCst);
        if let Some((connection, _)) = &self.connection {
            self.database.confirm_server(STRICT_AGE).await?;
            if connection.generation != whereabouts.generation() {
                self.disconnect();
            }
        }
        let (connection, timeline) = match &mut self.connection {
            Some(connected) => connected,
            empty => {
                let mut connection = self.database.connect(Purpose::Control).await?;
                let timeline = connection.timeline().await?;
                empty.insert((connection, timeline))
            }
        };
        let barrier = &self.feed.barrier;
        if let Some(round) = round {
            self.feed.cache.metrics.strict_probes.add(1);
            let position = connection.flushed_position().await?;
            let is_followed = {
                let view = self.feed.view.lock();
                match &view.server {
                    Some((id, _)) => *id == connection.identity.id,
                    None => timeline.is_some() && view.timeline() == *timeline,
                }
            };
            if !is_followed {
                return Err(Error::unfit("the feed follows another server"));
            }
            barrier.waiting.lock().push_back((position, probed_at, round));
            barrier.release();
        }
        let oldest =
            barrier.waiting.lock().front().map(|(position, at, _)| (*position, at.elapsed()));
        if let Some((position, waited)) = oldest
            && position % WAL_PAGE == 0
            && position > self.nudged_past
            && waited >= NUDGE_AFTER
        {
            self.nudged_past = position;
            connection.nudge(&self.database.names).await?;
        }
        Ok(())
    }
}
