//! `snowshed explain`. Invariant: it only reads, so asking does not change the answer.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;

use super::dependency_text::describe;
use super::status::client::fetch_key_status;
use super::terminal::{harmless, preview, say};
use crate::app::{Parts, inspect};
use crate::cache::{
    Ownership, Priority, Route, Spelling, cached_value, hash_fields, is_same_value,
};
use crate::config::{Config, OnInvalid, RouteConfig, ValueType};
use crate::key::Param;
use crate::learning::Encoding;
use crate::postgres::{Database, Plan, Purpose, Survey};
use crate::redis::{Client, Companion, start_discovery};
use crate::resp::Value;

fn row(label: &str, text: impl Display) {
    for (number, line) in text.to_string().split('\n').enumerate() {
        say(format_args!("{:<10}{line}", if number == 0 { label } else { "" }));
    }
}

fn shown(bytes: &[u8]) -> String {
    harmless(&preview(bytes))
}

fn shown_as(value_type: ValueType, value: &[u8]) -> String {
    if value_type == ValueType::String {
        return shown(value);
    }
    let fields = hash_fields(value).into_iter().map(|(name, it)| [name, b": ", it].concat());
    shown(&fields.collect::<Vec<_>>().join(&b", "[..]))
}

pub async fn explain(config: &Config, key: &[u8], db: u32) -> Result<()> {
    let parts = Parts::new(config)?;
    start_discovery(&parts.context.topology).await;
    let redis = parts.redis.in_db(db);
    row("key", shown(key));
    let Some(route) = parts.table.find(db, key) else {
        let templates: Vec<_> = config.routes.iter().map(RouteConfig::name).collect();
        row("route", "none, so snowshed only forwards it");
        row(
            "routes",
            if templates.is_empty() {
                "there are none; is --config missing?".into()
            } else {
                templates.join(", ")
            },
        );
        if let Some(other) = config.routes.iter().find(|route| route.matches(key) && route.db != db)
        {
            row(
                "",
                format_args!("{} would take it in database {}; try --db {1}", other.key, other.db),
            );
        }
        show_redis(&redis, ValueType::String, key).await;
        return Ok(());
    };
    row("route", &route.name);
    let is_ruled_out = show_sidecar(config, route, key).await;
    if route.config.kind.is_sql() {
        explain_load(&parts, &redis, route, key, is_ruled_out).await
    } else {
        explain_build(&parts, &redis, route, key).await;
        Ok(())
    }
}

/// Gives whether the running sidecar takes the key for absent, if there is one with this route.
async fn show_sidecar(config: &Config, route: &Route, key: &[u8]) -> Option<bool> {
    let status = fetch_key_status(config, route.config.db, key).await.ok()?;
    let Some(status) =
        status.filter(|it| it.route == route.name && route.may_have_fingerprint(&it.fingerprint))
    else {
        row(
            "sidecar",
            format_args!(
                "the one at {} has another route for it, or none; reload it",
                config.admin
            ),
        );
        return None;
    };
    let breaker = if status.is_breaker_open { "open" } else { "closed" };
    row(
        "sidecar",
        harmless(&format!(
            "at {}: the route is {}, its breaker is {breaker}, and {} loads are queued",
            config.admin, status.coverage, status.queued
        )),
    );
    row("filter", harmless(&status.filter));
    row("memory", harmless(status.memory.as_deref().unwrap_or("nothing")));
    status.slow_read.inspect(|it| row("slow read", it.summary()));
    Some(status.is_ruled_out)
}

