//! Decides each step of one key's load: the lease, the query, the fill, and what is remembered.
//! It does no I/O and reads no clock.
//!
//! Invariant: a value is stored only under a lease taken before its query, so no fill outlives an
//! invalidation that followed the lease. Every load ends by its deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::answer::{Answer, LoadResult, StoredValue};
use crate::cache::lease::lease::{Claim, Lease, Settled, Settlement};
use crate::cache::load::queue::Loaded;
use crate::cache::load::scheduler::Refusal;
use crate::cache::local::local_cache::{LocalCache, LocalValue, Reservation};
use crate::cache::routes::coverage::{Coverage, UNVOUCHED_LIFE};
use crate::cache::routes::route::Route;

/// The wait between looks at someone else's lease is short at first, as most loads are.
pub const FIRST_PAUSE: Duration = Duration::from_millis(1);
pub const LONGEST_PAUSE: Duration = Duration::from_millis(25);

/// The outcome of the last action.
pub enum FillEvent {
    /// None if Redis failed, or is not to be asked.
    Claimed(Option<Claim>),
    Waited,
    Loaded(Loaded),
    /// None if Redis failed.
    Settled(Option<Settled>),
}

pub enum FillAction {
    Acquire,
    Wait(Duration),
    Load {
        deadline: Instant,
    },
    /// Wait until the value that a refresh would replace is about to expire.
    WaitForExpiry,
    Settle(Lease, Settlement),
    Finish(LoadResult),
}

enum Stage {
    Acquiring,
    Loading { lease: Option<Lease>, began: Instant },
    AwaitingExpiry { lease: Lease, found: Loaded, began: Instant },
    Settling { found: Loaded, life: Option<Duration>, began: Instant, sent_at: Instant },
}

pub struct FillPolicy {
    pub route: Arc<Route>,
    pub key: Bytes,
    stage: Stage,
    reservation: Reservation,
    timeout: Duration,
    pub deadline: Instant,
    pause: Duration,
}

impl FillPolicy {
    /// It must be made before the lease is asked for.
    pub fn new(
        route: Arc<Route>,
        key: Bytes,
        local: &LocalCache,
        timeout: Duration,
        now: Instant,
    ) -> Self {
        let reservation = local.reserve(&route, &key, now);
        Self {
            route,
            key,
            stage: Stage::Acquiring,
            reservation,
            timeout,
            deadline: now + timeout,
            pause: FIRST_PAUSE,
        }
    }

    pub fn handle(&mut self, event: FillEvent, local: &LocalCache, now: Instant) -> FillAction {
        match (std::mem::replace(&mut self.stage, Stage::Acquiring), event) {
            (Stage::Acquiring, FillEvent::Claimed(claim)) => self.claimed(claim, local, now),
            (Stage::Acquiring, FillEvent::Waited) => {
                self.reservation = local.reserve(&self.route, &self.key, now);
                FillAction::Acquire
            }
            (Stage::Loading { lease: None, began }, FillEvent::Loaded(found)) => {
                self.note_coverage();
                FillAction::Finish(self.finish(found, None, began, local, now).queried(began))
            }
            (Stage::Loading { lease: Some(lease), began }, FillEvent::Loaded(found)) => {
                if !found.as_ref().is_ok_and(|found| lease.would_replace(found.as_deref())) {
                    return self.settle(lease, found, began, now);
                }
                self.stage = Stage::AwaitingExpiry { lease, found, began };
                FillAction::WaitForExpiry
            }
            (Stage::AwaitingExpiry { lease, found, began }, FillEvent::Waited) => {
                self.settle(lease, found, began, now)
            }
            (Stage::Settling { found, life, began, sent_at }, FillEvent::Settled(settled)) => {
                // A lease that stood shows that no change had been applied by the time of the fill.
                let lease_stood = matches!(settled, Some(Settled::Stored | Settled::NotStored));
                let as_of = if lease_stood { sent_at } else { began };
                let settled = settled.map(|settled| (settled, life));
                FillAction::Finish(self.finish(found, settled, as_of, local, now).queried(began))
            }
            _ => FillAction::Finish(LoadResult::failed(
                Refusal::Failed("a load lost its place".into()),
                now,
            )),
        }
    }

    fn claimed(&mut self, claim: Option<Claim>, local: &LocalCache, now: Instant) -> FillAction {
        let found =
            |answer| FillAction::Finish(LoadResult::new(answer, self.reservation.made_at, false));
        let lease = match claim {
            Some(Claim::Granted(lease)) => Some(lease),
            Some(Claim::Value(value)) => return found(Answer::Value(StoredValue::new(value))),
            // That is Redis's own answer, whatever Postgres has.
            Some(Claim::Occupied) => {
                return FillAction::Finish(
                    LoadResult::new(Answer::Absent, self.reservation.made_at, false).queried(now),
                );
            }
            Some(Claim::Absent) => {
                // The other sidecar may have looked before the route was covered.
                let longest =
                    if self.route.expects_feed() { UNVOUCHED_LIFE } else { Duration::MAX };
                let life = self.route.config.kind.loading().negative_ttl.min(longest);
                self.remember(LocalValue::Absent, life, local, now);
                return found(Answer::Absent);
            }
            Some(Claim::HeldElsewhere) if now < self.deadline => {
                let longer = (self.pause * 2).min(LONGEST_PAUSE);
                return FillAction::Wait(std::mem::replace(&mut self.pause, longer));
            }
            Some(Claim::HeldElsewhere) => {
                let refusal = Refusal::Failed("another sidecar's load is taking too long".into());
                return FillAction::Finish(LoadResult::failed(refusal, now));
            }
            None => {
                (self.reservation, self.deadline) =
                    (local.reserve(&self.route, &self.key, now), now + self.timeout);
                None
            }
        };
        self.stage = Stage::Loading { lease, began: now };
        FillAction::Load { deadline: self.deadline }
    }

