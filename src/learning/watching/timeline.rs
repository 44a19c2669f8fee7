//! What the application has lately read, from Postgres and from its cache, in order.
//!
//! Invariant: it holds a bounded number of bytes, and the oldest go first.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::learning::statement::Statement;

const MOST_BYTES: usize = 24 << 20;
pub const LONGEST_BUILD: Duration = Duration::from_secs(30);

/// Counts what happens, so that no two things are at the same time.
pub type Tick = u64;
/// One of the application's connections, to either server.
pub type ConnectionId = u32;
pub type Marks = Rc<[Box<[u8]>]>;

/// Where some text came from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Read(Rc<Statement>),
    Write,
    /// Keys that one command read, and their database.
    Cache(u32, Rc<[Box<str>]>),
}

pub struct Event {
    pub origin: Origin,
    pub connection: ConnectionId,
    pub began: Tick,
    pub ended_at: Instant,
    /// By slot, what a statement was given.
    pub given: Vec<(usize, Box<str>)>,
    pub first_row: Vec<Box<str>>,
    pub marks: Marks,
    /// The miss whose value it was seen to be for.
    pub claimed_by: Cell<Option<Tick>>,
}

impl Event {
    pub fn is_sql(&self) -> bool {
        !matches!(self.origin, Origin::Cache(..))
    }

    fn bytes(&self) -> usize {
        let keys = if let Origin::Cache(_, keys) = &self.origin { &keys[..] } else { &[] };
        let texts = self.given.iter().map(|(_, it)| it).chain(&self.first_row).chain(keys);
        texts
            .map(|it| it.len())
            .chain(self.marks.iter().map(|it| it.len()))
            .map(|it| it + 40)
            .sum::<usize>()
            + 256
    }
}

#[derive(Default)]
pub struct Timeline {
    events: VecDeque<Event>,
    bytes: usize,
}

impl Timeline {
    pub fn push(&mut self, event: Event) {
        let now = event.ended_at;
        self.bytes += event.bytes();
        self.events.push_back(event);
        while let Some(oldest) = self
            .events
            .pop_front_if(|it| self.bytes > MOST_BYTES || now - it.ended_at > LONGEST_BUILD)
        {
            self.bytes -= oldest.bytes();
        }
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &Event> + Clone {
        self.events.iter().rev()
    }
}
