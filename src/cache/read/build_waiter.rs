//! Client-loaded routes: the first reader gets nil and builds the value, and the others wait.
//!
//! Invariant: a connection that owes a write is never held, because on a multiplexing client
//! that write is queued behind the wait.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Notify;

use super::answer::{Answer, LoadResult, StoredValue};
use super::fill_policy::{FIRST_PAUSE, LONGEST_PAUSE};
use super::filler::Filler;
use super::singleflight::LoadKey;
use crate::cache::cache::Cache;
use crate::cache::lease::lease::Claim;
use crate::cache::load::scheduler::Refusal;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::metrics::Served;

/// A longer key is not worth a copy in a lease's name.
const LONGEST_KEY: usize = 4096;
const MAX_OWED: usize = 256;

/// The keys that one connection has been told to build.
#[derive(Default)]
pub struct OwedBuilds {
    /// Each with the end of its lease.
    owed: RefCell<Vec<(Bytes, Instant)>>,
    released: Notify,
    is_waiting_forbidden: Cell<bool>,
}

/// While it lives, the connection's reads are not held: something else waits behind them.
pub struct NoWaiting(Rc<OwedBuilds>);

impl Drop for NoWaiting {
    fn drop(&mut self) {
        self.0.is_waiting_forbidden.set(false);
    }
}

impl OwedBuilds {
    fn owes_a_write(&self) -> bool {
        let (mut owed, now) = (self.owed.borrow_mut(), Instant::now());
        owed.retain(|(_, until)| *until > now);
        !owed.is_empty()
    }

    fn owe(&self, key: Bytes, until: Instant) {
        let mut owed = self.owed.borrow_mut();
        if owed.len() == MAX_OWED {
            owed.remove(0);
        }
        owed.push((key, until));
        self.released.notify_waiters();
    }

    pub fn wrote(&self, key: &[u8]) {
        self.owed.borrow_mut().retain(|(owed, _)| owed != key);
    }

    pub fn forbid_waiting(self: &Rc<Self>) -> NoWaiting {
        self.is_waiting_forbidden.set(true);
        self.released.notify_waiters();
        NoWaiting(self.clone())
    }
}

pub struct BuildWaiter {
    cache: Arc<Cache>,
    filler: Rc<Filler>,
}

impl BuildWaiter {
    pub fn new(cache: &Arc<Cache>, filler: &Rc<Filler>) -> Self {
        Self { cache: cache.clone(), filler: filler.clone() }
    }

    /// The value that another client builds, or an absence if this one is to build it.
    pub async fn wait(
        &self,
        route: &Arc<Route>,
        key: &Bytes,
        hold: Duration,
        builds: &OwedBuilds,
    ) -> (Answer, Served) {
        let (asked_at, nil) = (Instant::now(), (Answer::Absent, Served::Client));
        if key.len() > LONGEST_KEY {
            return nil;
        }
        let mut released = pin!(builds.released.notified());
        let mut may_wait = !builds.owes_a_write() && !builds.is_waiting_forbidden.get();
        let mut pause = FIRST_PAUSE;
        loop {
            // All of this sidecar's waiters share each look at the lease.
            let (filler, routed) =
                (self.filler.clone(), RoutedKey { route: route.clone(), key: key.clone() });
            let load_key = LoadKey { route: route.id, key: key.clone(), fills: true };
            let load = self.cache.singleflight.join(&load_key, move || look(filler, routed, hold));
            let result = load.wait().await;
            match &result.answer {
                Answer::Value(_) if !result.is_good_for(asked_at) => continue,
                Answer::Value(_) => return (result.answer.clone(), Served::Merged),
                Answer::Absent if result.claim_work() => {
                    builds.owe(key.clone(), result.as_of + hold);
                    return nil;
                }
                Answer::Absent if may_wait && asked_at.elapsed() < hold => {}
                Answer::Absent | Answer::Failed(_) => return nil,
            }
            tokio::select! {
                () = &mut released => may_wait = false,
                () = tokio::time::sleep(pause) => pause = (pause * 2).min(LONGEST_PAUSE),
            }
        }
    }
}

async fn look(
    filler: Rc<Filler>,
    RoutedKey { route, key }: RoutedKey,
    hold: Duration,
) -> LoadResult {
    let as_of = Instant::now();
    match filler.leases.acquire(&route, &key, hold).await {
        Ok(Claim::Value(value)) => {
            LoadResult::new(Answer::Value(StoredValue::new(value)), as_of, false)
        }
        Ok(Claim::Granted(_)) => LoadResult::new(Answer::Absent, as_of, true),
        Ok(Claim::HeldElsewhere) => LoadResult::new(Answer::Absent, as_of, false),
        Ok(Claim::Absent | Claim::Occupied) | Err(_) => {
            LoadResult::failed(Refusal::Shed("no lease".into()), Instant::now())
        }
    }
}
