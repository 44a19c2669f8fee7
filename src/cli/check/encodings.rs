//! Whether what a route would give is in the encoding that Redis holds for it already.
//!
//! Invariant: it looks at a bounded sample, and prints no value.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::report::Report;
use crate::app::Parts;
use crate::cache::{Ownership, Priority, Route};
use crate::cli::terminal::short_list;
use crate::config::{Config, Source, ValueType};
use crate::key::glob_of_any;
use crate::learning::Encoding;
use crate::redis::{Client, Failure};

/// In each database.
const SAMPLE: usize = 100_000;
const KEYS_PER_ROUTE: usize = 10;
const MOST_NAMED: usize = 5;

/// It goes by the keys that it has found by `deadline`.
pub async fn check_encodings(
    config: &Config,
    parts: &Parts,
    routes: impl Iterator<Item = &Arc<Route>>,
    deadline: Option<Instant>,
    report: &mut Report,
) -> Result<(), Failure> {
    let is_checked = |route: &&Arc<Route>| route.config.has_tables();
    let mut routes: Vec<_> = routes.filter(is_checked).map(|it| (it, Vec::new())).collect();
    routes.sort_by_key(|(route, _)| route.config.db);
    for in_db in routes.chunk_by_mut(|(a, _), (b, _)| a.config.db == b.config.db) {
        let redis = parts.redis.in_db(in_db[0].0.config.db);
        let pattern =
            glob_of_any(&in_db.iter().map(|(it, _)| it.config.key.prefix()).collect::<Vec<_>>());
        let mut in_doubt = BTreeSet::new();
        let visit = |page: Vec<Bytes>| {
            for (route, keys) in in_db.iter_mut() {
                let is_in_doubt = |key: &Bytes| {
                    parts.table.leads_to(route, key) && route.ownership(key) == Ownership::Doubtful
                };
                if route.expects_feed() && page.iter().any(is_in_doubt) {
                    in_doubt.insert(route.name.clone());
                }
                let own =
                    page.iter().filter(|key| parts.table.leads_to(route, key) && route.owns(key));
                keys.extend(own.take(KEYS_PER_ROUTE - keys.len()).cloned());
            }
            in_db.iter().any(|(_, keys)| keys.len() < KEYS_PER_ROUTE)
                && deadline.is_none_or(|it| Instant::now() < it)
        };
        redis.sample(&pattern, SAMPLE, visit).await?;
        for name in &in_doubt {
            report.warning(format_args!(
        "route {name:?}: some keys in Redis have a separator in a part, so a purge leaves them; allow it with `pattern` in `params`, or list them in `except`"
    ));
        }
        let is_unmatched = |(route, keys): &&(&Arc<Route>, Vec<Bytes>)| {
            keys.is_empty() && !in_doubt.contains(&route.name)
        };
        let unmatched: Vec<_> = in_db
            .iter()
            .filter(is_unmatched)
            .map(|(route, _)| format!("{:?}", route.name))
            .collect();
        // A sample that was cut short says nothing of what is not in it.
        if deadline.is_none()
            && !unmatched.is_empty()
            && has_applications_keys(&redis, parts).await?
        {
            report.warning(format_args!(
                "no sampled key in Redis matches {}; if the application uses them already, compare `key` and `db` with what `snowshed init --from-redis` finds",
                short_list(&unmatched, MOST_NAMED)
            ));
        }
        for (route, keys) in in_db {
            let held = Encoding::commonest(&redis, keys).await?;
            let place = parts.place(config, route, "key");
            if has_another_type(&redis, route, keys).await? && !route.config.kind.is_observed() {
                report.fault(format_args!("{place}route {:?}: most of its keys in Redis hold another type than a {}; set `type`, or if they are not the route's, list them in `except`", route.name, route.config.redis_type_name()));
                continue;
            }
            let is_counter = held == Some(Encoding::Number);
            if !route.config.kind.is_sql() && (is_counter || !redis.mostly_expire(keys).await) {
                report.warning(format_args!(
                    "route {:?}: its keys have no TTL, or hold numbers; unless it only observes it deletes them, so be sure that the application can rebuild them",
                    route.name
                ));
            }
            if let Some(held) = held.filter(|held| held.is_a_frameworks()) {
                check_route(parts, place, route, keys, held, report).await;
            }
        }
    }
    Ok(())
}

/// In an empty Redis, no route can match anything yet.
async fn has_applications_keys(redis: &Client, parts: &Parts) -> Result<bool, Failure> {
    let mut has_some = false;
    let visit = |page: Vec<Bytes>| {
        has_some = page.iter().any(|key| !parts.context.cache.keyspace.is_own(key));
        !has_some
    };
    redis.sample(b"*", SAMPLE, visit).await.map(|()| has_some)
}

async fn check_route(
    parts: &Parts,
    place: &str,
    route: &Arc<Route>,
    keys: &[Bytes],
    held: Encoding,
    report: &mut Report,
) {
    let (name, held_name) = (&route.name, held.name());
    // Small values are often left uncompressed, and PHP reads either of its forms.
    let is_mixed = matches!(held, Encoding::Compressed | Encoding::Igbinary);
    let differs = |value: &[u8]| Encoding::of(value).name() != held_name && !is_mixed;
    if route.config.absent.as_deref().is_some_and(differs) && !route.config.kind.is_observed() {
        report.fault(format_args!(
            "{place}route {name:?}: Redis holds {held_name}, and `absent` is not in that encoding; set it to what the application stores for none"
        ));
    }
    if route.config.kind.is_sql()
        && loaded_encoding(parts, route, keys).await.is_some_and(|it| it.name() != held_name)
    {
        report.fault(format_args!(
            "{place}route {name:?}: Redis holds {held_name} under its keys, and the application would fail on what the route's SQL makes; let it go on building them, with loader = \"client\" and a `table` or `depends_on`"
        ));
    }
}

async fn loaded_encoding(parts: &Parts, route: &Arc<Route>, keys: &[Bytes]) -> Option<Encoding> {
    if matches!(route.config.source, Source::Table { value: None, .. }) {
        return Some(Encoding::Json);
    }
    let loads = &parts.context.cache.loads;
    for key in keys {
        let loaded = loads.load(route, key, Priority::Normal, Instant::now() + loads.timeout).await;
        if let Some(value) = loaded.ok()? {
            return Some(Encoding::of(&value));
        }
    }
    None
}

/// One key alone, such as `user:ranking`, says nothing of the rest.
async fn has_another_type(redis: &Client, route: &Route, keys: &[Bytes]) -> Result<bool, Failure> {
    let Some(wanted) = route.config.redis_type() else { return Ok(false) };
    let mut others = 0;
    for key in keys {
        let read: &[&[u8]] = match wanted {
            ValueType::String => &[b"GET", key],
            ValueType::Hash => &[b"HGET", key, b""],
        };
        match redis.call(read).await {
            Err(failure) if failure.has_code("WRONGTYPE") => others += 1,
            outcome => drop(outcome?),
        }
    }
    Ok(others > 1 && others * 2 > keys.len())
}
