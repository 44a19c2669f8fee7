//! Reads the config again, on SIGHUP or when its file changes.
//!
//! Invariant: a config takes effect only once all of it has been understood, and its routes have
//! been planned. Otherwise nothing changes.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::signal::unix::Signal;

use super::admission::{self, admit};
use crate::app::{Findings, Parts, publish_findings};
use crate::cache::RouteTable;
use crate::cli::options::Options;
use crate::config::{Config, Faults};
use crate::context::Context;
use crate::problems::Problem;
use crate::proxy::Server;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(5);

pub struct Reloader<'a> {
    pub options: &'a Options,
    pub started_with: &'a Config,
    pub parts: &'a Parts,
    pub server: &'a Server,
}

enum ReloadFailure {
    Faulty(Vec<String>),
    /// The routes do not fit Postgres, which a migration may mend.
    Unfit(Vec<String>),
    /// Postgres could not say whether the routes fit it.
    Untried(String),
}

impl Reloader<'_> {
    /// `text` is the file as it was before `started_with` was read.
    pub async fn keep_reloading(&self, hangup: &mut Signal, mut text: Option<Vec<u8>>) -> ! {
        let (mut watches, mut retries) = (self.started_with.watch_config, false);
        loop {
            tokio::select! {
                _ = hangup.recv() => {}
                () = self.await_change(&text), if watches => {}
                () = tokio::time::sleep(RETRY), if retries => {}
            }
            text = self.options.file_contents();
            let outcome = self.reload().await;
            retries = matches!(outcome, Err(ReloadFailure::Untried(_)))
                || watches && matches!(outcome, Err(ReloadFailure::Unfit(_)));
            let problems = match outcome {
                Ok(config) => {
                    watches = config.watch_config;
                    self.parts.context.cache.metrics.reloads.add(1);
                    tracing::info!(routes = config.routes.len(), "reloaded the config");
                    let names = self.started_with.needs_restart_for(&config);
                    names
                        .iter()
                        .map(|name| {
                            format!("{name} has changed, and takes effect only after a restart")
                        })
                        .collect()
                }
                Err(ReloadFailure::Faulty(faults) | ReloadFailure::Unfit(faults)) => {
                    faults.iter().map(|it| format!("the config was not reloaded: {it}")).collect()
                }
                Err(ReloadFailure::Untried(why)) => {
                    vec![format!("the config is not reloaded yet, and will be tried again: {why}")]
                }
            };
            if !retries {
                // So that each refused reload is logged, though its fault is the same.
                self.parts.context.cache.metrics.problems.replace(Problem::Config, &[]);
            }
            self.parts.context.cache.metrics.problems.replace(Problem::Config, &problems);
        }
    }

    /// A file that is being written is left until two looks agree.
    async fn await_change(&self, loaded: &Option<Vec<u8>>) {
        let mut last = loaded.clone();
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let earlier = std::mem::replace(&mut last, self.options.file_contents());
            if last == earlier && last != *loaded {
                return;
            }
        }
    }

    async fn reload(&self) -> Result<Config, ReloadFailure> {
        let config = self.options.load().map_err(|Faults(faults)| ReloadFailure::Faulty(faults))?;
        let Context { cache, database, .. } = &*self.parts.context;
        let old = cache.routes();
        let needs_restart =
            |what: &str| Err(ReloadFailure::Faulty(vec![format!("{what} takes a restart")]));
        if old.is_empty() != config.routes.is_empty() {
            return needs_restart("adding the first route, or removing the last,");
        }
        if database.is_none() && config.postgres.is_some() {
            return needs_restart("adding the first route that needs Postgres");
        }
        let new = Arc::new(old.followed_by(&config.routes, database.as_deref()));
        if !new.iter().map(|it| it.id).eq(old.iter().map(|it| it.id)) {
            let findings = self.plan(&config, &new).await?;
            cache.replace_routes(new);
            self.parts.context.feed.reassess(Instant::now());
            publish_findings(&self.parts.context, Ok(findings));
        }
        cache.loads.configure(&config, &cache.routes());
        cache.slow_reads.set_threshold(config.slow_read);
        self.server.set_limits(config.limits);
        Ok(config)
    }

    async fn plan(
        &self,
        config: &Config,
        routes: &Arc<RouteTable>,
    ) -> Result<Findings, ReloadFailure> {
        let findings =
            admit(config, &self.parts.with_table(routes.clone())).await.map_err(|refusal| {
                match refusal {
                    admission::Rejection::Unfit(faults) => ReloadFailure::Unfit(faults),
                    admission::Rejection::Untried(error) => {
                        ReloadFailure::Untried(error.to_string())
                    }
                }
            })?;
        match routes
            .iter()
            .filter(|it| it.config.has_tables() && !it.is_admitted.load(SeqCst))
            .find_map(|it| Some((&it.name, it.plan().err()?)))
        {
            Some((name, why)) => Err(ReloadFailure::Untried(format!("route {name:?}: {why}"))),
            None => Ok(findings),
        }
    }
}
