//! What `Leader` asks of Redis and Postgres, and what it hears back.
//!
//! Invariant: each action is answered by exactly one event before the next is given.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::LeaderError;
use super::purges::tracker::PurgeStart;
use crate::cache::{Route, RoutedKey};
use crate::feed::stream::format::{Appended, Author, Head, Mark, StoredMark};
use crate::postgres::{Batch, Health};

pub enum LeaderAction {
    /// Answered by `Batch`, which is empty if there is none by the deadline.
    ReadBatch {
        deadline: Instant,
    },
    /// Remove these keys' leases, and then the keys.
    Invalidate(Rc<[RoutedKey]>),
    /// Answered by `Health`.
    CheckHealth,
    /// Answered by `Term`.
    ReadTerm,
    /// Store this term as the latest.
    ClaimTerm(String),
    /// Answered by `Marks`.
    ReadMarks(Vec<u16>),
    /// Fails unless each is still as it was read.
    ReplaceMarks(Vec<StoredMark>, Mark),
    /// Answered by `Appended`.
    Append(Author, Rc<[RoutedKey]>, Box<Head>),
    /// Start these in the background, and then let Postgres forget every batch so far.
    Confirm {
        purges: Vec<(Arc<Route>, PurgeStart)>,
    },
    Sleep(Duration),
    Resign(Result<(), LeaderError>),
}

pub enum LeaderEvent {
    /// The first event, and the answer to an action that has no other.
    Done,
    Failed(LeaderError),
    Batch {
        batch: Batch,
        awaits_confirmation: bool,
    },
    Health(Health),
    Term(Option<String>),
    Marks(Vec<StoredMark>),
    Appended(Appended),
}
