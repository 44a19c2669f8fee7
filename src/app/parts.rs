//! Puts the parts together, for whichever subcommand needs them.
//! Invariant: building them starts nothing that writes to Redis or Postgres.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};

use super::judgement::findings::{Fault, FaultKind};
use super::judgement::inspection::inspect;
use super::planner::keep_planning;
use crate::cache::{Route, RouteTable, WorkerCache, run_loaders};
use crate::config::{Config, Faults};
use crate::context::Context;
use crate::feed::{ChangeStream, LeaderError, ensure_no_stranger, stand_for_lead};
use crate::fleet::Membership;
use crate::postgres;
use crate::postgres::Database;
use crate::redis::{Client, start_discovery};

pub struct Parts {
    pub context: Arc<Context>,
    /// As they were at the start.
    pub table: Arc<RouteTable>,
    pub redis: Client,
    pub worker_cache: WorkerCache,
    pub membership: Rc<Membership>,
}

impl Parts {
    pub fn new(config: &Config) -> Result<Self> {
        let context = Context::new(config)?;
        let Context { cache, topology, database, .. } = &*context;
        if let Some(database) = database {
            run_loaders(cache, database);
        }
        let redis = Client::new(topology.clone());
        Ok(Self {
            table: cache.routes(),
            worker_cache: WorkerCache::new(cache, &redis),
            membership: Membership::new(&context, &redis),
            context,
            redis,
        })
    }

    /// The same, for the routes of a config that is being reloaded.
    pub fn with_table(&self, table: Arc<RouteTable>) -> Self {
        let (context, redis, membership) =
            (self.context.clone(), self.redis.clone(), self.membership.clone());
        Self {
            worker_cache: WorkerCache::new(&context.cache, &redis),
            table,
            context,
            redis,
            membership,
        }
    }

    /// The file and line of one of a route's settings, as they open a fault.
    pub fn place<'a>(&self, config: &'a Config, route: &Route, setting: &str) -> &'a str {
        let mut places = self.table.iter().zip(&config.route_places);
        places.find(|(it, _)| it.id == route.id).map_or("", |(_, places)| places.of(setting))
    }

    pub fn placed(&self, config: &Config, fault: &Fault) -> String {
        let route = fault.route.and_then(|id| self.table.get(id));
        route.map_or("", |route| self.place(config, route, fault.setting)).to_owned() + &fault.text
    }

    /// Fails if the namespace is in use with other servers. A Redis that is down cannot say.
    pub async fn ensure_no_stranger(&self) -> Result<(), postgres::Error> {
        let Some(database) = self.context.followed_database() else { return Ok(()) };
        match ensure_no_stranger(&ChangeStream::new(&self.context.cache, &self.redis), database)
            .await
        {
            Err(LeaderError::Postgres(error)) => Err(error),
            _ => Ok(()),
        }
    }

    /// For a command that is no use unless both servers answer, and no route has a fatal fault.
    pub async fn connected(config: &Config, is_fatal: fn(FaultKind) -> bool) -> Result<Self> {
        let parts = Self::new(config)?;
        parts.membership.is_command.set(true);
        start_discovery(&parts.context.topology).await;
        parts.redis.call(&[b"PING"]).await?;
        parts.ensure_no_stranger().await?;
        let mut findings = inspect(&parts.context, &parts.table, parts.database()?).await?;
        findings.faults.retain(|it| is_fatal(it.kind));
        if !findings.faults.is_empty() {
            bail!(Faults(findings.faults.iter().map(|it| parts.placed(config, it)).collect()));
        }
        Ok(parts)
    }

    /// For a command that makes many loads, which count against the fleet's budget if there is one.
    pub async fn share_budget(&self) {
        if self.context.cache.loads.limits().fleet_queries_per_second.is_some() {
            self.membership.join().await;
        }
    }

    /// For routes that have been admitted. Gives the election's task, if there is a feed to lead.
    pub fn plan_and_stand(&self, stop: watch::Receiver<bool>) -> Option<JoinHandle<()>> {
        spawn_local(keep_planning(self.context.clone(), self.context.database.clone()?));
        stand_for_lead(&self.context.feed, &self.redis, stop)
    }

    pub fn database(&self) -> Result<&Arc<Database>> {
        self.context
            .database
            .as_ref()
            .context("no route reads from Postgres; give --config, or --postgres and --route")
    }

    /// The routes with SQL that `name` picks: by template, or all of them.
    pub fn routes(&self, name: Option<&str>) -> Result<Vec<&Arc<Route>>> {
        let routes = || self.table.iter().filter(|route| route.config.kind.is_sql());
        let picked = routes().filter(|route| {
            name.is_none_or(|name| name == route.config.key.to_string() || name == route.name)
        });
        match (picked.collect::<Vec<_>>(), name) {
            (picked, Some(name)) if picked.is_empty() => {
                bail!(
                    "there is no route {name:?} with SQL; choose from {}",
                    routes().map(|route| &*route.name).collect::<Vec<_>>().join(", ")
                )
            }
            (picked, _) => Ok(picked),
        }
    }
}