    /// A load counts as uncovered if its route was so at either end of it.
    fn note_coverage(&mut self) {
        if self.route.coverage() == Coverage::Uncovered {
            self.reservation.coverage = Coverage::Uncovered;
        }
    }

    fn settle(&mut self, lease: Lease, found: Loaded, began: Instant, now: Instant) -> FillAction {
        self.note_coverage();
        let is_stored = matches!(found, Ok(Some(_)));
        if is_stored {
            self.route.note_row(&self.key);
        }
        // A purge would pass over a key that is still in doubt.
        let is_beyond_purges =
            is_stored && self.route.expects_feed() && !self.route.owns_stored(&self.key);
        let life = match self.route.config.kind.loading().expiry.draw() {
            life if self.reservation.coverage != Coverage::Uncovered && !is_beyond_purges => life,
            life => Some(life.map_or(UNVOUCHED_LIFE, |life| life.min(UNVOUCHED_LIFE))),
        };
        let settlement = match &found {
            Ok(Some(_)) if is_beyond_purges && self.route.config.kind.serving().strict => {
                Settlement::Release
            }
            Ok(Some(value)) => Settlement::Value(value.clone(), life),
            Ok(None) => Settlement::Absent,
            Err(_) => Settlement::Release,
        };
        self.stage = Stage::Settling { found, life, began, sent_at: now };
        FillAction::Settle(lease, settlement)
    }

    fn finish(
        &self,
        found: Loaded,
        settled: Option<(Settled, Option<Duration>)>,
        as_of: Instant,
        local: &LocalCache,
        now: Instant,
    ) -> LoadResult {
        let (config, found) = match found {
            Ok(found) => (&self.route.config, found),
            Err(refusal) => return LoadResult::failed(refusal, now),
        };
        let remember = |value, life| self.remember(value, life, local, now);
        match (found.as_deref(), settled) {
            (_, Some((Settled::Refused, _))) => self.route.metrics.fills_refused.add(1),
            (None, Some((Settled::Stored, _))) => {
                remember(LocalValue::Absent, config.kind.loading().negative_ttl)
            }
            (Some(value), Some((Settled::Stored, life)))
                if config.kind.loading().stale_for.is_some() =>
            {
                remember(LocalValue::LastKnown(value.into()), life.unwrap_or_default())
            }
            (Some(_), Some((Settled::Stored, _))) => {}
            // With no word from Redis, an invalidation might not reach us either.
            _ if config.kind.serving().strict => {}
            (None, _) => {
                remember(LocalValue::Absent, config.kind.loading().negative_ttl.min(UNVOUCHED_LIFE))
            }
            (Some(value), _) => remember(LocalValue::Unfilled(value.into()), UNVOUCHED_LIFE),
        }
        let answer = found.map_or(Answer::Absent, |value| Answer::Value(StoredValue::new(value)));
        LoadResult::new(answer, as_of, true)
    }

    fn remember(&self, value: LocalValue, life: Duration, local: &LocalCache, now: Instant) {
        local.store(&self.route, &self.key, self.reservation, value, life, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::lease::lease::LEASE_MARGIN;
    use crate::config::{Config, RouteId};
    use crate::postgres::Database;

    #[test]
    fn another_sidecars_word_of_an_absence_is_kept_for_a_second() {
        let text = "[postgres]\nurl = 'postgres://a@h/d'\n[[route]]\nkey = 'p:{id}'\ntable = 't'";
        let config = Config::parse(None, text, Default::default()).unwrap();
        let database = Database::new(config.postgres.as_ref().unwrap(), "ns").unwrap();
        let route = Arc::new(Route::new(
            RouteId::default(),
            &config.routes[0],
            Vec::new(),
            Some(&database),
        ));
        route.set_coverage(Coverage::Live);
        let (local, now) = (LocalCache::new(1 << 20), Instant::now());
        let mut policy = FillPolicy::new(route.clone(), "p:1".into(), &local, LEASE_MARGIN, now);
        policy.handle(FillEvent::Claimed(Some(Claim::Absent)), &local, now);
        let is_kept = |at| local.fresh(&route, b"p:1", at).is_some();
        assert_eq!([now, now + UNVOUCHED_LIFE].map(is_kept), [true, false]);
    }
}
