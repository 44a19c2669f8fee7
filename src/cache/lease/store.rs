//! Takes and settles leases, through the scripts in `lua/`.
//!
//! Invariant: no two leases on one key ever have the same token.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::lease::{Claim, LEASE_MARGIN, Lease, Settled, Settlement};
use super::script_batch::{ScriptBatcher, milliseconds};
use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;
use crate::config::ValueType;
use crate::redis::{Client, Companion, Failure, LARGEST_SHARED, Script};
use crate::resp::Value;

/// In milliseconds: long enough for the other sidecars' next look, and too short for a flood to
/// fill Redis.
const ABSENT_MARK: &str = "200";
const USUAL_REFRESH_WINDOW: Duration = Duration::from_secs(5);

pub struct LeaseStore {
    cache: Arc<Cache>,
    redis: Client,
    strings: Scripts,
    hashes: Scripts,
    holder: u64,
    issued: Cell<u64>,
}

struct Scripts {
    acquire: ScriptBatcher,
    renew: Script,
    settle: ScriptBatcher,
}

/// The scripts for one type of value, which the file `$access` reads and writes.
macro_rules! scripts {
    ($access:literal, $cache:expr, $redis:expr) => {
        Scripts {
            acquire: ScriptBatcher::new(
                concat!(include_str!($access), include_str!("lua/acquire.lua")),
                &[Companion::Lease],
                $cache,
                $redis,
            ),
            renew: Script::new(concat!(include_str!($access), include_str!("lua/renew.lua"))),
            settle: ScriptBatcher::new(
                concat!(include_str!($access), include_str!("lua/settle.lua")),
                &[Companion::Lease],
                $cache,
                $redis,
            )
            .gathering(),
        }
    };
}

impl LeaseStore {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            cache: cache.clone(),
            redis: redis.clone(),
            strings: scripts!("lua/string.lua", cache, redis),
            hashes: scripts!("lua/hash.lua", cache, redis),
            holder: RandomState::new().hash_one(0),
            issued: Cell::new(0),
        }
    }

    pub fn lease_life(&self) -> Duration {
        self.cache.loads.timeout + LEASE_MARGIN
    }

    /// The most time that a key may have left when its refresh begins.
    pub fn longest_refresh_window(&self) -> Duration {
        self.lease_life().max(USUAL_REFRESH_WINDOW)
    }

    fn scripts(&self, route: &Route) -> &Scripts {
        match route.config.kind.loading().value_type {
            ValueType::String => &self.strings,
            ValueType::Hash => &self.hashes,
        }
    }

    /// One call grants a key once at most, so its keys can share a token.
    fn token(&self) -> Bytes {
        self.issued.update(|count| count + 1);
        format!("{:x}.{:x}", self.holder, self.issued.get()).into()
    }

    pub async fn acquire(
        &self,
        route: &Route,
        key: &Bytes,
        life: Duration,
    ) -> Result<Claim, Failure> {
        let opening = || vec![self.token(), milliseconds(life)];
        let (answer, token) = self.scripts(route).acquire.call(route, opening, key, &[]).await?;
        Ok(match answer {
            Value::Text(value) => Claim::Value(value),
            Value::Integer(1) => Claim::Granted(Lease { token, digest: Bytes::new() }),
            Value::Integer(2) => Claim::Absent,
            Value::Integer(3) => Claim::Occupied,
            _ => Claim::HeldElsewhere,
        })
    }

    /// Takes and gives up a lease in each route's database, on a key of snowshed's own.
    pub async fn try_leases(&self) -> Result<(), Failure> {
        for route in self.cache.routes().iter() {
            let key = self.cache.keyspace.feed("trial").into();
            if let Claim::Granted(lease) = self.acquire(route, &key, Duration::from_secs(1)).await?
            {
                self.settle(route, &key, lease, Settlement::Release).await?;
            }
        }
        Ok(())
    }

    /// The lease on a key that has at most `window` left, unless someone has seen to it.
    pub async fn acquire_for_refresh(
        &self,
        route: &Route,
        key: &[u8],
        life: Duration,
        window: Duration,
    ) -> Option<Lease> {
        let (name, token) = (Bytes::from(self.cache.keyspace.lease(key)), self.token());
        let arguments = [&token[..], &milliseconds(life), &milliseconds(window)];
        match self
            .redis
            .in_db(route.config.db)
            .eval(&self.scripts(route).renew, &[key, &name], &arguments)
            .await
        {
            Ok(Value::Text(digest)) => {
                Some(Lease { token, digest: Bytes::copy_from_slice(&digest) })
            }
            _ => None,
        }
    }

    /// Gives the lease up, storing what was found if it still stands.
    pub async fn settle(
        &self,
        route: &Route,
        key: &Bytes,
        Lease { token, digest }: Lease,
        settlement: Settlement,
    ) -> Result<Settled, Failure> {
        let mut digits = itoa::Buffer::new();
        let (life, value): (_, &[u8]) = match &settlement {
            Settlement::Value(value, Some(life)) => (digits.format(life.as_millis() as u64), value),
            Settlement::Value(value, None) => ("forever", value),
            Settlement::Absent => ("absent", ABSENT_MARK.as_bytes()),
            Settlement::Release => ("release", b""),
        };
        let (script, mut arguments) =
            (&self.scripts(route).settle, [&token, &digest, life.as_bytes(), value]);
        let opening = || vec![milliseconds(self.longest_refresh_window())];
        let answer = script.call(route, opening, key, &arguments).await;
        if value.len() > LARGEST_SHARED && answer.is_err() {
            arguments[2..].copy_from_slice(&[b"release", b""]);
            Box::pin(script.call(route, opening, key, &arguments)).await.ok();
        }
        Ok(match answer?.0 {
            Value::Integer(1) => Settled::Stored,
            Value::Integer(2) => Settled::NotStored,
            _ => Settled::Refused,
        })
    }
}