async fn explain_build(parts: &Parts, redis: &Client, route: &Route, key: &[u8]) {
    let cached = show_redis(redis, ValueType::String, key).await;
    if let Some(value) = cached {
        row("encoding", Encoding::of(&value).name());
    }
    show_lease(parts, redis, key).await;
    if let Some(database) = parts.context.database.as_ref().filter(|_| route.config.has_tables()) {
        show_changes(
            route,
            key,
            inspect(&parts.context, &parts.table, database).await.ok().and_then(|it| it.survey),
        );
        let name = parts.context.cache.keyspace.beside(Companion::BuildRecord, key);
        if let Ok(Value::Text(record)) = redis.call(&[b"GET", &name]).await {
            let record: serde_json::Value = serde_json::from_slice(&record).unwrap_or_default();
            let [fresh, stale] = ["fresh", "stale"].map(|kind| {
                let by_deadline =
                    record[format!("{kind}_misses")].as_object().into_iter().flatten();
                let counts = by_deadline.map(|(_, it)| it).chain([&record[kind]]);
                counts.filter_map(|it| it.as_u64()).fold(0, u64::saturating_add)
            });
            row(
                "builds",
                format_args!(
                    "{} open, of which {stale} began before a change",
                    fresh.saturating_add(stale)
                ),
            );
        }
    }
    row("answer", match parts.table.spelling(route, key) {
        _ if route.config.kind.is_observed() => "the route only observes, so GET gives what Redis holds".into(),
        Spelling::Invalid(invalid) if route.config.on_invalid == OnInvalid::Error => format!("{invalid}, so a miss gets an error"),
        Spelling::Invalid(invalid) if route.config.on_invalid == OnInvalid::Absent => format!("{invalid}, so a miss gets {}", absence(&route.config)),
        _ if route.ownership(key) == Ownership::Foreign => "the key breaks its columns' types or the route's `params`, so it is the application's own, and no purge deletes it".into(),
        _ if !route.owns(key) => "a part holds a separator, so the key may be the application's own and is left alone; settle that with `pattern` or `except`".into(),
        Spelling::Alias(stored) => format!("a change of its row deletes {}, so under this spelling a value lasts a second at most", shown(&stored)),
        _ if route.config.absent.is_some() => format!("a miss gets {} if the filter rules the row out; otherwise the first reader gets nil, and the others wait for its write", absence(&route.config)),
        _ => "the route is client-loaded: on a miss the first reader gets nil, and the others wait for its write".into(),
    });
}

fn show_changes(route: &Route, key: &[u8], survey: Option<Survey>) {
    let mut lines = vec!["not followed, so a value lasts until its TTL or a delete".to_owned()];
    match survey {
        Some(survey) if survey.can_follow(route.id) => {
            let found = &survey.routes[&route.id];
            let values = route.plan().ok().and_then(|plan| plan.codec.params(key).ok());
            let values: Option<Vec<_>> =
                values.map(|all| all.iter().map(|it| shown(it.text().as_bytes())).collect());
            let dependencies = found.derivation.dependencies.iter().filter(|it| it.shapes_values);
            lines = vec!["followed, so a change to any of these deletes the key".into()];
            lines.extend(dependencies.map(|it| describe(it, &route.config, values.as_deref())));
            lines.extend(found.blind_spots.iter().map(|it| {
                format!("{}: other rows too, when they are updated or deleted, as the log lacks their old {}", it.table, it.column)
            }));
        }
        Some(survey) => {
            lines.extend(survey.routes[&route.id].own_obstacles());
            lines.splice(1..1, survey.obstacles);
        }
        None => {}
    }
    row("changes", lines.join("\n"));
}

