//! What a route has learnt of the library that uses it. It does no I/O and reads no clock.
//!
//! Invariant: a wrong guess costs builds, hits or a wait, and never lets a stale value stay.

use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::open_misses::Build;

const MEMORY: Duration = Duration::from_secs(3600);
/// So many builds in a row, as one could be a failure and its retry.
const BUILDS_TO_BELIEVE: u8 = 2;
const MANY_ROWLESS_VALUES: u32 = 16;
const ROWLESS_PERIOD: Duration = Duration::from_secs(60);

/// What `lua/fill.lua` has noticed. It knows these names.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Habit {
    /// A write that answers no miss has replaced a value, or followed a change.
    UnaskedWrites,
    /// Many such writes of one key have been dropped.
    DroppedWrites,
    /// Many fills of one key have been dropped, although they answered misses.
    UnfilledMisses,
}

#[derive(Default)]
pub struct Habits(Mutex<State>);

#[derive(Default)]
struct State {
    unasked_writes_until: Option<Instant>,
    /// Builds in a row that had two misses or more for each fill.
    second_looks: u8,
    /// Whether several readers have built one value at once all the same, so that no lock stops them.
    has_stampedes: bool,
    /// A hold has ended empty among second looks, so it may have been the builder's.
    holds_fail_until: Option<Instant>,
    shares_connections: bool,
    /// Of the fills of keys that no row has: the last value's hash, how often that has changed, and
    /// until when they are counted.
    rowless: (u64, u32, Option<Instant>),
}

impl Habits {
    pub fn note_unasked_write(&self, now: Instant) {
        self.0.lock().unasked_writes_until = Some(now + MEMORY);
    }

    pub fn has_unasked_writes(&self, now: Instant) -> bool {
        Some(now) < self.0.lock().unasked_writes_until
    }

    pub fn note_fill(&self, Build { misses, fills, .. }: &Build) {
        let mut state = self.0.lock();
        state.has_stampedes |= *fills > 2;
        if fills * 2 > *misses {
            state.second_looks = 0;
            state.shares_connections |= *fills > 1;
        } else if *fills == 1 {
            state.second_looks = state.second_looks.saturating_add(1);
        }
    }

    /// Whether a builder misses again before it fills, behind a lock of the library's own. Its second
    /// look may come on any connection of a pool, so none can be held.
    pub fn locks_and_looks_again(&self, now: Instant) -> bool {
        let state = self.0.lock();
        state.second_looks >= BUILDS_TO_BELIEVE
            && (!state.has_stampedes || Some(now) < state.holds_fail_until)
    }

    /// Whether misses of one key have each led to a build, so that a connection's next miss may be
    /// another thread's.
    pub fn shares_connections(&self) -> bool {
        self.0.lock().shares_connections
    }

    pub fn note_empty_hold(&self, was_for_own_miss: bool, now: Instant) {
        let mut state = self.0.lock();
        state.shares_connections &= !was_for_own_miss;
        if state.second_looks >= BUILDS_TO_BELIEVE {
            state.holds_fail_until = Some(now + MEMORY);
        }
    }

    /// Gives whether such values now differ too much to be the application's word for "none".
    pub fn note_rowless_fill(&self, value: &[u8], now: Instant) -> bool {
        let hash = foldhash::fast::FixedState::default().hash_one(value);
        let (last, count, until) = &mut self.0.lock().rowless;
        if *until <= Some(now) {
            (*count, *until) = (0, Some(now + ROWLESS_PERIOD));
        }
        *count = count.saturating_add(u32::from(std::mem::replace(last, hash) != hash));
        *count >= MANY_ROWLESS_VALUES
    }

    pub fn fills_rowless_keys(&self) -> bool {
        self.0.lock().rowless.1 >= MANY_ROWLESS_VALUES
    }
}
