//! The leader's memory of recent invalidations, to repeat them if Redis goes back in time.
//!
//! Invariant: it holds a bounded number of bytes, and knows how far back it is complete.

use std::collections::VecDeque;

use crate::postgres::Change;

const MAX_BYTES: usize = 8 << 20;
const OVERHEAD: usize = 96;

#[derive(Default)]
pub struct History {
    /// Each change, with the last checkpoint before it was applied.
    changes: VecDeque<(u64, Change)>,
    bytes: usize,
    complete_from: u64,
}

impl History {
    pub fn record(&mut self, checkpoint: u64, change: Change) {
        self.bytes += weight(&change);
        self.changes.push_back((checkpoint, change));
        while let Some((oldest, dropped)) = self.changes.pop_front_if(|_| self.bytes > MAX_BYTES) {
            self.bytes -= weight(&dropped);
            self.complete_from = oldest + 1;
        }
    }

    /// What was applied after `checkpoint`, unless some of it has been dropped. From here on it
    /// counts as applied after `latest`, since its repeat can be lost too.
    pub fn repeat_since(&mut self, checkpoint: u64, latest: u64) -> Option<Vec<Change>> {
        let later = self.changes.iter_mut().filter(|(after, _)| *after >= checkpoint);
        let repeat = |(after, change): &mut (u64, Change)| {
            *after = latest;
            change.clone()
        };
        (checkpoint >= self.complete_from).then(|| later.map(repeat).collect())
    }
}

fn weight(change: &Change) -> usize {
    OVERHEAD + if let Change::Key(_, key) = change { key.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_answers_only_for_checkpoints_that_it_has_whole() {
        let (mut history, route) =
            (History::default(), crate::config::RouteId::sequence().next().unwrap());
        for checkpoint in [1, 1, 2, 3] {
            history.record(checkpoint, Change::Key(route, vec![0; MAX_BYTES / 4].into()));
        }
        assert_eq!(
            [1, 2, 4].map(|checkpoint| history.repeat_since(checkpoint, 3).map(|all| all.len())),
            [None, Some(2), Some(0)]
        );
    }
}
