//! The tasks that own the connections for loads, and run what the scheduler chooses.
//!
//! Invariant: one bad key fails only itself. A connection is never reused once it has gone
//! silent, has been idle for long, or may lead to a server that the address has left.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::queue::LoadRequest;
use super::scheduler::{Job, Query, QueryOutcome, Refusal};
use crate::cache::cache::Cache;
use crate::key::Param;
use crate::postgres::{
    Database, Error, IdleConnections, LoadQuery, Purpose, ReplicaPool, Row, STRICT_AGE,
};
use crate::problems::Problem;

const MOMENT: Duration = Duration::from_millis(500);

pub fn run_loaders(cache: &Arc<Cache>, database: &Arc<Database>) {
    let loaders = Rc::new(Loaders {
        cache: cache.clone(),
        database: database.clone(),
        idle: IdleConnections::default(),
        replicas: ReplicaPool::new(database),
    });
    let taker = loaders.clone();
    // The scheduler gives out no more queries than there may be connections.
    tokio::task::spawn_local(async move {
        loop {
            let (query, loaders) = (taker.cache.loads.take().await, taker.clone());
            tokio::task::spawn_local(async move { loaders.serve(query).await });
        }
    });
    tokio::task::spawn_local(async move {
        loop {
            tokio::time::sleep(MOMENT).await;
            loaders.idle.close_outdated(&loaders.database);
            loaders.replicas.close_outdated();
        }
    });
}

struct Loaders {
    cache: Arc<Cache>,
    database: Arc<Database>,
    idle: IdleConnections,
    replicas: Rc<ReplicaPool>,
}

impl Loaders {
    async fn serve(&self, Query { slot, jobs }: Query<LoadRequest>) {
        let (cache, began, size) = (&self.cache, Instant::now(), jobs.len());
        let route = jobs[0].waiter.route.clone();
        let (config, had_one) = (&route.config, !self.idle.is_empty());
        jobs.iter().for_each(|job| job.waiter.cost.begin_query(began));
        let mut outcome = self.query(&jobs, config.kind.serving().strict).await;
        let may_have_aged =
            |error: &Error| matches!(error, Error::Unreachable(_)) || error.is_outdated_statement();
        if had_one
            && outcome.as_ref().is_err_and(may_have_aged)
            && jobs.iter().any(|job| !job.waiter.reply.is_closed())
        {
            outcome = self.query(&jobs, config.kind.serving().strict).await;
        }
        let metrics = &route.metrics;
        metrics.queries.add(1);
        metrics.query_errors.add(usize::from(outcome.is_err()));
        metrics.query_time.observe(began.elapsed());
        let report = match outcome {
            Ok(rows) => {
                let bytes: usize = rows
                    .iter()
                    .map(|row| if let Row::Value(value) = row { value.len() } else { 0 })
                    .sum();
                jobs.into_iter().zip(rows).for_each(|(job, row)| answer(job, row));
                QueryOutcome::Done { bytes, was_slow: began.elapsed() > cache.loads.timeout / 4 }
            }
            Err(error) if error.is_about_data() && size > 1 => QueryOutcome::Split(jobs),
            Err(error) => {
                let (cause, name): (Arc<str>, _) = (error.to_string().into(), &route.name);
                let text = format!(
                    "route {name:?}: a load failed: {cause}; try `snowshed check`, and `snowshed explain` with the key"
                );
                cache.metrics.problems.raise_briefly(Problem::Loads, name, text);
                if error.is_about_schema() {
                    cache.replan.notify_one();
                }
                jobs.into_iter().for_each(|job| {
                    drop(job.waiter.reply.send(Err(Refusal::Failed(cause.clone()))))
                });
                if error.is_about_data() {
                    QueryOutcome::Done { bytes: 0, was_slow: false }
                } else {
                    QueryOutcome::Failed(cause)
                }
            }
        };
        match cache.loads.finish(slot, report) {
            Some(true) => tracing::warn!(
                route = route.name,
                "the circuit breaker opened; one load a second will test Postgres"
            ),
            Some(false) => tracing::info!(route = route.name, "the circuit breaker closed"),
            None => {}
        }
    }

    async fn query(&self, jobs: &[Job<LoadRequest>], is_strict: bool) -> Result<Vec<Row>, Error> {
        let query = jobs[0].waiter.query.as_ref().ok_or(Error::unfit("the route has no SQL"))?;
        let keys: Vec<_> = jobs.iter().map(|job| &job.waiter.params[..]).collect();
        self.ensure_server(is_strict).await?;
        if self.database.replicas.is_empty() {
            return self.query_primary(query, &keys).await;
        }
        Box::pin(self.query_either(query, &keys)).await
    }

    /// A replica has half of the time to itself. After that, the first answer counts.
    async fn query_either(&self, query: &LoadQuery, keys: &[&[Param]]) -> Result<Vec<Row>, Error> {
        let mut on_replica = pin!(async {
            let mut lent = self.replicas.lend_for_load().await?;
            let outcome = lent.connection.load(query, keys).await;
            let rows = lent.accept(outcome)?;
            lent.give_back(keys.len());
            Some(rows)
        });
        match tokio::time::timeout(self.cache.loads.timeout / 2, &mut on_replica).await {
            Ok(Some(rows)) => Ok(rows),
            Ok(None) => self.query_primary(query, keys).await,
            Err(_) => tokio::select! {
                Some(rows) = on_replica => Ok(rows),
                outcome = self.query_primary(query, keys) => outcome,
            },
        }
    }

    async fn query_primary(&self, query: &LoadQuery, keys: &[&[Param]]) -> Result<Vec<Row>, Error> {
        let mut connection = match self.idle.take(&self.database) {
            Some(connection) => connection,
            None => self.database.connect(Purpose::Load).await?,
        };
        let outcome = connection.load(query, keys).await.map_err(Error::without_data);
        self.database.primary_loads.fetch_add(keys.len() as u64, Relaxed);
        let pooled_to = connection.is_pooled().then(|| connection.identity.id.clone());
        match &outcome {
            // The idle ones are probably lost too, or have statements from before a schema change.
            Err(Error::Unreachable(_)) => self.idle.abandon(),
            Err(error) if error.is_outdated_statement() => {
                self.database.current_server.renew_connections();
                connection.close().await;
            }
            _ => self.idle.give_back(connection),
        }
        match pooled_to.filter(|_| self.database.has_pooler() && outcome.is_ok()) {
            Some(server) => self.database.ensure_server_is(&server).await.and(outcome),
            None => outcome,
        }
    }

    async fn ensure_server(&self, is_strict: bool) -> Result<(), Error> {
        let (database, current_server) = (&self.database, &self.database.current_server);
        current_server.is_in_use.store(true, SeqCst);
        // A new connection to the primary would show as much.
        let may_reuse =
            database.has_pooler() || !database.replicas.is_empty() || !self.idle.is_empty();
        if is_strict && may_reuse {
            database.confirm_server(STRICT_AGE).await?;
        }
        if is_strict && current_server.is_superseded.load(SeqCst) {
            return Err(Error::unfit(
                "`url` leads to a server that a failover has replaced; point it at the new primary",
            ));
        }
        Ok(())
    }
}

fn answer(job: Job<LoadRequest>, row: Row) {
    let loaded = match row {
        Row::Value(value) => {
            job.waiter.cost.hold(value.len());
            Ok(Some(value))
        }
        Row::Absent => Ok(None),
        Row::Ambiguous => Err(Refusal::Failed(
            "several rows match the key; make it unique, or aggregate them in a query route".into(),
        )),
    };
    job.waiter.reply.send(loaded).ok();
}
