//! Changes that have been streamed, and may not be visible yet.
//!
//! Invariant: Postgres streams a commit before queries can see it, and a load in between would
//! read the old row. So a batch is held until a snapshot shows every transaction in it.

use std::collections::HashSet;

use crate::postgres::change::{Batch, Change};

pub struct PendingBatch<C = Change> {
    pub changes: HashSet<C>,
    pub position: u64,
    /// The transactions that no snapshot has shown yet.
    unseen: Vec<u32>,
}

impl<C> PendingBatch<C> {
    pub fn new(position: u64) -> Self {
        Self { changes: HashSet::new(), position, unseen: Vec::new() }
    }

    pub fn note_transaction(&mut self, xid: u32) {
        if self.unseen.last() != Some(&xid) {
            self.unseen.push(xid);
        }
    }

    /// `snapshot` is the text of `pg_current_snapshot()`.
    pub fn note_snapshot(&mut self, snapshot: &str) {
        self.unseen.retain(|xid| !is_visible(*xid, snapshot));
    }

    pub fn is_visible(&self) -> bool {
        self.unseen.is_empty()
    }

    pub fn take(&mut self) -> Option<Batch<C>> {
        self.is_visible()
            .then(|| Batch { changes: std::mem::take(&mut self.changes), position: self.position })
    }
}

/// `snapshot` is `xmin:xmax:running,...` in 64 bits. The stream's 32 bits are compared modulo 2^32.
fn is_visible(xid: u32, snapshot: &str) -> bool {
    let mut numbers =
        snapshot.split([':', ',']).skip(1).filter_map(|number| number.parse::<u64>().ok());
    let has_ended =
        numbers.next().is_some_and(|xmax| (xmax as u32).wrapping_sub(xid).cast_signed() > 0);
    has_ended && numbers.all(|running| running as u32 != xid)
}

#[cfg(test)]
mod tests {
    use super::is_visible;

    #[test]
    fn visibility_survives_wraparound() {
        let snapshot = "4294967290:4294967301:4294967290,4294967299";
        for (xid, visible) in [
            (u32::MAX - 6, true),
            (u32::MAX - 5, false),
            (u32::MAX, true),
            (3, false),
            (4, true),
            (5, false),
            (6, false),
        ] {
            assert_eq!(is_visible(xid, snapshot), visible, "{xid}");
        }
        assert!(is_visible(9, "10:10:") && !is_visible(9, ""));
    }
}
