//! Where each poll of the outbox starts. While any transaction stays open, deleted rows stay in
//! the index, and a poll from the start would cost more each time.
//!
//! Invariant: no row at or below `settled` can still appear. Rows commit out of order, so an id
//! is settled only once every transaction that was writing when it was read has ended.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

const SETTLE_EVERY: Duration = Duration::from_secs(1);

pub struct Cursor {
    pub polled_at: Instant,
    /// The highest id read.
    highest: i64,
    settled: i64,
    /// An id that was `highest`, and those of that moment's writers that may still be open.
    settling: Option<(i64, Vec<String>)>,
    writers_due: Instant,
    /// When a poll may next go back to `settled`, and to the start.
    unsettled_due: Instant,
    everything_due: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum PollRange {
    New,
    Unsettled,
    /// In case someone has restarted the ids.
    Everything,
}

pub struct Poll {
    pub after: i64,
    range: PollRange,
}

impl Poll {
    /// Whether it sees every row that has committed.
    pub fn is_complete(&self) -> bool {
        self.range != PollRange::New
    }
}

impl Cursor {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            polled_at: now,
            highest: 0,
            settled: 0,
            settling: None,
            writers_due: now,
            unsettled_due: now,
            everything_due: now,
        }
    }

    pub fn wants_writers(&self) -> bool {
        self.settled < self.highest && Instant::now() >= self.writers_due
    }

    /// `writers` are the transactions that have the outbox open for writing now.
    pub fn note_writers(&mut self, writers: Vec<String>) {
        self.writers_due = Instant::now() + SETTLE_EVERY;
        let (_, open) = self.settling.get_or_insert((self.highest, writers.clone()));
        open.retain(|writer| writers.contains(writer));
    }

    pub fn skip_writers(&mut self) {
        self.writers_due = Instant::now() + SETTLE_EVERY * 60;
    }

    pub fn begin(&mut self) -> Poll {
        self.polled_at = Instant::now();
        match self.polled_at {
            now if now >= self.everything_due => Poll { after: 0, range: PollRange::Everything },
            now if now >= self.unsettled_due => {
                Poll { after: self.settled, range: PollRange::Unsettled }
            }
            _ => Poll { after: self.highest, range: PollRange::New },
        }
    }

    /// The two longer kinds of poll get a tenth and a hundredth of the time.
    pub fn finish(&mut self, poll: Poll, found: Option<RangeInclusive<i64>>, was_full: bool) {
        let took = self.polled_at.elapsed();
        if let Some(found) = found {
            if *found.start() <= self.settled {
                (self.settled, self.highest, self.settling) = (0, 0, None);
            }
            self.highest = self.highest.max(*found.end());
        }
        if poll.range == PollRange::Everything {
            self.everything_due = self.polled_at + SETTLE_EVERY.max(took * 100);
        }
        if poll.is_complete() && !was_full {
            if let Some((id, _)) = self.settling.take_if(|(_, open)| open.is_empty()) {
                self.settled = id;
            }
            if poll.range == PollRange::Unsettled {
                self.unsettled_due = self.polled_at + (took * 10).min(took + SETTLE_EVERY);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn poll(cursor: &mut Cursor, found: Option<RangeInclusive<i64>>) -> i64 {
        cursor.finish(Poll { after: cursor.settled, range: PollRange::Unsettled }, found, false);
        cursor.settled
    }

    #[test]
    fn an_id_is_settled_by_the_first_poll_after_its_writers_have_ended() {
        let mut cursor = Cursor::new();
        poll(&mut cursor, Some(2..=5));
        cursor.note_writers(vec!["slow".into()]);
        assert_eq!(poll(&mut cursor, Some(6..=9)), 0);
        cursor.note_writers(vec!["later".into()]);
        assert_eq!(poll(&mut cursor, Some(1..=1)), 5);
        assert_eq!(poll(&mut cursor, Some(1..=1)), 0, "the ids were restarted");
    }
}
