//! What every thread shares. Invariant: it is made once, and lasts as long as the process.

use std::sync::Arc;

use crate::cache::Cache;
use crate::config::Config;
use crate::feed::Feed;
use crate::metrics::Metrics;
use crate::postgres::{Database, Error};
use crate::redis::Topology;

pub struct Context {
    pub cache: Arc<Cache>,
    pub topology: Arc<Topology>,
    /// None if no route needs Postgres.
    pub database: Option<Arc<Database>>,
    pub feed: Arc<Feed>,
}

impl Context {
    /// It connects to nothing.
    pub fn new(config: &Config) -> Result<Arc<Self>, Error> {
        let database = config
            .postgres
            .as_ref()
            .map(|it| Database::new(it, &config.namespace))
            .transpose()?
            .map(Arc::new);
        let metrics = Arc::new(Metrics::default());
        let (cache, topology) = (
            Cache::new(config, database.as_deref(), metrics.clone()),
            Topology::new(&config.redis, metrics),
        );
        let feed = Feed::new(cache.clone(), topology.clone(), database.clone());
        Ok(Arc::new(Self { cache, topology, database, feed }))
    }

    /// None with `changes = "off"`.
    pub fn followed_database(&self) -> Option<&Arc<Database>> {
        self.feed.followed_database()
    }
}
