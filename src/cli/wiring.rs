//! Puts the parts together, for whichever subcommand needs them.
//! Invariant: building them starts nothing that writes to Redis or Postgres.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::cache::{Cache, Reader, run_loaders};
use crate::config::{Config, Faults};
use crate::feed::{Feed, inspect};
use crate::metrics::Metrics;
use crate::postgres::Database;
use crate::redis::{Client, Topology, keep_watch};
use crate::route::RouteId;

pub struct Parts {
    pub feed: Arc<Feed>,
    pub redis: Client,
    pub reader: Rc<Reader>,
}

impl Parts {
    pub fn new(config: &Config) -> Result<Self> {
        let metrics = Arc::new(Metrics::new(config.routes.len()));
        let (cache, topology) =
            (Cache::new(config, metrics.clone()), Topology::new(&config.redis, metrics));
        let database = config
            .postgres
            .as_ref()
            .map(|settings| Database::new(settings, &config.namespace))
            .transpose()?
            .map(Arc::new);
        if let Some(database) = &database {
            run_loaders(&cache, database);
        }
        let redis = Client::new(topology.clone());
        Ok(Self {
            reader: Reader::new(cache.clone(), &redis),
            feed: Feed::new(cache, topology, database),
            redis,
        })
    }

    /// For a command that is no use unless both servers answer and every route has its SQL.
    pub async fn connected(config: &Config) -> Result<Self> {
        let parts = Self::new(config)?;
        keep_watch(&parts.feed.topology).await;
        parts.redis.call(&[b"PING"]).await?;
        let findings = inspect(&parts.feed, parts.database()?).await?;
        if !findings.faults.is_empty() {
            bail!(Faults(findings.faults));
        }
        Ok(parts)
    }

    pub fn database(&self) -> Result<&Arc<Database>> {
        self.feed
            .database
            .as_ref()
            .context("no route reads from Postgres; give --config, or --postgres and --route")
    }

    /// The routes with SQL that `name` picks: by template, or all of them.
    pub fn routes(&self, name: Option<&str>) -> Result<Vec<RouteId>> {
        let routes = || {
            self.feed
                .cache
                .routes
                .iter()
                .map(|route| &route.config)
                .enumerate()
                .filter(|(_, route)| route.has_sql())
        };
        let picked = routes().filter(|(_, route)| {
            name.is_none_or(|name| name == route.key.to_string() || name == route.name())
        });
        match (picked.map(|(id, _)| id).collect::<Vec<_>>(), name) {
            (picked, Some(name)) if picked.is_empty() => {
                bail!(
                    "there is no route {name:?} with SQL; choose from {}",
                    routes().map(|(_, route)| route.name()).collect::<Vec<_>>().join(", ")
                )
            }
            (picked, _) => Ok(picked),
        }
    }
}
