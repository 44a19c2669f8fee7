//! A sample of all reads, for how many of them routes cover and what the others are.
//!
//! Invariant: every read is as likely as any other to be among the keys that it keeps, which are bounded.

use std::cell::Cell;
use std::collections::BinaryHeap;

use parking_lot::Mutex;

use crate::key::{SeenKey, group_keys};

const KEPT: usize = 1000;
const LONGEST: usize = 200;
/// A worker looks at each of its first reads, and then at fewer, down to one in this many.
const LONGEST_STRIDE: u32 = 200;
const SAMPLES_PER_STRIDE: u32 = 100;

/// Picks one worker's samples.
#[derive(Default)]
pub struct ReadPicker {
    to_skip: Cell<u32>,
    /// How many reads the next sample stands for.
    weight: Cell<u32>,
    picked: Cell<u32>,
}

impl ReadPicker {
    /// Gives how many reads this one stands for, if it is picked.
    #[inline]
    pub fn pick(&self) -> Option<u32> {
        if let Some(left) = self.to_skip.get().checked_sub(1) {
            self.to_skip.set(left);
            return None;
        }
        self.picked.update(|it| it.saturating_add(1));
        // At random, so that a page which reads its keys in turn shows them all.
        let stride = (self.picked.get() / SAMPLES_PER_STRIDE).min(LONGEST_STRIDE);
        self.to_skip.set(fastrand::u32(..=2 * stride));
        Some(self.weight.replace(self.to_skip.get()) + 1)
    }
}

#[derive(Default)]
pub struct ReadSample(Mutex<State>);

#[derive(Default)]
struct State {
    routed: u64,
    unrouted: u64,
    /// Each has drawn a lot, and the lowest stay. A heavier sample tends to draw a lower one.
    unrouted_keys: BinaryHeap<(u64, Box<[u8]>)>,
}

pub struct ReadShares {
    pub routed: u64,
    pub unrouted: u64,
    /// Shapes of unrouted keys, each with its share of all reads. The busiest first.
    pub shapes: Vec<(String, f64)>,
}

impl ReadSample {
    pub fn record(&self, key: &[u8], is_routed: bool, weight: u32) {
        let mut state = self.0.lock();
        *(if is_routed { &mut state.routed } else { &mut state.unrouted }) += u64::from(weight);
        // Positive floats are ordered as their bits are.
        let lot = (!is_routed)
            .then(|| (-(1.0 - fastrand::f64()).ln() / f64::from(weight)).abs().to_bits());
        let keys = &mut state.unrouted_keys;
        if let Some(lot) = lot.filter(|lot| {
            keys.len() < KEPT || keys.peek().is_some_and(|(highest, _)| lot < highest)
        }) {
            (keys.len() == KEPT).then(|| keys.pop());
            keys.push((lot, key[..key.len().min(LONGEST)].into()));
        }
    }

    pub fn shares(&self) -> ReadShares {
        let state = self.0.lock();
        let (routed, unrouted) = (state.routed, state.unrouted);
        let keys: Vec<_> = state
            .unrouted_keys
            .iter()
            .map(|(_, key)| String::from_utf8_lossy(key).into_owned())
            .collect();
        drop(state);
        let mut distinct: Vec<_> = keys.iter().collect();
        distinct.sort();
        let runs: Vec<_> = distinct.chunk_by(|a, b| a == b).collect();
        let seen: Vec<_> =
            runs.iter().map(|run| SeenKey { key: run[0], known_parts: Vec::new() }).collect();
        let each = unrouted as f64 / (routed + unrouted) as f64 / keys.len() as f64;
        let share = |members: &[(usize, _)]| {
            members.iter().map(|(at, _)| runs[*at].len()).sum::<usize>() as f64 * each
        };
        let mut shapes: Vec<_> =
            group_keys(&seen).iter().map(|it| (it.shape.to_string(), share(&it.members))).collect();
        shapes.sort_by(|a, b| b.1.total_cmp(&a.1));
        ReadShares { routed, unrouted, shapes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_are_those_of_all_reads_early_and_late() {
        fastrand::seed(7);
        let (picker, sample) = (ReadPicker::default(), ReadSample::default());
        for n in 0..1_000_000 {
            let key =
                if n < 100_000 { "menu" } else { ["product:1", "product:2", "user:7"][n % 3] };
            picker
                .pick()
                .inspect(|weight| sample.record(key.as_bytes(), key.starts_with('p'), *weight));
        }
        let ReadShares { routed, unrouted, shapes } = sample.shares();
        let tenths = |share: f64| (share * 10.0).round();
        assert_eq!(tenths(routed as f64 / (routed + unrouted) as f64), 6.0);
        assert_eq!(
            Vec::from_iter(shapes.iter().map(|(it, share)| (&**it, tenths(*share)))),
            [("user:{...}", 3.0), ("menu", 1.0)]
        );
    }
}
