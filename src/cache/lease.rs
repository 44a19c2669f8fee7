//! The right to fill one key, held in Redis, so that it counts across the fleet.
//!
//! Invariant: a value is stored only if its lease has stood since before its query began. Every
//! invalidation removes the lease, so a value from before a change cannot be stored after it.

use std::cell::Cell;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use super::Reader;
use super::convoy::Depot;
use crate::redis::{Client, Failure, LARGEST_SHARED, Script};
use crate::resp::Value;
use crate::route::RouteId;

/// In milliseconds: long enough for the other sidecars' next look, and too short for a flood to
/// fill Redis.
const ABSENT_MARK: &str = "200";

/// One thread's dealings in leases.
pub struct Leases {
    acquire: Rc<Script>,
    renew: Script,
    settle: Rc<Script>,
    /// For each route.
    acquiring: Vec<Depot>,
    settling: Vec<Depot>,
    holder: u64,
    issued: Cell<u64>,
}

impl Leases {
    pub fn new(routes: usize) -> Self {
        let depots = || (0..routes).map(|_| Depot::default()).collect();
        Self {
            acquire: Rc::new(Script::new(include_str!("lua/acquire.lua"))),
            renew: Script::new(include_str!("lua/renew.lua")),
            settle: Rc::new(Script::new(include_str!("lua/settle.lua"))),
            acquiring: depots(),
            settling: depots(),
            holder: RandomState::new().hash_one(0),
            issued: Cell::new(0),
        }
    }

    /// One call grants a key once at most, so its keys can share a token.
    fn token(&self) -> Bytes {
        self.issued.update(|count| count + 1);
        format!("{:x}.{:x}", self.holder, self.issued.get()).into()
    }
}

pub struct Lease {
    name: Bytes,
    token: Bytes,
    /// Of the value that a refresh replaces; empty for a miss.
    digest: Bytes,
}

impl Lease {
    /// Whether this is a refresh, and storing `found` would change what readers get.
    pub fn would_replace(&self, found: Option<&[u8]>) -> bool {
        let is_the_same =
            |value| sha1_smol::Sha1::from(value).hexdigest().as_bytes() == self.digest;
        !self.digest.is_empty() && !found.is_some_and(is_the_same)
    }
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

pub enum Settlement {
    Value(Bytes, Option<Duration>),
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

fn milliseconds(duration: Duration) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(duration.as_millis() as u64).as_bytes())
}

impl Reader {
    pub(super) async fn acquire(
        &self,
        route: RouteId,
        key: &Bytes,
        life: Duration,
    ) -> Result<Claim, Failure> {
        let (leases, name) = (&self.leases, self.cache.keyspace.lease(key).into());
        let opening = || vec![leases.token(), milliseconds(life)];
        let redis = &self.redis[route];
        let attempt = async || {
            let seat =
                leases.acquiring[route].join(redis, &leases.acquire, key, &name, opening, []);
            Ok((seat.answer().await?, seat.first_argument))
        };
        let (answer, token) = redis.topology.minding_slots(attempt).await?;
        Ok(match answer {
            Value::Text(value) => Claim::Value(value),
            Value::Integer(1) => Claim::Granted(Lease { name, token, digest: Bytes::new() }),
            Value::Integer(2) => Claim::Absent,
            Value::Integer(3) => Claim::Occupied,
            _ => Claim::HeldElsewhere,
        })
    }

    /// Takes and gives up a lease in each route's database, on a key of snowshed's own.
    pub async fn try_leases(&self) -> Result<(), Failure> {
        for route in 0..self.cache.routes.len() {
            let key = self.cache.keyspace.feed("trial").into();
            if let Claim::Granted(lease) = self.acquire(route, &key, Duration::from_secs(1)).await?
            {
                self.settle(route, &key, lease, Settlement::Release).await?;
            }
        }
        Ok(())
    }

    /// The lease on a key that has at most `window` left, unless someone has seen to it.
    pub(super) async fn acquire_for_refresh(
        &self,
        route: RouteId,
        key: &[u8],
        life: Duration,
        window: Duration,
    ) -> Option<Lease> {
        let (name, token) = (Bytes::from(self.cache.keyspace.lease(key)), self.leases.token());
        let arguments = [&token[..], &milliseconds(life), &milliseconds(window)];
        match self.redis[route].eval(&self.leases.renew, &[key, &name], &arguments).await {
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
        key: &Bytes,
        Lease { name, token, digest }: Lease,
        settlement: Settlement,
    ) -> Result<Settled, Failure> {
        let (life, value) = match settlement {
            Settlement::Value(value, life) => (life.map_or("forever".into(), milliseconds), value),
            Settlement::Absent => ("absent".into(), ABSENT_MARK.into()),
            Settlement::Release => ("release".into(), Bytes::new()),
        };
        let (leases, is_large) = (&self.leases, value.len() > LARGEST_SHARED);
        let send = |redis: &Client, life: Bytes, value: Bytes| {
            leases.settling[route].join(
                redis,
                &leases.settle,
                key,
                &name,
                Vec::new,
                [token.clone(), digest.clone(), life, value],
            )
        };
        let redis = if is_large { self.redis[route].apart() } else { self.redis[route].clone() };
        let attempt = async || send(&redis, life.clone(), value.clone()).answer().await;
        let answer = redis.topology.minding_slots(attempt).await;
        if is_large && answer.is_err() {
            send(&self.redis[route], "release".into(), Bytes::new()).answer().await.ok();
        }
        Ok(match answer? {
            Value::Integer(1) => Settled::Stored,
            Value::Integer(2) => Settled::NotStored,
            _ => Settled::Refused,
        })
    }
}
