//! The digests by which sidecars tell whether they mean the same by a route.
//!
//! Invariant: they are stored, so the same settings must give the same digest in every release.

use crate::analysis::Reach;
use crate::config::{RouteConfig, Source, ValueType};
use crate::key::Rule;
use crate::postgres::{DATE_STYLE, Database, UTC};

/// A digest of the settings that decide which keys a purge removes. It is stored.
pub fn ownership_fingerprint(route: &RouteConfig) -> String {
    let rule = |it: &Rule| {
        serde_json::json!([
            it.min,
            it.max,
            it.pattern.as_ref().map(|it| it.0.as_str()),
            it.max_length,
            it.values
        ])
    };
    let rules: Vec<_> = route.rules.iter().map(rule).collect();
    let settings = serde_json::json!([rules, route.except.globs(), route.redis_type_name()]);
    sha1_smol::Sha1::from(settings.to_string()).hexdigest()[..8].to_owned()
}

/// Covers what decides a key's value, and nothing else. It is stored, so it must not change.
/// `is_in_utc` is of the database's own time zone.
pub fn fingerprint(route: &RouteConfig, database: Option<&Database>, is_in_utc: bool) -> String {
    let tables = route.declared().into_iter().map(|it| (it.table, it.columns));
    let tables: Vec<_> = tables.collect();
    let mut sql = match &route.source {
        Source::Table { table, value, condition } => serde_json::json!([table, value, condition]),
        Source::Query { query, .. } => serde_json::json!([query, tables]),
        Source::Client(it) if !it.has_tables() => serde_json::Value::Null,
        // A leader that only observes deletes nothing, and so must not vouch for one who does not.
        Source::Client(_) => {
            serde_json::json!({ "client": tables, "observe": route.kind.is_observed() })
        }
    };
    if let Some(client) = route.client().filter(|it| !it.reads.is_empty()) {
        sql = serde_json::json!({ "reads": client.reads, "beside": sql });
    }
    if route.kind.loading().value_type == ValueType::Hash {
        sql = serde_json::json!({ "hash": sql });
    }
    // A leader without these would not delete every key that a change touches.
    let reach = reach_beyond_columns(route);
    if !reach.is_empty() {
        sql = serde_json::json!({ "values": sql, "reach": reach });
    }
    // An eventual sidecar lets a suspect fill stay for a second.
    if route.kind.serving().strict && route.kind.is_guarded() {
        sql = serde_json::json!({ "strict": sql });
    }
    if let Some(session) = database.map(|it| &it.session) {
        let is_as_utc = !session.has_chosen_time_zone && (is_in_utc || !route.kind.is_sql());
        let time_zone = if is_as_utc { Some(UTC) } else { session.time_zone.as_deref() };
        if time_zone != Some(UTC) || session.date_style != DATE_STYLE {
            sql = serde_json::json!([sql, time_zone, session.date_style]);
        }
    }
    sha1_smol::Sha1::from(sql.to_string()).hexdigest()[..16].to_owned()
}

pub fn keys_fingerprint(route: &RouteConfig) -> String {
    let keys = match &route.source {
        Source::Table { .. } => serde_json::Value::Null,
        Source::Query { keys, .. } => serde_json::json!(keys),
        Source::Client(it) => serde_json::json!([it.keys, it.table, route.filter != Some(false)]),
    };
    sha1_smol::Sha1::from(keys.to_string()).hexdigest()[..16].to_owned()
}

/// The same on the sidecars whose filters need the same changes followed.
pub fn listing_fingerprint(route: &RouteConfig) -> String {
    sha1_smol::Sha1::from(route.source.keys().unwrap_or_default()).hexdigest()[..8].to_owned()
}

/// What leads from a row to its keys, besides the names of its columns.
fn reach_beyond_columns(route: &RouteConfig) -> Vec<serde_json::Value> {
    let dependencies = route.declared();
    let indirect = dependencies.iter().enumerate().filter_map(|(at, it)| match &it.reach {
        Reach::Lookup { sql: lookup, .. } => Some(serde_json::json!([at, lookup])),
        Reach::Placeholders(held) if held.len() < route.rules.len() => {
            Some(serde_json::json!([at, held]))
        }
        _ => None,
    });
    let mut reach: Vec<_> = indirect.collect();
    let may_enumerate = !reach.is_empty();
    for (at, rule) in route.rules.iter().enumerate() {
        if may_enumerate && rule.is_enumerable() {
            reach.push(serde_json::json!({ "at": at, "among": [rule.values, rule.min, rule.max] }));
        }
        if rule.ignores_case {
            reach.push(serde_json::json!({ "ignores_case": at }));
        }
        if rule.encoding.is_some() {
            reach.push(serde_json::json!({ "url": at }));
        }
    }
    reach
}
