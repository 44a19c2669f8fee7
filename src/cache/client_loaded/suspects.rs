//! The observed values whose rows have changed, until it is time to look at them again.
//!
//! Invariant: it is bounded, and what does not fit goes uncounted.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::recent_keys::RecentKeys;
use crate::cache::routes::route::RoutedKey;

const MOST: usize = 65_536;
const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 3600);

pub struct Suspect {
    pub key: RoutedKey,
    pub digest: Bytes,
    pub due: Instant,
}

#[derive(Default)]
pub struct Suspects {
    waiting: Mutex<VecDeque<Suspect>>,
    counted: Mutex<RecentKeys<()>>,
}

impl Suspects {
    pub fn push(&self, suspect: Suspect) {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MOST {
            waiting.push_back(suspect);
        }
    }

    pub fn take_due(&self, now: Instant) -> Vec<Suspect> {
        let mut waiting = self.waiting.lock();
        std::iter::from_fn(|| waiting.pop_front_if(|it| it.due <= now)).collect()
    }

    /// False if this value has been counted before, for an earlier change.
    pub fn is_new(&self, Suspect { key, digest, .. }: &Suspect, now: Instant) -> bool {
        let (mut counted, value) = (self.counted.lock(), [&key.key[..], digest].concat());
        let is_new = counted.get(&value, now).is_none();
        counted.insert(&value, (), now + REMEMBERED_FOR, now);
        is_new
    }
}
