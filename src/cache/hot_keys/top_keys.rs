//! The most-read keys, from a sample of hits, for `snowshed top`.
//! Invariant: it holds a fixed number of keys, each cut to a fixed length.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// One hit in this many is recorded. A prime, so that a loop over a few keys shows them all.
pub const SAMPLE: u32 = 61;
const KEPT: usize = 256;
const SHOWN: usize = 10;
const LONGEST: usize = 120;
const WINDOW: Duration = Duration::from_secs(5);

pub struct TopKeys(Mutex<Window>);

struct Window {
    began: Instant,
    counts: HashMap<Box<[u8]>, u32, foldhash::fast::RandomState>,
    /// The last whole window's top keys, with their hits a second.
    top: Vec<(String, f64)>,
}

impl Default for TopKeys {
    fn default() -> Self {
        Self(Mutex::new(Window {
            began: Instant::now(),
            counts: HashMap::default(),
            top: Vec::new(),
        }))
    }
}

impl TopKeys {
    pub fn record(&self, key: &[u8]) {
        let (mut window, key) = (self.0.lock(), &key[..key.len().min(LONGEST)]);
        window.roll();
        if let Some(count) = window.counts.get_mut(key) {
            *count += 1;
        } else if window.counts.len() < KEPT {
            window.counts.insert(key.into(), 1);
        } else {
            // Misra and Gries: a key that is read often survives every round of this.
            window.counts.retain(|_, count| std::mem::replace(count, *count - 1) > 1);
        }
    }

    pub fn top(&self) -> Vec<(String, f64)> {
        let mut window = self.0.lock();
        window.roll();
        window.top.clone()
    }
}

impl Window {
    fn roll(&mut self) {
        let length = self.began.elapsed();
        if length < WINDOW {
            return;
        }
        let mut counts: Vec<_> = self.counts.drain().filter(|(_, count)| *count > 1).collect();
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        let rate = |count: u32| f64::from(count) * f64::from(SAMPLE) / length.as_secs_f64();
        self.top = counts
            .iter()
            .take(SHOWN)
            .map(|(key, count)| (key.escape_ascii().to_string(), rate(*count)))
            .collect();
        self.began = Instant::now();
    }
}