async fn explain_load(
    parts: &Parts,
    redis: &Client,
    route: &Arc<Route>,
    key: &[u8],
    is_ruled_out: Option<bool>,
) -> Result<()> {
    let (cache, database) = (&parts.context.cache, parts.database()?);
    let settings = &route.config;
    let survey = inspect(&parts.context, &parts.table, database)
        .await
        .ok()
        .and_then(|findings| findings.survey);
    let mut cached = show_redis(redis, settings.value_type(), key).await;
    let plan = match route.plan() {
        Ok(plan) => plan,
        Err(why) => {
            row("postgres", why);
            return Ok(());
        }
    };
    let params = match plan.codec.params(key) {
        Ok(params) => params,
        Err(invalid) => {
            let reply = if settings.on_invalid == OnInvalid::Error {
                "an error".into()
            } else {
                absence(settings)
            };
            row("answer", format_args!("{invalid}, so a miss gets {reply} and costs no query"));
            return Ok(());
        }
    };
    let named = settings
        .key
        .placeholders()
        .iter()
        .zip(&params)
        .map(|(it, param)| format!("{} = {}", it.name, shown(param.text().as_bytes())));
    row("params", named.collect::<Vec<_>>().join(", "));
    let canonical = cache.routes().canonical_spelling(route, key);
    if let Some(canonical) = &canonical {
        row("stored as", shown(canonical));
        cached = cached.or(show_redis(redis, settings.value_type(), canonical).await);
    }
    let key = canonical.as_deref().unwrap_or(key);
    show_lease(parts, redis, key).await;
    row("sql", plan.sql().unwrap_or_default());
    let current = cache
        .loads
        .load(route, key, Priority::Normal, Instant::now() + database.settings.timeout)
        .await;
    row(
        "postgres",
        match &current {
            Ok(Some(value)) => shown_as(settings.value_type(), value),
            Ok(None) => "no row, or a NULL value".into(),
            Err(refusal) => {
                own_words(database, &plan, &params).await.unwrap_or(refusal.to_string())
            }
        },
    );
    show_changes(route, key, survey);
    let (read, is_same) = (settings.value_type().read_command(), |one: &Bytes, other: &Bytes| {
        is_same_value(settings.value_type(), one, other)
    });
    row("answer", read.to_owned() + &match (cached, current) {
        (Some(cached), Ok(Some(current))) if is_same(&cached, &current) => " gives Redis's value, which matches Postgres".into(),
        (Some(_), Ok(_)) => {
            " gives Redis's value, which DIFFERS from Postgres's: a client wrote it, or it is stale; `snowshed audit --repair` removes it".into()
        }
        (Some(_), Err(_)) => " gives Redis's value, which could not be checked".into(),
        (None, Ok(Some(_))) if is_ruled_out == Some(true) => format!(" gives {}, because this sidecar has yet to hear of the row", absence(settings)),
        (None, Ok(Some(_))) if is_ruled_out.is_some() => " loads Postgres's value".into(),
        (None, Ok(Some(_))) => " loads Postgres's value, unless a sidecar's filter or negative cache has yet to hear of the row".into(),
        (None, Ok(None)) => format!(" gives {}", absence(settings)),
        (None, Err(_)) => " gives the last known value or the fallback, if the route has one, and otherwise TRYAGAIN".to_owned(),
    });
    Ok(())
}

/// A sidecar leaves a row's data out of an error. Whoever has the database's login may see it.
async fn own_words(database: &Database, plan: &Plan, key: &[Param]) -> Option<String> {
    let mut connection = database.connect(Purpose::Load).await.ok()?;
    let error = connection.load(plan.load.as_ref()?, &[key]).await.err()?;
    connection.close().await;
    Some(error.to_string())
}

fn absence(route: &RouteConfig) -> String {
    let nothing = if route.value_type() == ValueType::Hash { "no fields" } else { "nil" };
    route
        .absent
        .as_ref()
        .map_or(nothing.into(), |text| format!("the route's `absent`, \"{}\"", shown(text)))
}

/// Gives the value, if it has that type.
async fn show_redis(redis: &Client, value_type: ValueType, key: &[u8]) -> Option<Bytes> {
    let (value, left) =
        (cached_value(redis, value_type, key).await, redis.call(&[b"PTTL", key]).await);
    let left = left
        .ok()
        .and_then(|left| u64::try_from(left.integer()?).ok())
        .map(|left| Duration::from_secs(left.div_ceil(1000)));
    let life = left
        .map_or("no TTL".into(), |left| format!("expires in {}", humantime::format_duration(left)));
    match &value {
        Ok(Some(value)) => row("redis", format_args!("{} ({life})", shown_as(value_type, value))),
        Ok(None) => row("redis", "nothing"),
        Err(failure) if failure.has_code("WRONGTYPE") => {
            let wanted = if value_type == ValueType::Hash { "hash" } else { "string" };
            row("redis", format_args!("something that is not a {wanted} ({life})"))
        }
        Err(failure) => row("redis", failure),
    }
    value.ok()?
}

async fn show_lease(parts: &Parts, redis: &Client, key: &[u8]) {
    if let Ok(Value::Text(holder)) =
        redis.call(&[b"GET", &parts.context.cache.keyspace.lease(key)]).await
    {
        row(
            "lease",
            if holder == "absent" {
                "a sidecar has just found no row"
            } else {
                "held: it is being loaded now"
            },
        );
    }
}
