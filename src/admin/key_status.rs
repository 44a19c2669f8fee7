//! `/explain`: what this process knows of one key. Invariant: asking changes nothing, and no value
//! is shown.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::status::SlowReadStatus;
use crate::cache::{Cache, FilterVerdict, LocalValue, Miss, Precheck};

#[derive(Default, Serialize, Deserialize)]
pub struct KeyStatus {
    pub route: String,
    pub fingerprint: String,
    pub coverage: String,
    pub filter: String,
    pub memory: Option<String>,
    /// Whether a miss would be answered as absent, with no query.
    pub is_ruled_out: bool,
    pub is_breaker_open: bool,
    pub queued: usize,
    pub slow_read: Option<SlowReadStatus>,
}

impl KeyStatus {
    /// `query` is `db=NUMBER&key=HEX`. Nothing if no route takes the key.
    pub fn of(cache: &Cache, query: &str) -> Option<Self> {
        let (db, key) = query.strip_prefix("db=")?.split_once("&key=")?;
        let (table, asked, now) = (cache.routes(), hex::decode(key).ok()?, Instant::now());
        let route = table.find(db.parse().ok()?, &asked)?;
        let key = table.canonical_spelling(route, &asked).unwrap_or(asked);
        let filter = match (route.filter_state(), route.filter.judge(&key)) {
            (state @ ("off" | "building"), _) => state,
            (_, FilterVerdict::MayExist) => "the row may exist",
            ("ready", _) => "there is no such row",
            _ => "there is probably no such row",
        };
        let memory = cache.local.fresh(route, &key, now).map(|value| match value {
            LocalValue::Absent => "it found no row",
            LocalValue::Copy { .. } => "a local copy",
            LocalValue::Unfilled(_) => "a value that it could not store",
            LocalValue::LastKnown(_) => "a last known value",
        });
        let shown = key.escape_ascii().to_string();
        Some(Self {
            route: route.name.clone(),
            fingerprint: route.fingerprint().into(),
            coverage: route.coverage().name().into(),
            filter: filter.into(),
            memory: memory.map(From::from),
            is_ruled_out: Precheck::of(cache, route, &key, Miss::Fill, now).rules_out(),
            is_breaker_open: cache.loads.is_breaker_open(route),
            queued: cache.loads.queued(route),
            slow_read: cache
                .slow_reads
                .list()
                .into_iter()
                .find(|it| it.key == shown)
                .map(|it| SlowReadStatus::of(it, true)),
        })
    }
}
