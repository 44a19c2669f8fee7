//! Takes and settles leases, through the scripts in `lua/`.
//!
//! Invariant: no two leases on one key ever have the same token.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::lease::{Claim, Lease, Settled, Settlement};
use super::script_batch::ScriptBatcher;
use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;
use crate::config::RouteId;
use crate::redis::{Client, Failure, LARGEST_SHARED, Script};
use crate::resp::Value;

/// In milliseconds: long enough for the other sidecars' next look, and too short for a flood to
/// fill Redis.
const ABSENT_MARK: &str = "200";

pub struct LeaseStore {
    cache: Arc<Cache>,
    redis: Client,
    acquire: Rc<Script>,
    renew: Script,
    settle: Rc<Script>,
    routes: RefCell<BTreeMap<RouteId, Rc<RouteBatchers>>>,
    holder: u64,
    issued: Cell<u64>,
}

/// One route's connection and open batches.
struct RouteBatchers {
    redis: Client,
    acquiring: ScriptBatcher,
    settling: ScriptBatcher,
}

impl LeaseStore {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        Self {
            cache: cache.clone(),
            redis: redis.clone(),
            acquire: Rc::new(Script::new(include_str!("lua/acquire.lua"))),
            renew: Script::new(include_str!("lua/renew.lua")),
            settle: Rc::new(Script::new(include_str!("lua/settle.lua"))),
            routes: RefCell::default(),
            holder: RandomState::new().hash_one(0),
            issued: Cell::new(0),
        }
    }

    fn batchers(&self, route: &Route) -> Rc<RouteBatchers> {
        let (acquiring, settling) = Default::default();
        let new = || {
            Rc::new(RouteBatchers { redis: self.redis.in_db(route.config.db), acquiring, settling })
        };
        self.routes.borrow_mut().entry(route.id).or_insert_with(new).clone()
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
        let (batchers, name) = (self.batchers(route), self.cache.keyspace.lease(key).into());
        let opening = || vec![self.token(), milliseconds(life)];
        let redis = &batchers.redis;
        let attempt = async || {
            let entry = batchers.acquiring.join(redis, &self.acquire, key, &name, opening, []);
            Ok((entry.answer().await?, entry.first_argument))
        };
        let (answer, token) = redis.topology.minding_slots(attempt).await?;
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
        for route in self.cache.routes.iter() {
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
        match self.batchers(route).redis.eval(&self.renew, &[key, &name], &arguments).await {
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
        let (life, value) = match settlement {
            Settlement::Value(value, life) => (life.map_or("forever".into(), milliseconds), value),
            Settlement::Absent => ("absent".into(), ABSENT_MARK.into()),
            Settlement::Release => ("release".into(), Bytes::new()),
        };
        let (batchers, is_large) = (self.batchers(route), value.len() > LARGEST_SHARED);
        let name = self.cache.keyspace.lease(key).into();
        let send = |redis: &Client, life: Bytes, value: Bytes| {
            batchers.settling.join(
                redis,
                &self.settle,
                key,
                &name,
                Vec::new,
                [token.clone(), digest.clone(), life, value],
            )
        };
        let redis = if is_large { batchers.redis.apart() } else { batchers.redis.clone() };
        let attempt = async || send(&redis, life.clone(), value.clone()).answer().await;
        let answer = redis.topology.minding_slots(attempt).await;
        if is_large && answer.is_err() {
            send(&batchers.redis, "release".into(), Bytes::new()).answer().await.ok();
        }
        Ok(match answer? {
            Value::Integer(1) => Settled::Stored,
            Value::Integer(2) => Settled::NotStored,
            _ => Settled::Refused,
        })
    }
}

fn milliseconds(duration: Duration) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(duration.as_millis() as u64).as_bytes())
}
