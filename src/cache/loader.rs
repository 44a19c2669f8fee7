//! The tasks that own the connections for loads, and run what the gate lets through.
//!
//! Invariant: one bad key fails only itself, and a connection that went silent is never reused.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Cache;
use super::gate::{Job, Refusal, Report, Work};
use crate::postgres::{Connection, Database, Error, Purpose, Row};

/// A query that returns more than this, or takes a quarter of the timeout, gets fewer keys next.
const HEAVY_BYTES: usize = 4 << 20;
const COMPLAIN_EVERY: Duration = Duration::from_secs(10);

pub fn run_loaders(cache: &Arc<Cache>, database: &Arc<Database>) {
    let team = Rc::new(Team {
        cache: cache.clone(),
        database: database.clone(),
        outages: Cell::new(0),
        complained_at: Cell::new(None),
    });
    for _ in 0..database.settings.max_connections {
        let mut loader = Loader { team: team.clone(), connection: None };
        tokio::task::spawn_local(async move {
            loop {
                let work = loader.team.cache.gate.take().await;
                loader.serve(work).await;
            }
        });
    }
}

struct Team {
    cache: Arc<Cache>,
    database: Arc<Database>,
    /// When one connection is lost the idle ones probably are too, so all are replaced.
    outages: Cell<u64>,
    complained_at: Cell<Option<Instant>>,
}

struct Loader {
    team: Rc<Team>,
    /// With the count of outages when it was made.
    connection: Option<(Connection, u64)>,
}

impl Loader {
    async fn serve(&mut self, Work { route, lane, jobs }: Work) {
        let team = self.team.clone();
        let (began, size) = (Instant::now(), jobs.len());
        let was_idle = self.connection.is_some();
        let mut outcome = self.query(&jobs).await;
        if was_idle
            && matches!(outcome, Err(Error::Unreachable(_)))
            && jobs.iter().any(|job| !job.reply.is_closed())
        {
            outcome = self.query(&jobs).await;
        }
        let metrics = &team.cache.metrics.routes[route];
        metrics.queries.add(1);
        metrics.query_errors.add(usize::from(outcome.is_err()));
        metrics.query_time.observe(began.elapsed());
        let name = || team.cache.routes[route].config.name();
        let report = match outcome {
            Ok(rows) => {
                let bytes: usize = rows
                    .iter()
                    .map(|row| if let Row::Value(value) = row { value.len() } else { 0 })
                    .sum();
                jobs.into_iter().zip(rows).for_each(|(job, row)| answer(job, row));
                Report::Done {
                    was_heavy: bytes > HEAVY_BYTES || began.elapsed() > team.cache.gate.timeout / 4,
                }
            }
            Err(error) if error.is_about_data() && size > 1 => Report::Split(jobs),
            Err(error) => {
                let cause: Arc<str> = error.to_string().into();
                if team.complained_at.get().is_none_or(|at| at.elapsed() > COMPLAIN_EVERY) {
                    team.complained_at.set(Some(began));
                    tracing::warn!(route = name(), cause = ?cause, "a load failed");
                }
                jobs.into_iter()
                    .for_each(|job| drop(job.reply.send(Err(Refusal::Failed(cause.clone())))));
                if error.is_about_data() {
                    Report::Done { was_heavy: false }
                } else {
                    Report::Failed(cause)
                }
            }
        };
        if team.cache.gate.finish(route, lane, size, report) {
            match team.cache.gate.is_open(route) {
                true => tracing::warn!(
                    route = name(),
                    "the circuit breaker opened; one load a second will test Postgres"
                ),
                false => tracing::info!(route = name(), "the circuit breaker closed"),
            }
        }
    }

    async fn query(&mut self, jobs: &[Job]) -> Result<Vec<Row>, Error> {
        let outages = self.team.outages.get();
        let mut connection =
            match self.connection.take().filter(|(_, made_after)| *made_after == outages) {
                Some((connection, _)) => connection,
                None => self.team.database.connect(Purpose::Load).await?,
            };
        let keys: Vec<_> = jobs.iter().map(|job| &job.params[..]).collect();
        let outcome = connection.load(&jobs[0].plan, &keys).await;
        match &outcome {
            Err(Error::Unreachable(_)) => {
                self.team.outages.set(self.team.outages.get().max(outages + 1))
            }
            // Its prepared statements may be from before a schema change.
            Err(error) if error.is(&["0A"]) => connection.close().await,
            _ => self.connection = Some((connection, outages)),
        }
        outcome
    }
}

fn answer(job: Job, row: Row) {
    let loaded = match row {
        Row::Value(value) => Ok(Some(value)),
        Row::Absent => Ok(None),
        Row::Ambiguous => Err(Refusal::Failed(
            "several rows match the key; make it unique, or aggregate them in a query route".into(),
        )),
    };
    job.reply.send(loaded).ok();
}
