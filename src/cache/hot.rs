//! What a key earns by being read often: a copy in this process, and a reload before it expires.
//!
//! Invariant: all of it happens behind the reader's back. A hit costs one table cell.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::gate::Lane;
use super::heat::{Attention, Spot};
use super::memory::Fact;
use super::{Coverage, Permit, Reader};
use crate::config::Expiry;
use crate::metrics::Served;
use crate::resp;
use crate::route::RouteId;

const HITS_TO_COPY: u16 = 2;
const HITS_TO_REFRESH: u16 = 8;
const MAX_READERS: usize = 8;
/// For a key with no TTL.
const LONGEST_COPY: Duration = Duration::from_secs(600);
/// A key can be replaced by one with a shorter TTL, so it is looked at again this often.
const LONGEST_QUIET: Duration = Duration::from_secs(10);

const LONGEST_WINDOW: Duration = Duration::from_secs(5);
const LAST_MOMENT: Duration = Duration::from_millis(250);

impl Reader {
    /// Counts a hit that Redis has just given to `permit`'s holder.
    #[inline]
    pub fn hit(self: &Rc<Self>, route: RouteId, key: &[u8], size: usize, permit: &Permit) {
        let (config, memory) = (&self.cache.routes[route].config, &self.cache.memory);
        let Some((spot, hits)) = self.count(route, key, Served::Redis, config.local) else {
            return;
        };
        let is_worth_keeping = hits >= HITS_TO_COPY && size <= memory.largest_value;
        if config.local && is_worth_keeping && memory.tracking().is_some() && permit.stood(route) {
            // MGET, and a client with state, ask Redis even for a key that has a copy.
            if self.cache.local_value(route, key, permit, Instant::now()).is_none() {
                return self.run_errand(route, key, spot, Some(permit.id));
            }
        }
        if (config.refresh_ahead && hits.is_multiple_of(HITS_TO_REFRESH)
            || config.stale_for.is_some() && is_worth_keeping)
            && !self.heat.borrow().is_quiet(spot)
        {
            self.run_errand(route, key, spot, None);
        }
    }

    #[inline]
    pub fn local_hit(self: &Rc<Self>, route: RouteId, key: &[u8]) {
        let Some((spot, hits)) = self.count(route, key, Served::Local, false) else { return };
        if hits.is_multiple_of(HITS_TO_REFRESH)
            && self.cache.routes[route].config.refresh_ahead
            && !self.heat.borrow().is_quiet(spot)
        {
            self.run_errand(route, key, spot, None);
        }
    }

    #[inline]
    fn count(
        &self,
        route: RouteId,
        key: &[u8],
        served: Served,
        always: bool,
    ) -> Option<(Spot, u16)> {
        self.cache.metrics.routes[route].served(served).add(1);
        let mut heat = self.heat.borrow_mut();
        match heat.tick() {
            Attention::Skip if !always => return None,
            Attention::Sample => self.cache.hottest.record(key),
            Attention::Skip | Attention::Count => {}
        }
        Some(heat.touch(route, key))
    }

    #[cold]
    fn run_errand(self: &Rc<Self>, route: RouteId, key: &[u8], spot: Spot, reader: Option<u64>) {
        if !self.heat.borrow_mut().begin_errand(spot) {
            return;
        }
        let (this, key) = (self.clone(), Bytes::copy_from_slice(key));
        tokio::task::spawn_local(async move {
            let quiet_for = match this.inspect(route, &key, reader).await {
                Some(Some(left)) => this.refresh_if_due(route, &key, left).await,
                _ => LONGEST_QUIET,
            };
            this.heat.borrow_mut().end_errand(spot, quiet_for.min(LONGEST_QUIET));
        });
    }

    /// Keeps what the route wants kept, and gives the time that the key has left, if it expires.
    async fn inspect(
        &self,
        route: RouteId,
        key: &[u8],
        reader: Option<u64>,
    ) -> Option<Option<Duration>> {
        let (cache, redis) = (&self.cache, &self.redis[route]);
        // An alias is never invalidated, so it is never copied or refreshed.
        if cache.routes[route].config.has_sql() && !cache.is_loadable(route, key) {
            return None;
        }
        let (departure, tracking) = (self.depart(route, key), cache.memory.tracking());
        let earlier = cache.memory.get(route, key);
        let mut readers = match earlier.as_ref().map(|entry| &entry.fact) {
            Some(Fact::Local { readers, .. }) => readers.clone(),
            _ => Default::default(),
        };
        let wants_value = reader.is_some()
            || cache.routes[route].config.stale_for.is_some() && readers.is_empty();
        let get = async { if wants_value { redis.call(&[b"GET", key]).await.ok() } else { None } };
        let (value, left) = tokio::join!(get, async { redis.call(&[b"PTTL", key]).await });
        let left = match left.ok()?.integer()? {
            -1 => None,
            left => Some(Duration::from_millis(left.try_into().unwrap_or(0))),
        };
        if let Some(resp::Value::Text(value)) = value {
            let value = resp::bulk(&value)[..].into();
            if let (Some(reader), Some(tracking)) = (reader, tracking) {
                readers.retain(|known| *known != reader);
                readers.truncate(MAX_READERS - 1);
                readers.insert(0, reader);
                self.remember(
                    route,
                    key,
                    departure,
                    Fact::Local { value, tracking, readers },
                    left.unwrap_or(LONGEST_COPY),
                );
            } else {
                self.remember(
                    route,
                    key,
                    departure,
                    Fact::LastKnown(value),
                    left.unwrap_or(LONGEST_QUIET),
                );
            }
        }
        Some(left)
    }

    /// Gives how long the key can be left alone.
    async fn refresh_if_due(&self, route: RouteId, key: &Bytes, left: Duration) -> Duration {
        let state = &self.cache.routes[route];
        let (Expiry::After { ttl, .. }, true) = (state.config.expiry, state.config.refresh_ahead)
        else {
            return left;
        };
        let window = (ttl / 10).min(LONGEST_WINDOW).max(self.lease_life()).min(ttl / 3);
        // An uncovered route's fills are meant to expire at once.
        if left > window || state.coverage() == Coverage::Uncovered {
            return left.abs_diff(window);
        }
        let departure = self.depart(route, key);
        let life = self.lease_life().max(left + LAST_MOMENT);
        if let Some(lease) = self.acquire_for_refresh(route, key, life, window).await {
            self.cache.metrics.routes[route].refreshes.add(1);
            self.load_and_fill(route, key, Some(lease), departure, Lane::Normal).await;
        }
        window / 4
    }

    /// Waits until a key is about to expire, since a client may have set it and chosen its TTL.
    pub(super) async fn outlast(&self, route: RouteId, key: &[u8]) {
        let deadline = Instant::now() + LONGEST_WINDOW.max(self.lease_life());
        while let Ok(resp::Value::Integer(left @ 0..)) =
            self.redis[route].call(&[b"PTTL", key]).await
            && let Some(rest) = Duration::from_millis(left.unsigned_abs()).checked_sub(LAST_MOMENT)
            && Instant::now() < deadline
        {
            tokio::time::sleep(rest.min(LAST_MOMENT)).await;
        }
    }
}
