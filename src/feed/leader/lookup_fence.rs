//! Holds a strict position back until lookups can no longer have missed a key.
//!
//! A lookup sees a later snapshot than its change. If a row has left the join in between, the
//! key is found only by that later change, whose own lookup can miss it in the same way, once for
//! each table of the join.
//!
//! Invariant: a position is released only when the stream has passed every lookup's snapshot, or
//! has done so once for each lookup of the longest route.

pub struct LookupFence {
    /// The most lookups that one route has.
    rounds: usize,
    /// No lookup has seen a commit past this.
    latest_snapshot: u64,
    held: Option<Held>,
    released: Option<u64>,
}

struct Held {
    position: u64,
    /// Where the present round ends.
    until: u64,
    rounds_left: usize,
}

impl LookupFence {
    /// The last leader's lookups saw nothing past `end`.
    pub fn new(rounds: usize, confirmed: u64, end: u64) -> Self {
        let mut fence = Self { rounds, latest_snapshot: 0, held: None, released: None };
        fence.note_lookup(end);
        fence.advance(confirmed);
        fence
    }

    /// A change of the schema has given some route this many lookups.
    pub fn lengthen(&mut self, rounds: usize) {
        self.rounds = self.rounds.max(rounds);
    }

    pub fn note_lookup(&mut self, snapshot: u64) {
        if self.rounds > 0 {
            self.latest_snapshot = self.latest_snapshot.max(snapshot);
        }
    }

    /// The keys that were found for every change up to `position` have left Redis.
    pub fn advance(&mut self, position: u64) {
        let until = self.latest_snapshot;
        match &mut self.held {
            _ if until <= position => (self.held, self.released) = (None, Some(position)),
            Some(held) if position < held.until => {}
            Some(held) if held.rounds_left > 1 => {
                (held.until, held.rounds_left) = (until, held.rounds_left - 1);
            }
            held => {
                let done = held.replace(Held { position, until, rounds_left: self.rounds });
                self.released = done.map(|it| it.position).or(self.released);
            }
        }
    }

    /// What strict reads may be told.
    pub fn released(&self) -> Option<u64> {
        self.released
    }
}

#[cfg(test)]
mod tests {
    use super::LookupFence;

    #[test]
    fn a_position_waits_one_round_for_each_lookup_and_no_longer() {
        let mut fence = LookupFence::new(2, 0, 0);
        let released = [(10, 20), (15, 20), (20, 30), (30, 40), (40, 50), (50, 60), (60, 60)].map(
            |(position, snapshot)| {
                fence.note_lookup(snapshot);
                fence.advance(position);
                fence.released().unwrap()
            },
        );
        assert_eq!(released, [0, 0, 0, 10, 10, 30, 60]);
    }

    #[test]
    fn a_new_leader_waits_for_what_the_last_may_have_seen() {
        assert_eq!(LookupFence::new(1, 5, 9).released(), None);
        assert_eq!(LookupFence::new(0, 5, 9).released(), Some(5));
    }
}
