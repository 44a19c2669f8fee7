//! The routes that the fleet has served, in format 1: a hash in Redis with a JSON record for each.
//!
//! Invariant: a route has a record only once some sidecar has found it without fault. The record
//! holds what it takes to find the route's keys and tables when no config has it any more.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::cache::Route;
use crate::config::{Loading, RouteConfig, RouteKind, Serving, Source, ValueType};
use crate::key::{Except, Kind, Pattern, Rule, Template};
use crate::redis::{Client, Failure, Keyspace, Script};

const FORMAT: u32 = 1;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ServedRoute {
    format: u32,
    pub name: String,
    pub fingerprint: String,
    key: String,
    db: u32,
    /// `string` or `hash`. None if the application builds its values.
    loads: Option<String>,
    params: Vec<StoredRule>,
    except: Vec<String>,
    pub kinds: Vec<Kind>,
    /// As SQL names them.
    pub tables: Vec<String>,
    /// Whether no purge is owed for its having lost its feed, or left the config.
    pub is_purged: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredRule {
    min: Option<i64>,
    max: Option<i64>,
    pattern: Option<String>,
    max_length: Option<usize>,
    values: Option<Vec<String>>,
}

/// By `ServedRoute::field`.
pub struct Records(pub BTreeMap<String, ServedRoute>);

pub struct ServedRoutes {
    redis: Client,
    hash: Vec<u8>,
    remove: Script,
}

impl ServedRoute {
    /// None until the types of its placeholders are known.
    pub fn of(route: &Route) -> Option<Self> {
        let config = &route.config;
        let rule = |it: &Rule| StoredRule {
            min: it.min,
            max: it.max,
            pattern: it.pattern.as_ref().map(|it| it.0.as_str().into()),
            max_length: it.max_length,
            values: it.values.clone(),
        };

        Some(Self {
            format: FORMAT,
            name: route.name.clone(),
            fingerprint: route.fingerprint().into(),
            key: config.key.to_string(),
            db: config.db,
            loads: config.kind.is_sql().then(|| config.redis_type_name().into()),
            params: config.rules.iter().map(rule).collect(),
            except: config.except.globs().to_vec(),
            kinds: route.evidence.kinds()?,
            tables: if route.expects_feed() { route.tables() } else { Vec::new() },
            is_purged: false,
        })
    }

    pub fn with_purged(&self, is_purged: bool) -> Self {
        Self { is_purged, ..self.clone() }
    }

    /// A digest of every setting that the route's judgement depends on.
    pub fn field(route: &Route) -> String {
        let config = &route.config;
        let settings = serde_json::json!([
            [
                &*route.name,
                route.fingerprint(),
                &route.keys_fingerprint,
                &route.ownership_fingerprint
            ],
            [
                route.expects_feed(),
                config.kind.serving().strict,
                config.lives_on_ttl,
                config.kind.loading().has_own_ttl
            ],
            config.ignore_tables,
        ]);
        sha1_smol::Sha1::from(settings.to_string()).hexdigest()[..16].to_owned()
    }

    /// A route that owns the keys which this one loaded, and can do nothing else.
    pub fn stand_in(&self) -> Option<RouteConfig> {
        let value_type =
            if self.loads.as_deref()? == "hash" { ValueType::Hash } else { ValueType::String };
        let rule = |it: &StoredRule| {
            let pattern = it.pattern.as_deref().map(Regex::new).transpose().ok()?.map(Pattern);
            let StoredRule { min, max, max_length, values, .. } = it.clone();
            Some(Rule { min, max, pattern, max_length, values, ..Rule::default() })
        };
        let rules: Vec<_> = self.params.iter().map(rule).collect::<Option<_>>()?;
        let key =
            Template::parse(&self.key).ok().filter(|it| it.placeholders().len() == rules.len())?;
        let source = Source::Query { query: String::new(), keys: None, depends_on: Vec::new() };
        let except = Except::new(self.except.clone()).ok()?;
        let kind = RouteKind::Sql(Loading { value_type, ..Loading::NONE }, Serving::NONE);
        Some(RouteConfig { except, ..RouteConfig::plain(key, self.db, source, rules, kind) })
    }
}

impl Records {
    /// Whether the fleet has served this very route. If so, it takes on what was known of its keys.
    pub fn admit(&self, route: &Route) -> bool {
        let Some(record) = self.0.get(&ServedRoute::field(route)) else { return false };
        if route.evidence.kinds().is_none() {
            route.evidence.remember_kinds(&route.config, &record.kinds);
        }
        route.is_admitted.store(true, SeqCst);
        true
    }
}

impl ServedRoutes {
    pub fn new(keyspace: &Keyspace, redis: &Client) -> Self {
        let remove = Script::new(include_str!("remove_field.lua"));
        Self { redis: redis.clone(), hash: keyspace.feed("routes"), remove }
    }

    pub async fn list(&self) -> Result<Records, Failure> {
        let stored = self.redis.call(&[b"HGETALL", &self.hash]).await?;
        let records = stored.items().as_chunks().0.iter().filter_map(|[field, record]| {
            let record = serde_json::from_slice::<ServedRoute>(record.text()).ok()?;
            (record.format == FORMAT)
                .then(|| (String::from_utf8_lossy(field.text()).into(), record))
        });
        Ok(Records(records.collect()))
    }

    pub async fn store(&self, field: &str, record: &ServedRoute) -> Result<(), Failure> {
        let record = serde_json::to_vec(record).unwrap_or_default();
        self.redis.call(&[b"HSET", &self.hash, field.as_bytes(), &record]).await.map(drop)
    }

    pub async fn remove(&self, field: &str) -> Result<(), Failure> {
        self.redis.eval(&self.remove, &[&self.hash], &[field.as_bytes()]).await.map(drop)
    }
}
