//! What one run's sidecars share: the servers, the network's delays, and the verdict.
//!
//! Invariant: the first broken promise is the one that is reported.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use snowshed::cache::Route;
use snowshed::config::{Config, RouteConfig, RouteId};
use snowshed::postgres::Database;
use tokio::sync::Notify;

use crate::clock::{Clock, milliseconds};
use crate::postgres_model::{PostgresModel, ROWS};
use crate::redis_model::RedisModel;
use crate::replica_model::ReplicaModel;
use crate::scripts::Scripts;

pub const QUERIES_PER_SECOND: u32 = 200;
pub const LOAD_TIMEOUT: Duration = Duration::from_secs(1);
pub const BUILD_TIMEOUT: Duration = Duration::from_secs(6);

/// The same for every run. Nothing is ever connected to.
pub struct Settings {
    pub config: Config,
    pub database: Arc<Database>,
    /// Each row's key on each route.
    keys: BTreeMap<RouteId, Vec<Bytes>>,
}

impl Settings {
    pub fn new() -> Rc<Self> {
        Self::usual("")
    }

    pub fn with_replica() -> Rc<Self> {
        Self::usual("replicas = ['postgres://app@127.0.0.2/shop']")
    }

    fn usual(replicas: &str) -> Rc<Self> {
        let text = format!(
            "memory = '1MiB'
             [postgres]
             url = 'postgres://app@127.0.0.1/shop'
             changes = 'logical'
             {replicas}
             max_connections = 3
             max_queries_per_second = {QUERIES_PER_SECOND}
             timeout = '{LOAD_TIMEOUT:?}'
             [[route]]
             key = 's:{{id}}'
             table = 't'
             consistency = 'strict'
             [[route]]
             key = 'e:{{id}}'
             params.id = {{ min = 0 }}
             table = 't'
             [[route]]
             key = 'strict-built:{{id}}'
             loader = 'client'
             table = 't'
             build_timeout = '{BUILD_TIMEOUT:?}'
             consistency = 'strict'
             [[route]]
             key = 'built:{{id}}'
             loader = 'client'
             table = 't'
             build_timeout = '{BUILD_TIMEOUT:?}'"
        );
        Self::of(&text)
    }

    pub fn of(text: &str) -> Rc<Self> {
        let config = Config::parse(None, text, Default::default()).unwrap();
        let database =
            Arc::new(Database::new(config.postgres.as_ref().unwrap(), "snowshed").unwrap());
        let keys_of = |route: &RouteConfig| {
            (0..ROWS).map(|row| route.key.sample(&row.to_string()).into()).collect()
        };
        let keys = RouteId::sequence().zip(config.routes.iter().map(keys_of)).collect();
        Rc::new(Self { config, database, keys })
    }

    pub fn key(&self, route: &Route, row: usize) -> &Bytes {
        &self.keys[&route.id][row]
    }

    /// Keys that match the route, and are the application's own.
    pub fn neighbours(&self, route: &Route) -> Vec<Bytes> {
        ["7:visits", "7:lock", "ann:session"]
            .map(|rest| route.config.key.sample(rest).into())
            .into()
    }
}

/// A value that the application has built.
pub struct Fill {
    pub route: RouteId,
    pub row: usize,
    pub version: u64,
    pub built_from: Instant,
}

/// Builds of one key that have overlapped without a break, up to a fill.
pub struct Overlap {
    pub from: Instant,
    pub until: Instant,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    pub runs: u64,
    pub strict_reads: u64,
    /// Those that Redis or the process answered, with no load.
    pub strict_hits: u64,
    /// Those of values that the application had built.
    pub strict_built_hits: u64,
    /// By verdict.
    pub fills: [u64; 3],
    pub eventual_reads: u64,
    pub barriers_for_absence: u64,
    pub failed_reads: u64,
    pub commits: u64,
    pub faults: u64,
    pub terms: u64,
    pub purges: u64,
    pub replica_loads: u64,
    /// Changes that were made again once the replica had them.
    pub repeats: u64,
}

impl Counts {
    pub fn add(&mut self, other: &Self) {
        self.runs += other.runs;
        self.strict_reads += other.strict_reads;
        self.strict_hits += other.strict_hits;
        self.strict_built_hits += other.strict_built_hits;
        self.fills.iter_mut().zip(other.fills).for_each(|(sum, more)| *sum += more);
        self.eventual_reads += other.eventual_reads;
        self.barriers_for_absence += other.barriers_for_absence;
        self.failed_reads += other.failed_reads;
        self.commits += other.commits;
        self.faults += other.faults;
        self.terms += other.terms;
        self.purges += other.purges;
        self.replica_loads += other.replica_loads;
        self.repeats += other.repeats;
    }
}

