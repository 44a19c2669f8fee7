//! What one connection has been told to build, and so whether its reads may wait for others.
//!
//! Invariant: a connection that owes a fill is let go as soon as a request arrives behind its wait,
//! because on a multiplexing client that fill is queued behind the wait too.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Notify;

use super::holds::FailedHolds;
use super::write::Effect;
use crate::cache::routes::route::Route;

const MAX_OWED: usize = 256;
/// Django reads a key again straight after its `SET NX`.
const REREAD_WITHIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct OwedBuilds {
    owed: RefCell<VecDeque<Owed>>,
    failed_holds: Cell<FailedHolds>,
    is_waiting_forbidden: Cell<bool>,
    /// Says that a wait may have to end.
    pub news: Notify,
    pub waiting: Cell<usize>,
    /// The key of the latest `SET NX`, until the next miss.
    added: Cell<Option<(Bytes, Instant)>>,
    /// The key of the latest miss, if that was taken for a second look.
    reread: RefCell<Option<Bytes>>,
}

struct Owed {
    key: Bytes,
    until: Instant,
    /// The connection has waited for this very key, in vain.
    was_awaited: bool,
    /// It was missed among several, and so may be asked for again by itself before it is built.
    is_one_of_several: bool,
}

/// While it lives, the connection's reads are not held: something else waits behind them.
pub struct NoWaiting(Rc<OwedBuilds>);

impl Drop for NoWaiting {
    fn drop(&mut self) {
        self.0.is_waiting_forbidden.set(false);
    }
}

impl OwedBuilds {
    pub fn forbid_waiting(self: &Rc<Self>) -> NoWaiting {
        self.is_waiting_forbidden.set(true);
        self.wake();
        NoWaiting(self.clone())
    }

    /// Has its held reads look again at whether they may wait.
    #[inline]
    pub fn wake(&self) {
        if self.waiting.get() > 0 {
            self.news.notify_waiters();
        }
    }

    /// `is_last` is whether the read is the connection's latest request.
    pub fn may_wait(&self, route: &Route, key: &[u8], is_last: bool, now: Instant) -> bool {
        let mut owed = self.owed.borrow_mut();
        owed.retain(|it| it.until > now);
        if !is_last && !owed.is_empty() {
            self.failed_holds.set(FailedHolds::too_many(now));
        }
        let may_wait_for_itself = || route.builds.holds.of_builders.lock().allows_another(now);
        let may_wait_while_owing = || {
            self.failed_holds.get().allows_another(now)
                && (owed.iter().all(|it| it.key != key) || may_wait_for_itself())
        };
        !self.is_waiting_forbidden.get() && (owed.is_empty() || may_wait_while_owing())
    }

    pub fn owe(&self, route: &Route, key: &Bytes, is_one_of_several: bool, now: Instant) {
        let mut owed = self.owed.borrow_mut();
        if owed.len() == MAX_OWED {
            owed.pop_front();
        }
        owed.push_back(Owed {
            key: key.clone(),
            until: now + route.builds.hold * 2,
            was_awaited: false,
            is_one_of_several,
        });
        self.wake();
    }

    /// True once for a key whose lease the connection got among several.
    pub fn take_over(&self, key: &[u8], now: Instant) -> bool {
        let mut owed = self.owed.borrow_mut();
        let at = owed.iter().position(|it| it.is_one_of_several && it.key == key && it.until > now);
        at.and_then(|at| owed.remove(at)).is_some()
    }

    pub fn note_hold(&self, route: &Route, key: &[u8], got_value: bool, now: Instant) {
        let mut owed = self.owed.borrow_mut();
        if owed.is_empty() {
            return;
        }
        self.failed_holds
            .update(|it| if got_value { FailedHolds::default() } else { it.one_more(now) });
        match owed.iter().position(|it| it.key == key) {
            Some(at) if got_value => {
                owed.remove(at);
                *route.builds.holds.of_builders.lock() = FailedHolds::default();
            }
            Some(at) => owed[at].was_awaited = true,
            None => {}
        }
    }

    pub fn note_write(&self, route: &Route, key: &Bytes, effect: Effect, now: Instant) {
        let mut owed = self.owed.borrow_mut();
        // The fill was waiting for the hold. The next such connection may well be a new one.
        if owed.iter().any(|it| it.was_awaited && it.key == key) {
            let mut failed = route.builds.holds.of_builders.lock();
            *failed = failed.one_more(now);
        }
        owed.retain(|it| it.key != key);
        // Not twice running, or a loop of misses and adds would never be counted.
        if effect == Effect::Add && self.reread.borrow().is_none() {
            self.added.set(Some((key.clone(), now)));
        }
    }

    /// Whether this miss seems to be the builder's look at what it has just added.
    pub fn is_reread(&self, key: &[u8], now: Instant) -> bool {
        let added =
            self.added.take().filter(|(added, at)| added == key && now - *at < REREAD_WITHIN);
        self.reread.replace(added.map(|(key, _)| key));
        self.has_reread(key)
    }

    pub fn has_reread(&self, key: &[u8]) -> bool {
        self.reread.borrow().as_deref() == Some(key)
    }
}
