//! What one connection has been told to build, and so whether its reads may wait for others.
//!
//! Invariant: a read never waits with other work behind it, nor for its own connection's miss
//! unless there is reason to think that several builders share the connection.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Notify;

use super::holds::FailedHolds;
use super::write::Effect;
use crate::cache::routes::route::Route;
use crate::config::ValueType;

const MAX_OWED: usize = 256;
/// So many reads of one key at once are not one reader's.
const CROWD: usize = 6;
/// Django reads a key again straight after its `SET NX`.
const REREAD_WITHIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct OwedBuilds {
    owed: RefCell<VecDeque<Owed>>,
    /// Holds while it owed another key, whose builder may be waiting for that one.
    failed_holds: Cell<FailedHolds>,
    is_waiting_forbidden: Cell<bool>,
    /// Says that a wait may have to end.
    pub news: Notify,
    /// Its reads that are being held.
    held: Cell<usize>,
    hold_begun: Notify,
    /// The key of the latest `SET NX`, until the next miss.
    added: Cell<Option<(Bytes, Instant)>>,
    /// Whether the latest miss was taken for a look at that.
    has_reread: Cell<bool>,
}

struct Owed {
    key: Bytes,
    at: Instant,
    until: Instant,
}

/// What a client has sent after a read, and is waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum Behind {
    Nothing,
    /// Nothing but reads of the same key, of which there are this many.
    SameKey(usize),
    OtherWork,
}

/// While it lives, the connection's reads are not held: something else waits behind them.
pub struct NoWaiting(Rc<OwedBuilds>);

impl Drop for NoWaiting {
    fn drop(&mut self) {
        self.0.is_waiting_forbidden.set(false);
    }
}

/// Counts as a read that is being held, until it is dropped.
pub struct HeldRead<'a>(&'a OwedBuilds);

impl Drop for HeldRead<'_> {
    fn drop(&mut self) {
        self.0.held.update(|count| count - 1);
    }
}

impl OwedBuilds {
    pub fn forbid_waiting(self: &Rc<Self>) -> NoWaiting {
        self.is_waiting_forbidden.set(true);
        self.wake();
        NoWaiting(self.clone())
    }

    pub fn hold_read(&self) -> HeldRead<'_> {
        self.held.update(|count| count + 1);
        self.hold_begun.notify_waiters();
        HeldRead(self)
    }

    pub async fn until_a_read_is_held(&self) {
        while self.held.get() == 0 {
            self.hold_begun.notified().await;
        }
    }

    pub fn held_reads(&self) -> usize {
        self.held.get()
    }

    /// Has its held reads look again at whether they may wait.
    #[inline]
    pub fn wake(&self) {
        if self.held.get() > 0 {
            self.news.notify_waiters();
        }
    }

    /// `others_wait` is whether any other read on this sidecar is being held.
    pub fn may_wait(
        &self,
        route: &Route,
        key: &[u8],
        behind: Behind,
        others_wait: bool,
        now: Instant,
    ) -> bool {
        let (habits, own_misses) = (&route.builds.habits, self.own_misses(route, key, now));

        match own_misses {
            _ if self.is_waiting_forbidden.get() || behind == Behind::OtherWork => false,
            _ if habits.locks_and_looks_again(now)
                && route.builds.misses.is_being_built(key, now) =>
            {
                false
            }
            0 => self.owed.borrow().is_empty() || self.failed_holds.get().allows_another(now),
            1 => false,
            _ => match behind {
                // One reader may well ask for several fields at once.
                Behind::SameKey(_) if route.config.value_type() == ValueType::Hash => false,
                Behind::SameKey(CROWD..) => true,
                _ => habits.shares_connections() || others_wait,
            },
        }
    }

    /// How many nils it has had in the key's present build.
    pub fn own_misses(&self, route: &Route, key: &[u8], now: Instant) -> usize {
        let mut owed = self.owed.borrow_mut();
        owed.retain(|it| it.until > now);
        let filled_at = route.builds.misses.latest_build(key, now).and_then(|it| it.filled_at);
        owed.iter().filter(|it| it.key == key && Some(it.at) >= filled_at).count()
    }

    pub fn owe(&self, route: &Route, key: &Bytes, now: Instant) {
        let mut owed = self.owed.borrow_mut();
        if owed.len() == MAX_OWED {
            owed.pop_front();
        }
        owed.push_back(Owed { key: key.clone(), at: now, until: now + route.builds.hold * 2 });
        self.wake();
    }

    pub fn note_hold(&self, route: &Route, key: &[u8], got_value: bool, now: Instant) {
        if got_value {
            self.owed.borrow_mut().retain(|it| it.key != key);
            return self.failed_holds.set(FailedHolds::default());
        }
        let was_for_own_miss = self.own_misses(route, key, now) > 0;
        route.builds.habits.note_empty_hold(was_for_own_miss, now);
        if !was_for_own_miss && !self.owed.borrow().is_empty() {
            self.failed_holds.update(|it| it.one_more(now));
        }
    }

    pub fn owes(&self, key: &[u8], now: Instant) -> bool {
        self.owed.borrow().iter().any(|it| it.key == key && it.until > now)
    }

    pub fn note_write(&self, key: &Bytes, effect: Effect, now: Instant) {
        self.owed.borrow_mut().retain(|it| it.key != key);
        // Not twice running, or a loop of misses and adds would never be counted in full.
        if effect == Effect::Add && !self.has_reread.get() {
            self.added.set(Some((key.clone(), now)));
        }
    }

    /// Whether this miss seems to be the builder's look at what it has just added.
    pub fn is_reread(&self, key: &[u8], now: Instant) -> bool {
        let added =
            self.added.take().filter(|(added, at)| added == key && now - *at < REREAD_WITHIN);
        self.has_reread.set(added.is_some());
        added.is_some()
    }
}
