//! The changes to client-loaded routes that one replica has yet to replay. An application may build an old
//! value from it meanwhile, so each is made again once it has. It does no I/O and reads no clock.
//!
//! Invariant: no change is dropped before the replica has it. Past a bound, whole routes stand for their keys.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use crate::postgres::Change;

const MOST_BYTES: usize = 8 << 20;
const OVERHEAD: usize = 96;
/// A purge takes about this long to begin. A value that is built within it is also capped, as any after a change.
const USUAL_LAG: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Repeats {
    owed: VecDeque<Owed>,
    bytes: usize,
}

struct Owed {
    change: Change,
    position: u64,
    noted_at: Instant,
    /// It is not repeated if the replica is quick.
    only_if_late: bool,
}

fn bytes(change: &Change) -> usize {
    OVERHEAD + if let Change::Key(_, key) = change { key.len() } else { 0 }
}

impl Repeats {
    /// They were made by the time that the log reached `position`.
    pub fn owe(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        position: u64,
        only_if_late: bool,
        now: Instant,
    ) {
        for change in changes {
            self.bytes += bytes(&change);
            self.owed.push_back(Owed { change, position, noted_at: now, only_if_late });
        }
        if self.bytes > MOST_BYTES {
            let noted_at = self.owed.front().map_or(now, |it| it.noted_at);
            let position = self.owed.iter().map(|it| it.position).fold(position, u64::max);
            let routes: BTreeSet<_> =
                std::mem::take(self).owed.into_iter().map(|it| it.change.route()).collect();
            self.owe(routes.into_iter().map(Change::EveryValue), position, false, noted_at);
        }
    }

    pub fn take_due(&mut self, replayed: u64, now: Instant) -> Vec<Change> {
        let mut due = Vec::new();
        while let Some(owed) = self.owed.pop_front_if(|it| it.position <= replayed) {
            self.bytes -= bytes(&owed.change);
            due.extend(
                (!owed.only_if_late || now - owed.noted_at > USUAL_LAG).then_some(owed.change),
            );
        }
        due
    }

    pub fn owed(&self) -> impl Iterator<Item = &Change> {
        self.owed.iter().map(|it| &it.change)
    }

    /// Whether the next leader must make up for what this one would leave undone.
    pub fn is_overdue(&self, now: Instant) -> bool {
        self.owed.front().is_some_and(|it| now - it.noted_at > USUAL_LAG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::RouteId;

    #[test]
    fn a_change_comes_again_once_it_is_replayed_and_a_flood_becomes_its_route() {
        let (mut repeats, now, route) = (Repeats::default(), Instant::now(), RouteId::default());
        let key = |n: u64| Change::Key(route, n.to_string().into());
        repeats.owe([Change::EveryValue(route)], 1, true, now);
        (2..5).for_each(|n| repeats.owe([key(n)], n, false, now));
        assert_eq!(repeats.take_due(3, now), [key(2), key(3)]);
        assert!(!repeats.is_overdue(now) && repeats.is_overdue(now + USUAL_LAG * 2));
        (5..200_000).for_each(|n| repeats.owe([key(n)], n, false, now));
        assert!(repeats.bytes <= MOST_BYTES && repeats.take_due(4, now).is_empty());
        let due = repeats.take_due(200_000, now);
        assert_eq!(
            (due.first(), due.last(), repeats.bytes),
            (Some(&Change::EveryValue(route)), Some(&key(199_999)), 0)
        );
    }
}
