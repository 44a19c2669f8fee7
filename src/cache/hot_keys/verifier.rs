//! While a route's feed has stopped, checks the keys that are being read against Postgres.
//!
//! Invariant: it uses only what the budget has to spare, and never removes a value because a
//! query failed, so it cannot become the avalanche.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::cache::client_loaded::recent_keys::RecentKeys;
use crate::cache::lease::invalidator::Invalidator;
use crate::cache::load::scheduler::Priority;
use crate::cache::read::cached_value::{cached_value, is_same_value};
use crate::cache::routes::route::{Route, RoutedKey};

/// Half of the queue for loads at low priority.
const MOST_AT_ONCE: usize = 512;

pub struct Verifier {
    invalidator: Invalidator,
    /// The keys that need no other look yet.
    verified: RefCell<RecentKeys<()>>,
    running: Cell<usize>,
}

impl Verifier {
    pub fn new(invalidator: &Invalidator) -> Rc<Self> {
        let (verified, running) = Default::default();
        Rc::new(Self { invalidator: invalidator.clone(), verified, running })
    }

    #[cold]
    pub fn note_hit(self: &Rc<Self>, route: &Arc<Route>, key: &[u8]) {
        let (mut verified, now) = (self.verified.borrow_mut(), Instant::now());
        if self.running.get() >= MOST_AT_ONCE || verified.get(key, now).is_some() {
            return;
        }
        verified.insert(key, (), now + self.invalidator.cache.max_lag, now);
        self.running.update(|count| count + 1);
        let (this, routed) =
            (self.clone(), RoutedKey { route: route.clone(), key: Bytes::copy_from_slice(key) });
        tokio::task::spawn_local(async move {
            if this.verify(&routed).await.is_none() {
                let now = Instant::now();
                this.verified.borrow_mut().insert(
                    &routed.key,
                    (),
                    now + Duration::from_secs(1),
                    now,
                );
            }
            this.running.update(|count| count - 1);
        });
    }

    /// None if it could not be done just now.
    async fn verify(&self, routed @ RoutedKey { route, key }: &RoutedKey) -> Option<()> {
        let Invalidator { cache, redis, .. } = &self.invalidator;
        if !route.owns(key) {
            return Some(());
        }
        // Only the application can tell what the value should be.
        if !route.config.kind.is_sql() {
            cache.loads.admit_at_once(route, Priority::Low).then_some(())?;
            return self.invalidator.cut_short(routed).await.ok();
        }
        let (value_type, deadline) =
            (route.config.kind.loading().value_type, Instant::now() + cache.loads.timeout);
        let current = cache.loads.load(route, key, Priority::Low, deadline).await.ok()?;
        let cached = cached_value(&redis.in_db(route.config.db), value_type, key).await.ok()?;
        if cached.is_some_and(|it| {
            !current.is_some_and(|current| is_same_value(value_type, &current, &it))
        }) {
            self.invalidator.invalidate(std::slice::from_ref(routed)).await.ok()?;
            cache.local.forget(route, key);
        }
        Some(())
    }
}
