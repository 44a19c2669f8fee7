//! The right to fill one key, held in Redis, so that it counts across the fleet.
//!
//! Invariant: a value is stored only if its lease has stood since before its query began. Every
//! invalidation removes the lease, so a value from before a change cannot be stored after it.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;

use super::Reader;
use crate::redis::{Failure, Script};
use crate::resp::Value;
use crate::route::RouteId;

/// Long enough for the other sidecars' next look, and too short for a flood to fill Redis.
const ABSENT_MARK: Duration = Duration::from_millis(200);

pub struct Leases {
    acquire: Script,
    renew: Script,
    settle: Script,
    process: u64,
    issued: AtomicU64,
}

impl Leases {
    pub fn new() -> Self {
        Self {
            acquire: Script::new(include_str!("lua/acquire.lua")),
            renew: Script::new(include_str!("lua/renew.lua")),
            settle: Script::new(include_str!("lua/settle.lua")),
            process: RandomState::new().hash_one(0),
            issued: AtomicU64::new(0),
        }
    }

    fn token(&self) -> String {
        format!("{:x}.{:x}", self.process, self.issued.fetch_add(1, Relaxed))
    }
}

pub struct Lease {
    name: Vec<u8>,
    token: String,
    /// Of the value that a refresh replaces; empty for a miss.
    digest: Bytes,
}

pub enum Claim {
    Granted(Lease),
    HeldElsewhere,
    /// The value has appeared.
    Value(Bytes),
    /// Another sidecar has just found no row.
    Absent,
    /// The key holds something that is not a string.
    Occupied,
}

pub enum Settlement<'a> {
    Value(&'a [u8], Option<Duration>),
    Absent,
    Release,
}

#[derive(PartialEq)]
pub enum Settled {
    Stored,
    /// The lease still stood, but Redis had no room.
    NotStored,
    Refused,
}

fn milliseconds(duration: Duration) -> String {
    duration.as_millis().to_string()
}

impl Reader {
    pub(super) async fn acquire(
        &self,
        route: RouteId,
        key: &[u8],
        life: Duration,
    ) -> Result<Claim, Failure> {
        let (name, token, life) =
            (self.cache.keyspace.lease(key), self.cache.leases.token(), milliseconds(life));
        Ok(
            match self.redis[route]
                .eval(
                    &self.cache.leases.acquire,
                    &[key, &name],
                    &[token.as_bytes(), life.as_bytes()],
                )
                .await?
            {
                Value::Text(value) => Claim::Value(value),
                Value::Integer(1) => Claim::Granted(Lease { name, token, digest: Bytes::new() }),
                Value::Integer(2) => Claim::Absent,
                Value::Integer(3) => Claim::Occupied,
                _ => Claim::HeldElsewhere,
            },
        )
    }

    /// The lease on a key that has at most `window` left, unless someone has seen to it.
    pub(super) async fn acquire_for_refresh(
        &self,
        route: RouteId,
        key: &[u8],
        life: Duration,
        window: Duration,
    ) -> Option<Lease> {
        let (name, token) = (self.cache.keyspace.lease(key), self.cache.leases.token());
        let [life, window] = [life, window].map(milliseconds);
        let arguments = [&token, &life, &window].map(|text| text.as_bytes());
        match self.redis[route].eval(&self.cache.leases.renew, &[key, &name], &arguments).await {
            Ok(Value::Text(digest)) => {
                Some(Lease { name, token, digest: Bytes::copy_from_slice(&digest) })
            }
            _ => None,
        }
    }

    /// Gives the lease up, storing what was found if it still stands.
    pub(super) async fn settle(
        &self,
        route: RouteId,
        key: &[u8],
        lease: Lease,
        settlement: Settlement<'_>,
    ) -> Result<Settled, Failure> {
        let (kind, life, value) = match settlement {
            Settlement::Value(value, life) => ("value", life.unwrap_or_default(), value),
            Settlement::Absent => ("absent", ABSENT_MARK, &[][..]),
            Settlement::Release => ("release", Duration::ZERO, &[][..]),
        };
        let life = milliseconds(life);
        let arguments =
            [lease.token.as_bytes(), &lease.digest, kind.as_bytes(), life.as_bytes(), value];
        Ok(
            match self.redis[route]
                .eval(&self.cache.leases.settle, &[key, &lease.name], &arguments)
                .await?
            {
                Value::Integer(1) => Settled::Stored,
                Value::Integer(2) => Settled::NotStored,
                _ => Settled::Refused,
            },
        )
    }
}
