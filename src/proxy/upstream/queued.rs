//! What an open transaction would change about its connection.
//!
//! Invariant: a queued `SELECT` or name counts only if `EXEC`'s reply shows that it was carried
//! out.

use bytes::Bytes;

use crate::resp;

#[derive(Default)]
pub struct QueuedCommands {
    pub count: usize,
    /// Each with its place among the commands.
    selects: Vec<(usize, u32)>,
    name: Option<(usize, Bytes)>,
}

impl QueuedCommands {
    pub fn select(&mut self, db: u32) {
        self.selects.push((self.count, db));
    }

    pub fn set_name(&mut self, name: Bytes) {
        self.name = Some((self.count, name));
    }

    pub fn last_db(&self) -> Option<u32> {
        self.selects.last().map(|(_, db)| *db)
    }

    pub fn changes_anything(&self) -> bool {
        !self.selects.is_empty() || self.name.is_some()
    }

    /// The database and the name that `reply`, to `EXEC`, leaves the connection with.
    pub fn outcome(self, reply: &[u8]) -> (Option<u32>, Option<Bytes>) {
        let results: Vec<_> = resp::elements(reply).into_iter().flatten().collect();
        let was_done = |place: &usize| results.get(*place).is_some_and(|it| *it == b"+OK\r\n");
        (
            self.selects.iter().rfind(|(place, _)| was_done(place)).map(|(_, db)| *db),
            self.name.filter(|(place, _)| was_done(place)).map(|(_, name)| name),
        )
    }
}
