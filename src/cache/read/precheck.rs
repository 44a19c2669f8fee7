//! The answers to a miss that need no I/O: validation, the filter and the local cache.
//!
//! Invariant: while the feed does not vouch for a route, its filter rejects nothing. What is
//! remembered says "no such row" only once every earlier commit has been heard of.

use std::time::Instant;

use bytes::Bytes;

use super::answer::{Answer, StoredValue};
use crate::cache::cache::Cache;
use crate::cache::filter::bloom::FilterVerdict;
use crate::cache::load::scheduler::{Priority, Refusal};
use crate::cache::local::local_cache::{LocalCache, LocalValue};
use crate::cache::routes::route::Route;
use crate::cache::routes::table::Spelling;
use crate::config::OnInvalid;
use crate::key::Invalid;
use crate::metrics::Served;

/// What a miss may do.
#[derive(Clone, Copy, PartialEq)]
pub enum Miss {
    Fill,
    /// The client watches the key, so a fill would abort its transaction.
    LeaveUnfilled,
    /// Only Postgres is believed.
    Bypass,
    /// Redis has a value that is about to expire, and this reader may be the one to rebuild it.
    Refresh,
}

/// Whether this process has applied every commit that was made before a read arrived.
#[derive(Clone, Copy, PartialEq)]
pub enum Heard {
    Everything,
    /// The barrier can tell.
    NotAsked,
    /// The barrier has failed, or the feed does not vouch for the route.
    Unknown,
}

pub enum Precheck {
    Answered(Answer, Served),
    Invalid(Invalid),
    /// The row is stored under this key.
    Alias(Vec<u8>),
    Load(Priority),
    /// It seems to be absent. Ask again after the barrier.
    Unconfirmed,
}

impl Precheck {
    pub fn of(cache: &Cache, route: &Route, key: &[u8], miss: Miss, now: Instant) -> Self {
        if !route.config.kind.is_sql() {
            return Self::of_built_key(cache, route, key, miss, now);
        }
        match cache.routes().spelling(route, key) {
            Spelling::Stored => Self::of_valid_key(&cache.local, route, key, miss, now),
            Spelling::Alias(stored) => Self::Alias(stored),
            Spelling::Invalid(invalid) => Self::Invalid(invalid),
            Spelling::Unknown(why) => {
                Self::Answered(Answer::Failed(Refusal::Failed(why)), Served::Failed)
            }
        }
    }

    /// Only the route's `absent` keeps the application from looking for a row that is not there.
    fn of_built_key(cache: &Cache, route: &Route, key: &[u8], miss: Miss, now: Instant) -> Self {
        let config = &route.config;
        if !config.kind.is_guarded() || miss == Miss::Refresh {
            return Self::Load(Priority::Normal);
        }
        if let Some(LocalValue::Unfilled(value)) = cache.local.fresh(route, key, now) {
            let value = StoredValue::new(Bytes::from_owner(value));
            return Self::Answered(Answer::Value(value), Served::Local);
        }
        let precheck = match cache.routes().spelling(route, key) {
            Spelling::Stored => Self::of_valid_key(&cache.local, route, key, miss, now),
            Spelling::Invalid(invalid) => Self::Invalid(invalid),
            Spelling::Alias(_) | Spelling::Unknown(_) => Self::Load(Priority::Normal),
        };
        match (&precheck, config.on_invalid, &config.absent) {
            (Self::Invalid(_), OnInvalid::Error, _) => precheck,
            (Self::Invalid(_), OnInvalid::Build, _)
            | (Self::Invalid(_) | Self::Answered(Answer::Absent, _), _, None) => {
                Self::Load(Priority::Low)
            }
            _ => precheck,
        }
    }

    pub fn of_valid_key(
        local: &LocalCache,
        route: &Route,
        key: &[u8],
        miss: Miss,
        now: Instant,
    ) -> Self {
        if miss == Miss::Bypass {
            return Self::Load(Priority::Normal);
        }
        let is_vouched_for = !route.coverage().is_doubtful();
        let priority = match route.filter.judge(key) {
            FilterVerdict::MayExist => Priority::Normal,
            FilterVerdict::Absent if is_vouched_for => {
                return Self::Answered(Answer::Absent, Served::Filter);
            }
            FilterVerdict::Absent | FilterVerdict::ProbablyAbsent => Priority::Low,
        };
        match local.fresh(route, key, now) {
            Some(LocalValue::Absent) => Self::Answered(Answer::Absent, Served::Negative),
            Some(LocalValue::Unfilled(value)) => Self::Answered(
                Answer::Value(StoredValue::new(Bytes::from_owner(value))),
                Served::Local,
            ),
            _ => Self::Load(priority),
        }
    }

    /// A row may have been inserted since the feed last spoke.
    pub fn confirmed(self, route: &Route, heard: impl FnOnce() -> Heard) -> Self {
        if !matches!(self, Self::Answered(Answer::Absent, _)) || !route.confirms_absence() {
            return self;
        }
        match heard() {
            Heard::Everything => self,
            Heard::NotAsked => Self::Unconfirmed,
            Heard::Unknown => Self::Load(Priority::Low),
        }
    }

    /// Whether the key is known to have no row.
    pub fn rules_out(&self) -> bool {
        matches!(self, Self::Invalid(_) | Self::Answered(_, Served::Filter | Served::Negative))
    }
}
