//! Proof that an identity may read a route's keys, for answers that Redis does not see.
//!
//! Invariant: proof comes only from Redis answering a `GET` sent under that identity. It lapses
//! within seconds, except that while Redis is down the last word stands.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::Reader;
use crate::config::Route;
use crate::redis::{self, Credentials, Failure, Profile};
use crate::resp::{self, Request};
use crate::route::RouteId;

const MAX_IDENTITIES: usize = 4096;
const GOOD_FOR: Duration = Duration::from_secs(3);
const RENEW_FOR_SHORTCUTS: Duration = Duration::from_secs(1);
const RENEW_FOR_OUTAGES: Duration = Duration::from_secs(10);
/// Routes that an identity does not use are rarely probed: each refusal lands in `ACL LOG`.
const RENEW_UNUSED: Duration = Duration::from_secs(60);

/// The identities that Redis has accepted.
pub struct Permits {
    accepted: Mutex<HashMap<Option<Credentials>, Arc<Permit>>>,
    issued: AtomicU64,
    routes: usize,
    renew_every: Duration,
}

pub struct Permit {
    pub(super) id: u64,
    credentials: Option<Credentials>,
    born: Instant,
    /// These and `Proof::good_until` are milliseconds since `born`.
    renew_at: AtomicU64,
    renew_unused_at: AtomicU64,
    proofs: Vec<Proof>,
}

#[derive(Default)]
struct Proof {
    /// Zero if Redis has refused, or has not been asked.
    good_until: AtomicU64,
    used: AtomicBool,
}

impl Permits {
    pub(super) fn new(routes: &[Route]) -> Self {
        let has_shortcuts = routes.iter().any(|route| route.local || route.filter_first);
        let renew_every = if has_shortcuts { RENEW_FOR_SHORTCUTS } else { RENEW_FOR_OUTAGES };
        Self {
            accepted: Mutex::default(),
            issued: AtomicU64::new(0),
            routes: routes.len(),
            renew_every,
        }
    }

    pub fn accept(&self, credentials: &Option<Credentials>) -> Arc<Permit> {
        let mut accepted = self.accepted.lock();
        if let Some(known) = accepted.get(credentials) {
            return known.clone();
        }
        if accepted.len() >= MAX_IDENTITIES {
            accepted.retain(|_, permit| Arc::strong_count(permit) > 1);
        }
        let permit = Arc::new(Permit {
            id: self.issued.fetch_add(1, Relaxed),
            credentials: credentials.clone(),
            born: Instant::now(),
            renew_at: AtomicU64::new(0),
            renew_unused_at: AtomicU64::new(0),
            proofs: (0..self.routes).map(|_| Proof::default()).collect(),
        });
        accepted.insert(credentials.clone(), permit.clone());
        permit
    }

    pub fn reject(&self, credentials: &Option<Credentials>) {
        self.accepted.lock().remove(credentials);
    }

    /// For use while Redis cannot be asked.
    pub fn last_accepted(&self, credentials: &Option<Credentials>) -> Option<Arc<Permit>> {
        self.accepted.lock().get(credentials).cloned()
    }
}

impl Permit {
    #[inline]
    fn clock(&self, at: Instant) -> u64 {
        let age = at.saturating_duration_since(self.born);
        age.as_secs() * 1000 + u64::from(age.subsec_millis())
    }

    /// Whether Redis has lately allowed this identity the route. Asking keeps the proof renewed.
    #[inline]
    pub fn allows(&self, route: RouteId, now: Instant) -> bool {
        let proof = &self.proofs[route];
        if !proof.used.load(Relaxed) {
            proof.used.store(true, Relaxed);
        }
        self.clock(now) < proof.good_until.load(Relaxed)
    }

    /// Whether Redis's last word was yes, however long ago.
    pub fn stood(&self, route: RouteId) -> bool {
        self.proofs[route].good_until.load(Relaxed) > 0
    }

    pub fn revoke(&self, route: RouteId) {
        self.proofs[route].good_until.store(0, Relaxed);
    }
}

impl Reader {
    /// Probes Redis in the background, if it is time to.
    #[inline]
    pub fn renew(self: &Rc<Self>, permit: &Arc<Permit>, now: Instant) {
        if permit.clock(now) >= permit.renew_at.load(Relaxed) && !permit.proofs.is_empty() {
            permit.renew_at.store(permit.clock(now + self.cache.permits.renew_every), Relaxed);
            tokio::task::spawn_local(self.clone().probe_all(permit.clone(), now));
        }
    }

    async fn probe_all(self: Rc<Self>, permit: Arc<Permit>, now: Instant) {
        let everything = permit.clock(now) >= permit.renew_unused_at.load(Relaxed);
        let due = (0..permit.proofs.len())
            .filter(|route| permit.proofs[*route].used.swap(false, Relaxed) || everything);
        let answered = join_all(due.map(|route| self.probe(&permit, route, now))).await;
        if answered.contains(&false) {
            permit.renew_at.store(permit.clock(now + RENEW_FOR_SHORTCUTS), Relaxed);
        } else if everything {
            permit.renew_unused_at.store(permit.clock(now + RENEW_UNUSED), Relaxed);
        }
    }

    /// A pattern that admits both a lone `*` and a long random word is taken to admit any key.
    async fn probe(&self, permit: &Permit, route: RouteId, now: Instant) -> bool {
        let config = &self.cache.routes[route].config;
        let profile = Profile {
            credentials: permit.credentials.clone(),
            db: config.db,
            ..Profile::default()
        };
        let client = self.redis[route].with_profile(profile);
        let word: String = std::iter::repeat_with(fastrand::alphanumeric).take(40).collect();
        let keys = ["*", &word].map(|filler| config.key.sample(filler));
        for reply in join_all(
            keys.iter().map(|key| client.raw(Some(key), Request::new(&[b"GET", &key[..]]))),
        )
        .await
        {
            match reply {
                Ok(frame) if !resp::is_error(&frame) || frame.starts_with(b"-WRONGTYPE") => {
                    continue;
                }
                Ok(frame) if redis::is_unavailable(&frame) => return false,
                Err(failure) if failure.is_outage() => return false,
                Err(Failure::Refused(_)) => self.cache.permits.reject(&permit.credentials),
                _ => {}
            }
            permit.revoke(route);
            return true;
        }
        permit.proofs[route].good_until.store(permit.clock(now + GOOD_FOR), Relaxed);
        true
    }
}
