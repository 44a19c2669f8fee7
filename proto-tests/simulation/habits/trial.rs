//! One habit against one row that keeps changing, in two processes that each have a sidecar.
//!
//! Invariant: reads and commits come at the same times whichever cache is tried.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use tokio::time::sleep;

use super::cache::Cache;
use super::library::{Habit, Library};
use crate::postgres_model::Commit;
use crate::run::{in_virtual_time, join_feed};
use crate::sidecar::Sidecar;
use crate::world::{Settings, World};

/// Between one process's reads, on average.
const PAUSE: Duration = Duration::from_millis(40);
const CROWD: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Plain Redis, with a `DEL` after each commit.
    Baseline,
    Eventual,
    Strict,
}

pub struct Trial {
    pub habit: Habit,
    pub build_timeout: Duration,
    /// Between commits, on average.
    pub period: Duration,
    pub changes: u32,
    pub seed: u64,
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub reads: u32,
    pub hits: u32,
    pub builds: u32,
    /// Those that missed a commit made before they were sent.
    pub stale_reads: u32,
    /// The longest time from a commit to such a read.
    pub longest_stale: Duration,
    pub longest_wait: Duration,
    /// The builds for `CROWD` readers at once, several times over.
    pub stampedes: [u32; 5],
    pub has_problem: bool,
}

struct Run {
    world: Rc<World>,
    processes: [Rc<Library>; 2],
    /// When each version after the first was committed.
    commits: RefCell<Vec<Instant>>,
    outcome: RefCell<Outcome>,
}

impl Trial {
    pub fn run(&self, mode: Mode) -> Outcome {
        let settings = Settings::of(&format!(
            "[postgres]\nurl = 'postgres://app@127.0.0.1/shop'\nchanges = 'logical'\n\
             [[route]]\nkey = 'built:{{id}}'\nloader = 'client'\ntable = 't'\n\
             build_timeout = '{:?}'\nconsistency = '{}'",
            self.build_timeout,
            if mode == Mode::Strict { "strict" } else { "eventual" }
        ));
        in_virtual_time(self.seed, async {
            let (world, builds) = (Rc::new(World::calm(&settings)), Rc::new(Cell::new(0)));
            let process = |()| {
                let cache = Cache::new(
                    &Sidecar::new(&world),
                    mode == Mode::Baseline,
                    self.habit == Habit::Multiplexed,
                );
                Library::new(cache, self.habit, self.build_timeout * 2 / 3, &builds)
            };
            let (processes, (commits, outcome)) = ([(); 2].map(process), Default::default());
            let run = Rc::new(Run { world: world.clone(), processes, commits, outcome });
            for process in run.processes.clone().into_iter().filter(|_| mode != Mode::Baseline) {
                join_feed(&process.cache.sidecar, Rc::default()).await;
                world.spawn(async move { process.cache.keep_making_owed_deletes().await });
            }
            // The start of the feed counts as a change.
            sleep(self.build_timeout * 2 + Duration::from_secs(3)).await;
            let readers = [0, 1].map(|at| world.spawn(run.clone().keep_reading(at, self.seed)));
            sleep(Duration::from_secs(2)).await;
            builds.set(0);
            let mut random = fastrand::Rng::with_seed(self.seed);
            for _ in 0..self.changes {
                world.spawn(run.clone().commit(mode));
                sleep(self.period.mul_f64(0.9 + random.f64() / 5.0)).await;
            }
            sleep((self.build_timeout * 2 + Duration::from_secs(4)).saturating_sub(self.period))
                .await;
            readers.iter().for_each(|reader| reader.abort());
            sleep(Duration::from_secs(1)).await;
            let mut outcome = Outcome { builds: builds.take(), ..run.outcome.take() };
            for stampede in &mut outcome.stampedes {
                world.redis.borrow_mut().values.0.clear();
                join_all(run.processes.iter().cycle().take(CROWD).map(|it| it.read(|_| ()))).await;
                *stampede = builds.take();
                sleep(Duration::from_secs(1)).await;
            }
            outcome.longest_wait =
                run.processes.iter().map(|it| it.cache.longest_wait.get()).max().unwrap();
            let problems =
                run.processes.iter().flat_map(|it| it.cache.sidecar.cache.metrics.problems.list());
            outcome.has_problem = problems.into_iter().any(|(kind, _)| kind.name() == "fills");
            assert_eq!(world.broken.take(), None);
            outcome
        })
    }
}

impl Run {
    async fn keep_reading(self: Rc<Self>, at: usize, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed * 2 + 1000 + at as u64);
        loop {
            sleep(PAUSE.mul_f64(-(1.0 - random.f64()).ln())).await;
            let shared = self.processes[at].cache.shared.as_ref().filter(|_| random.bool());
            shared.inspect(|it| it.note_other_work(self.world.clock.now()));
            self.world.spawn(self.clone().read(at));
        }
    }

    async fn read(self: Rc<Self>, at: usize) {
        let asked_at = self.world.clock.now();
        self.outcome.borrow_mut().reads += 1;
        let on_hit = |version: u64| {
            let mut outcome = self.outcome.borrow_mut();
            outcome.hits += 1;
            if let Some(outdated_at) =
                self.commits.borrow().get(version as usize).filter(|at| **at < asked_at)
            {
                self.world.log(|| format!("STALE: version {version}"));
                outcome.stale_reads += 1;
                outcome.longest_stale = outcome.longest_stale.max(asked_at - *outdated_at);
            }
        };
        self.processes[at].read(on_hit).await;
    }

    async fn commit(self: Rc<Self>, mode: Mode) {
        let (world, writer) = (&self.world, &self.processes[fastrand::usize(..2)]);
        let commit = Commit { rows: vec![0], hides_rows: false, at: world.clock.now() };
        let xid = world.postgres.borrow_mut().write_to_log(commit).unwrap();
        world.logged.notify_waiters();
        world.delay().await;
        world.postgres.borrow_mut().make_visible(xid);
        self.commits.borrow_mut().push(world.clock.now());
        let version = self.commits.borrow().len() as u64;
        world.log(|| format!("COMMIT of version {version}"));
        if mode == Mode::Baseline {
            writer.cache.sidecar.redis(|redis, _| redis.values.0.clear()).await.unwrap();
        }
        writer.after_commit(version).await;
    }
}
