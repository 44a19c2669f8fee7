//! `/status`. Invariant: it holds no secret, and keys only for those who may see them.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::cache::{Route, SlowRead, Waits};
use crate::context::Context;
use crate::fleet::MemberStatus;
use crate::metrics::{Finding, Served, Verdict, labelled};
use crate::postgres::{Database, Replica, ReplicaHealth};

#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub uptime_seconds: u64,
    pub clients: u64,
    pub commands: u64,
    pub problems: Vec<ProblemStatus>,
    pub redis: RedisSection,
    pub feed: FeedSection,
    pub max_queries_per_second: Option<u32>,
    pub fleet: Vec<MemberStatus>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replicas: Vec<ReplicaStatus>,
    pub memory_bytes: u64,
    pub slow_reads: Vec<SlowReadStatus>,
    pub routes: Vec<RouteStatus>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hottest: Option<Vec<HotKey>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RedisSection {
    pub up: bool,
    pub primaries: Vec<String>,
    pub trouble: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct FeedSection {
    pub state: String,
    pub leader: bool,
    pub lag_seconds: Option<f64>,
    pub durable: Option<bool>,
    pub retained_wal_bytes: Option<u64>,
    pub trouble: Option<String>,
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub address: String,
    pub lag_seconds: Option<f64>,
    pub trouble: Option<String>,
    /// Of this sidecar's, since its start.
    pub loads: u64,
    pub share_of_loads: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RouteStatus {
    pub key: String,
    pub db: u32,
    pub coverage: String,
    pub filter: String,
    pub breaker: String,
    #[serde(default)]
    pub local: bool,
    pub queued: usize,
    pub queries: u64,
    pub served: BTreeMap<String, u64>,
    /// Only on a route that guards fills.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fills: Option<BTreeMap<String, u64>>,
    /// Only on a route that observes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed: Option<ObservedStatus>,
    /// A change to any of these deletes all of its keys.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub whole_tables: Vec<String>,
    /// Of a sample of the values that were built again, though nothing that it follows had changed.
    #[serde(default)]
    pub rebuilt_with_same_bytes: u64,
    #[serde(default)]
    pub rebuilt_with_other_bytes: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct ObservedStatus {
    pub stale_values: u64,
    pub duplicate_misses: u64,
    pub absent_misses: u64,
    /// Whether the route has an `absent` to give.
    pub has_absent: bool,
    /// If so, the misses that seem to be for missing rows may not be.
    pub fills_rowless_keys: bool,
    /// A few keys for each of the counts.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub examples: BTreeMap<String, Vec<String>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct SlowReadStatus {
    pub route: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    pub seconds_ago: u64,
    pub seconds: f64,
    pub barrier_seconds: f64,
    pub lease_seconds: f64,
    pub queue_seconds: f64,
    pub query_seconds: f64,
    /// The rest, which is spent on Redis or behind the client's earlier requests.
    pub redis_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct ProblemStatus {
    pub kind: String,
    pub message: String,
}

#[derive(Serialize, Deserialize)]
pub struct HotKey {
    pub key: String,
    pub hits_per_second: f64,
}

impl Status {
    pub fn of(
        context: &Context,
        fleet: Vec<MemberStatus>,
        uptime: Duration,
        shows_keys: bool,
    ) -> Self {
        let (cache, status, trouble) =
            (&context.cache, context.feed.status(), context.topology.check().err());
        let (table, now) = (cache.routes(), Instant::now());
        let routes = table.iter().map(|route| (route, route.builds.rebuilds.counts(now)));
        let routes = routes.map(|(route, rebuilds)| RouteStatus {
            key: route.config.key.to_string(),
            db: route.config.db,
            coverage: route.coverage().name().into(),
            filter: route.filter_state().into(),
            breaker: if cache.loads.is_breaker_open(route) { "open" } else { "closed" }.into(),
            local: route.config.kind.serving().local,
            queued: cache.loads.queued(route),
            queries: route.metrics.queries.get(),
            served: labelled::<Served>()
                .map(|(how, name)| (name.into(), route.metrics.served(how).get()))
                .collect(),
            fills: route.config.kind.is_guarded().then(|| {
                let count = |(verdict, name): (Verdict, &str)| {
                    (name.into(), route.metrics.fills(verdict).get())
                };
                labelled().map(count).collect()
            }),
            observed: route
                .config
                .kind
                .is_observed()
                .then(|| ObservedStatus::of(route, shows_keys)),
            whole_tables: route
                .with_plan(|plan| plan.derivation.whole_tables())
                .unwrap_or_default(),
            rebuilt_with_same_bytes: rebuilds.same_bytes,
            rebuilt_with_other_bytes: rebuilds.other_bytes,
        });
        let hot_key = |(key, rate): (String, f64)| HotKey { key, hits_per_second: rate.round() };
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: uptime.as_secs(),
            clients: cache.metrics.clients.get(),
            commands: cache.metrics.commands.get(),
            problems: (cache.metrics.problems.list().into_iter())
                .map(|(kind, message)| ProblemStatus { kind: kind.name().into(), message })
                .collect(),
            redis: RedisSection {
                up: trouble.is_none(),
                primaries: context
                    .topology
                    .map()
                    .nodes
                    .iter()
                    .map(|node| node.address.to_string())
                    .collect(),
                trouble: trouble.map(|failure| failure.to_string()),
            },
            feed: FeedSection {
                state: status.state.name().into(),
                leader: status.is_leader,
                lag_seconds: status.lag.map(|lag| lag.as_millis() as f64 / 1000.0),
                durable: status.durable,
                retained_wal_bytes: status.retained_wal,
                trouble: status.trouble,
                warnings: status.warnings,
            },
            max_queries_per_second: context
                .database
                .as_ref()
                .map(|_| cache.loads.limits().max_queries_per_second),
            fleet,
            replicas: context.database.as_deref().map(ReplicaStatus::all).unwrap_or_default(),
            slow_reads: cache
                .slow_reads
                .list()
                .into_iter()
                .map(|it| SlowReadStatus::of(it, shows_keys))
                .collect(),
            memory_bytes: cache.local.bytes(),
            routes: routes.collect(),
            hottest: shows_keys.then(|| cache.top_keys.top().into_iter().map(hot_key).collect()),
        }
    }
}

impl ReplicaStatus {
    pub fn all(database: &Database) -> Vec<Self> {
        let all = database
            .replicas
            .iter()
            .map(|it| &it.loads)
            .chain([&database.primary_loads])
            .map(|it| it.load(Relaxed))
            .sum::<u64>();
        let status = |replica: &Replica| {
            let (ReplicaHealth { lag_ms, trouble }, loads) =
                (replica.health(Instant::now()), replica.loads.load(Relaxed));
            let (lag_seconds, share_of_loads) =
                (lag_ms.map(|it| it as f64 / 1000.0), loads as f64 / all.max(1) as f64);
            Self { address: replica.name.clone(), lag_seconds, trouble, loads, share_of_loads }
        };
        database.replicas.iter().map(status).collect()
    }
}

impl ObservedStatus {
    fn of(route: &Route, shows_keys: bool) -> Self {
        let count = |finding| route.metrics.observed(finding).count.get();
        let examples = |(finding, name): (Finding, &str)| {
            (name.into(), route.metrics.observed(finding).examples.lock().clone().into())
        };
        Self {
            stale_values: count(Finding::StaleValues),
            duplicate_misses: count(Finding::DuplicateMisses),
            absent_misses: count(Finding::AbsentMisses),
            has_absent: route.config.absent.is_some(),
            fills_rowless_keys: route.builds.habits.fills_rowless_keys(),
            examples: if shows_keys { labelled().map(examples).collect() } else { BTreeMap::new() },
        }
    }
}

impl SlowReadStatus {
    pub fn of(SlowRead { route, key, ended_at, took, waits }: SlowRead, shows_key: bool) -> Self {
        let Waits { barrier, lease, queue, query } = waits;
        let seconds = |span: Duration| span.as_micros() as f64 / 1e6;
        Self {
            route,
            key: shows_key.then_some(key),
            seconds_ago: ended_at.elapsed().as_secs(),
            seconds: seconds(took),
            barrier_seconds: seconds(barrier),
            lease_seconds: seconds(lease),
            queue_seconds: seconds(queue),
            query_seconds: seconds(query),
            redis_seconds: seconds(took.saturating_sub(barrier + lease + queue + query)),
        }
    }

    pub fn summary(&self) -> String {
        let waits = [
            ("the query", self.query_seconds),
            ("the budget or a connection", self.queue_seconds),
            ("another's load or build", self.lease_seconds),
            ("the feed", self.barrier_seconds),
            ("Redis", self.redis_seconds),
        ];
        let (cause, wait) =
            waits.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
        format!(
            "took {:.0} ms, {} s ago; {:.0} ms were for {cause}",
            self.seconds * 1e3,
            self.seconds_ago,
            wait * 1e3
        )
    }
}
