//! One table, its log and a replication slot.
//!
//! Invariant: a commit is in the log, and can be streamed, before queries see it, and they see it
//! before its writer is told.

use std::collections::BTreeSet;
use std::time::Instant;

use bytes::Bytes;

pub const ROWS: usize = 12;

/// Versions rise across the table, and a row's value is its version.
#[derive(Clone, Copy, Default)]
pub struct Row {
    pub version: u64,
    pub exists: bool,
    /// The last version in which it did not exist.
    pub last_absent: u64,
    /// The last version whose writer has been told that it committed.
    pub acknowledged: u64,
    pub is_locked: bool,
}

impl Row {
    pub fn value(&self) -> Option<Bytes> {
        self.exists.then(|| Bytes::copy_from_slice(&self.version.to_be_bytes()))
    }
}

pub struct Commit {
    pub rows: Vec<usize>,
    /// The log does not say which rows it changed, as for a `TRUNCATE`.
    pub hides_rows: bool,
    pub at: Instant,
}

#[derive(Default)]
pub struct PostgresModel {
    pub rows: [Row; ROWS],
    /// A commit's xid is its index, and its position is one more.
    pub log: Vec<Commit>,
    pub invisible: BTreeSet<usize>,
    last_version: u64,
    /// Goes up with each `ALTER TABLE`.
    pub catalog: u64,
    /// How far the slot has been confirmed, if there is one.
    pub slot: Option<u64>,
    /// The term that streams from it.
    pub slot_holder: Option<u64>,
}

impl PostgresModel {
    pub fn position(&self) -> u64 {
        self.log.len() as u64
    }

    /// Gives the xid, unless a row is locked.
    pub fn write_to_log(&mut self, commit: Commit) -> Option<usize> {
        if commit.rows.iter().any(|row| self.rows[*row].is_locked) {
            return None;
        }
        commit.rows.iter().for_each(|row| self.rows[*row].is_locked = true);
        self.invisible.insert(self.log.len());
        self.log.push(commit);
        Some(self.log.len() - 1)
    }

    /// Making a slot writes to the log.
    pub fn ensure_slot(&mut self, at: Instant) {
        if self.slot.is_none() {
            self.log.push(Commit { rows: Vec::new(), hides_rows: false, at });
            self.slot = Some(self.position());
        }
    }

    pub fn make_visible(&mut self, xid: usize) {
        self.invisible.remove(&xid);
        self.last_version += 1;
        for row in &self.log[xid].rows {
            let (row, version, exists) =
                (&mut self.rows[*row], self.last_version, fastrand::u8(..4) > 0);
            let last_absent = if exists { row.last_absent } else { version };
            // Its writer may be told at once, which is the hardest case.
            *row = Row { version, exists, last_absent, acknowledged: version, is_locked: false };
        }
    }

    /// Changes every value, with nothing in the log. Strict reads need not see it at once.
    pub fn alter_table(&mut self) {
        self.catalog += 1;
        self.last_version += 1;
        self.rows
            .iter_mut()
            .filter(|row| row.exists)
            .for_each(|row| row.version = self.last_version);
    }

    pub fn value(&self, row: usize) -> Option<Bytes> {
        self.rows[row].value()
    }

    /// As `pg_current_snapshot()` gives it.
    pub fn snapshot(&self) -> String {
        let running: Vec<_> = self.invisible.iter().map(usize::to_string).collect();
        format!(
            "{}:{}:{}",
            self.invisible.first().unwrap_or(&self.log.len()),
            self.log.len(),
            running.join(",")
        )
    }
}

pub fn version_of(value: &[u8]) -> u64 {
    u64::from_be_bytes(value.try_into().unwrap())
}
