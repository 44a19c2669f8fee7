//! The logins that Redis has accepted, and the routes that each is known to be allowed to read.
//!
//! Invariant: a proof comes only from Redis answering a read sent under that login. It lapses
//! within seconds, except that while Redis is down its last answer stands.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::RouteId;
use crate::redis::Credentials;

const MAX_LOGINS: usize = 4096;
pub const PROOF_LIFE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct AcceptedLogins {
    accepted: Mutex<HashMap<Option<Credentials>, Arc<ReadAccess>>>,
    issued: AtomicU64,
}

/// One login's access.
pub struct ReadAccess {
    id: u64,
    pub credentials: Option<Credentials>,
    /// When its routes are next to be probed, and those that it does not read.
    pub probe_at: AtomicInstant,
    pub probe_unused_at: AtomicInstant,
    proofs: Mutex<BTreeMap<RouteId, Arc<Proof>>>,
}

/// One login's access to one route. A client keeps it, so a hit takes no lock.
pub struct Proof {
    pub login: u64,
    /// Unset if Redis has refused, or has not been asked.
    good_until: AtomicInstant,
    is_used: AtomicBool,
    /// Whether Redis last said that the login may write any key of the route.
    pub may_write: AtomicBool,
}

/// A time that threads can share, to the millisecond.
pub struct AtomicInstant {
    base: Instant,
    /// Zero while unset.
    milliseconds: AtomicU64,
}

impl AtomicInstant {
    fn unset() -> Self {
        Self { base: Instant::now(), milliseconds: AtomicU64::new(0) }
    }

    #[inline]
    pub fn is_after(&self, now: Instant) -> bool {
        self.since_base(now) < self.milliseconds.load(Relaxed)
    }

    pub fn set(&self, at: Instant) {
        self.milliseconds.store(self.since_base(at).max(1), Relaxed);
    }

    #[inline]
    fn since_base(&self, at: Instant) -> u64 {
        let age = at.saturating_duration_since(self.base);
        age.as_secs() * 1000 + u64::from(age.subsec_millis())
    }
}

impl AcceptedLogins {
    pub fn accept(&self, credentials: &Option<Credentials>) -> Arc<ReadAccess> {
        let mut accepted = self.accepted.lock();
        if let Some(known) = accepted.get(credentials) {
            return known.clone();
        }
        if accepted.len() >= MAX_LOGINS {
            accepted.retain(|_, access| Arc::strong_count(access) > 1);
        }
        let access = Arc::new(ReadAccess {
            id: self.issued.fetch_add(1, Relaxed),
            credentials: credentials.clone(),
            probe_at: AtomicInstant::unset(),
            probe_unused_at: AtomicInstant::unset(),
            proofs: Mutex::default(),
        });
        accepted.insert(credentials.clone(), access.clone());
        access
    }

    pub fn reject(&self, credentials: &Option<Credentials>) {
        self.accepted.lock().remove(credentials);
    }

    /// For use while Redis cannot be asked.
    pub fn last_accepted(&self, credentials: &Option<Credentials>) -> Option<Arc<ReadAccess>> {
        self.accepted.lock().get(credentials).cloned()
    }
}

impl ReadAccess {
    pub fn keep_proofs(&self, is_kept: impl Fn(RouteId) -> bool) {
        self.proofs.lock().retain(|route, _| is_kept(*route));
    }

    pub fn proof(&self, route: RouteId) -> Arc<Proof> {
        let unproven = || Proof {
            login: self.id,
            good_until: AtomicInstant::unset(),
            is_used: AtomicBool::new(false),
            may_write: AtomicBool::new(false),
        };
        self.proofs.lock().entry(route).or_insert_with(|| Arc::new(unproven())).clone()
    }
}

impl Proof {
    /// Whether Redis has lately allowed it. Asking marks it to be probed again.
    #[inline]
    pub fn allows(&self, now: Instant) -> bool {
        if !self.is_used.load(Relaxed) {
            self.is_used.store(true, Relaxed);
        }
        self.good_until.is_after(now)
    }

    /// Whether Redis's last answer was yes, however long ago.
    pub fn was_allowed(&self) -> bool {
        self.good_until.milliseconds.load(Relaxed) > 0
    }

    pub fn take_use(&self) -> bool {
        self.is_used.swap(false, Relaxed)
    }

    pub fn grant(&self, asked_at: Instant) {
        self.good_until.set(asked_at + PROOF_LIFE);
    }

    pub fn revoke(&self) {
        self.good_until.milliseconds.store(0, Relaxed);
    }
}
