//! A client's open transaction: the one record of what it has queued.
//!
//! Invariant: nothing is done for a queued command until `EXEC`, so the routes of that moment
//! apply. A queued `SELECT` or name counts only if `EXEC`'s reply shows that it was carried out.

use std::collections::HashSet;

use bytes::Bytes;

use super::command::Command;
use crate::redis::Failure;
use crate::resp::{self, Request};

/// Of the commands that touch no route, so much is kept in case a reload makes them.
const MOST_UNROUTED_BYTES: usize = 1 << 20;

pub struct Transaction {
    pub keeper: Keeper,
    pub queued: Vec<Queued>,
    /// Of those.
    pub bytes: usize,
    /// How many commands it has, kept or not.
    count: usize,
    has_left_out: bool,
    pub has_seen_reload: bool,
    /// The routed keys that it deletes.
    pub deleted: HashSet<Bytes>,
    /// Each with its place among the commands.
    selects: Vec<(usize, u32)>,
    name: Option<(usize, Bytes)>,
}

/// Who holds the commands until `EXEC`.
pub enum Keeper {
    /// On the client's dedicated connection.
    Redis,
    /// snowshed, because the node is not known at `MULTI`.
    Cluster { slot: Option<u16> },
    /// snowshed, because Redis is down. It may have only fills, or only routed reads.
    Outage(Failure),
    /// Nobody: snowshed has refused one of them.
    Aborted,
}

#[derive(Clone)]
pub struct Queued {
    pub command: Command,
    pub db: u32,
    pub place: usize,
    /// As the client sent it.
    pub request: Request,
    /// As Redis gets it.
    pub sent: Request,
    /// Whether that is a script which stands for a write to a field.
    pub is_scripted: bool,
}

impl Queued {
    pub fn new(command: Command, db: u32, request: Request) -> Self {
        Self { command, db, place: 0, sent: request.clone(), request, is_scripted: false }
    }
}

impl Transaction {
    pub fn new(keeper: Keeper) -> Self {
        let (queued, bytes, count, has_left_out, has_seen_reload, selects, name) =
            Default::default();
        Self {
            keeper,
            queued,
            bytes,
            count,
            has_left_out,
            has_seen_reload,
            selects,
            name,
            deleted: HashSet::new(),
        }
    }

    pub fn push(&mut self, queued: Queued, is_routed: bool) {
        let bytes = self.bytes + queued.sent.frame().len() + size_of::<Queued>();
        match self.keeper {
            Keeper::Aborted => {}
            Keeper::Redis if !is_routed && bytes > MOST_UNROUTED_BYTES => self.has_left_out = true,
            _ => {
                self.queued.push(Queued { place: self.count, ..queued });
                self.bytes = bytes;
            }
        }
        self.skip();
    }

    /// For a command that touches no key.
    pub fn skip(&mut self) {
        self.count += 1;
    }

    pub fn abort(&mut self) {
        *self = Self::new(Keeper::Aborted);
    }

    /// Whether `queued` has every command.
    pub fn is_whole(&self) -> bool {
        self.queued.len() == self.count
    }

    /// Whether a command that was not kept may touch a route by now, or a script may have none.
    pub fn is_outdated(&self, has_route: impl Fn(&Queued) -> bool) -> bool {
        self.has_seen_reload
            && (self.has_left_out || self.queued.iter().any(|it| it.is_scripted && !has_route(it)))
    }

    pub fn select(&mut self, db: u32) {
        self.selects.push((self.count, db));
    }

    pub fn set_name(&mut self, name: Bytes) {
        self.name = Some((self.count, name));
    }

    pub fn last_db(&self) -> Option<u32> {
        self.selects.last().map(|(_, db)| *db)
    }

    pub fn changes_connection(&self) -> bool {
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