pub struct World {
    pub settings: Rc<Settings>,
    pub clock: Clock,
    pub redis: RefCell<RedisModel>,
    pub scripts: Scripts,
    /// Goes up when Redis restarts, which ends every connection to it.
    pub redis_run: Cell<u64>,
    /// While it is set, Redis is so full that it keeps no mark.
    pub evicts_marks: Cell<bool>,
    pub stream_length: usize,
    pub appended: Notify,
    pub postgres: RefCell<PostgresModel>,
    pub replica: Option<RefCell<ReplicaModel>>,
    pub logged: Notify,
    /// While it is set, nothing is written and nothing goes wrong.
    pub is_calm: Cell<bool>,
    /// Of each thousand messages, how many are late, and one in how many is very late.
    late: u32,
    very_late: u32,
    /// Quiet clients leave what is wrong in place for longer, and make a run quick.
    pub has_busy_clients: bool,
    /// Fills may reach any sidecar, and writers send them too. Only the build records can then tell
    /// which are late, so Redis loses none.
    pub is_shared_tier: bool,
    pub fills_for_anyone: RefCell<Vec<Fill>>,
    pub overlaps: RefCell<BTreeMap<Bytes, Vec<Overlap>>>,
    issued: Cell<u64>,
    pub counts: RefCell<Counts>,
    pub broken: RefCell<Option<String>>,
    is_logged: bool,
}

impl World {
    pub fn new(settings: &Rc<Settings>) -> Self {
        let clock = Clock::new();
        Self {
            settings: settings.clone(),
            scripts: Scripts::new(clock.began),
            clock,
            redis: RefCell::default(),
            redis_run: Cell::new(0),
            evicts_marks: Cell::new(false),
            stream_length: pick([8, 64, 10_000]),
            appended: Notify::new(),
            postgres: RefCell::default(),
            replica: settings.database.settings.replicas.first().map(|_| RefCell::default()),
            logged: Notify::new(),
            is_calm: Cell::new(false),
            late: pick([5, 50, 300]),
            very_late: pick([300, 3000, 300_000]),
            has_busy_clients: fastrand::u8(..6) == 0,
            is_shared_tier: fastrand::u8(..4) == 0,
            fills_for_anyone: RefCell::default(),
            overlaps: RefCell::default(),
            issued: Cell::new(0),
            counts: RefCell::new(Counts { runs: 1, ..Counts::default() }),
            broken: RefCell::default(),
            is_logged: std::env::var_os("SIMULATION_LOG").is_some(),
        }
    }

    /// One in which nothing goes wrong.
    pub fn calm(settings: &Rc<Settings>) -> Self {
        Self { is_calm: Cell::new(true), stream_length: 10_000, ..Self::new(settings) }
    }

    /// A number that is given out once, and is larger than the last.
    pub fn issue(&self) -> u64 {
        self.issued.update(|count| count + 1);
        self.issued.get()
    }

    /// One message's time on the network. The longest outlasts a lease.
    pub async fn delay(&self) {
        let is_rough = !self.is_calm.get();
        match fastrand::u32(..1000) {
            _ if is_rough && fastrand::u32(..self.very_late) == 0 => {
                tokio::time::sleep(milliseconds(100..2000)).await
            }
            draw if is_rough && draw < self.late => tokio::time::sleep(milliseconds(2..60)).await,
            ..600 => tokio::time::sleep(milliseconds(1..3)).await,
            _ => tokio::task::yield_now().await,
        }
    }

    pub fn spawn(
        self: &Rc<Self>,
        task: impl Future<Output = ()> + 'static,
    ) -> tokio::task::JoinHandle<()> {
        let world = self.clone();
        tokio::task::spawn_local(async move {
            let has_finished = AssertUnwindSafe(task).catch_unwind().await.is_ok();
            world.ensure(has_finished, || "a task panicked".into());
        })
    }

    pub fn ensure(&self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds && self.broken.borrow().is_none() {
            let text = otherwise();
            self.log(|| format!("BROKEN: {text}"));
            self.broken.replace(Some(format!("after {:.3?}, {text}", self.age())));
        }
    }

    pub fn log(&self, line: impl FnOnce() -> String) {
        if self.is_logged && self.broken.borrow().is_none() {
            println!("{:>9.3} {}", self.age().as_secs_f64(), line());
        }
    }

    fn age(&self) -> Duration {
        tokio::time::Instant::now().into_std() - self.clock.began
    }
}

pub fn pick<T: Copy, const N: usize>(choices: [T; N]) -> T {
    choices[fastrand::usize(..N)]
}
