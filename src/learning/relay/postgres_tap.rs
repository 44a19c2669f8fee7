//! Overhears one connection to Postgres: each statement, what it was given, and the text of its results.
//!
//! Invariant: a result is paired with its own statement, in simple and extended queries and in pipelines.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Instant;

use super::pump::{Speaker, Stop, Tap};
use crate::learning::statement::{Given, Sql, parse};
use crate::learning::value_text::mark_of;
use crate::learning::watching::timeline::{ConnectionId, Event, Origin, Tick};
use crate::learning::watching::watcher::Watcher;
use crate::postgres::{ClientMessage, MessageScanner, ServerMessage, text_of_cell};

const MOST_MARKS: usize = 2000;
const MOST_SLOTS: usize = 200;
const LONGEST_GIVEN: usize = 1024;
const LONGEST_FIRST_CELL: usize = 64;

struct Prepared {
    origin: Origin,
    /// By slot.
    given: Vec<(usize, Given)>,
}

#[derive(Clone)]
struct Bound {
    origin: Origin,
    given: Vec<(usize, Box<str>)>,
}

/// What the server is to answer.
enum Awaited {
    /// The statements of a simple query. They end with `ReadyForQuery`, and share their results.
    Query(Vec<Bound>, Tick),
    Execute(Option<Bound>, Tick),
    Sync,
}

pub struct PostgresTap {
    id: ConnectionId,
    watcher: Rc<RefCell<Watcher>>,
    from_client: MessageScanner,
    from_server: MessageScanner,
    statements: HashMap<Box<[u8]>, Prepared>,
    portals: HashMap<Box<[u8]>, Bound>,
    awaited: VecDeque<Awaited>,
    /// Of the result that is arriving.
    first_row: Option<Vec<Box<str>>>,
    marks: BTreeSet<Box<[u8]>>,
    statement_bytes: usize,
    awaited_bytes: usize,
}

impl Prepared {
    fn bytes(&self, name: &[u8]) -> usize {
        let literal = |(_, it): &(usize, Given)| {
            if let Given::Literal(text) = it { text.len() + 48 } else { 48 }
        };
        name.len() + 96 + self.given.iter().map(literal).sum::<usize>()
    }

    fn bind(&self, parameters: &[Option<String>]) -> Bound {
        let text = |(slot, given): &(usize, Given)| {
            let text = match given {
                Given::Literal(text) => text,
                Given::Parameter(at) => parameters.get(*at)?.as_ref()?,
                Given::NoKey => return None,
            };
            (text.len() <= LONGEST_GIVEN).then(|| (*slot, text.as_str().into()))
        };
        Bound { origin: self.origin.clone(), given: self.given.iter().filter_map(text).collect() }
    }
}

impl PostgresTap {
    pub fn new(id: ConnectionId, watcher: Rc<RefCell<Watcher>>) -> Self {
        Self {
            id,
            watcher,
            from_client: MessageScanner::default(),
            from_server: MessageScanner::default(),
            statements: HashMap::new(),
            portals: HashMap::new(),
            awaited: VecDeque::new(),
            first_row: None,
            marks: BTreeSet::new(),
            statement_bytes: 0,
            awaited_bytes: 0,
        }
    }

    fn prepare(&self, text: &str) -> Vec<Prepared> {
        let prepare = |sql| {
            let (origin, given) = match sql {
                Sql::Read(statement, given) => {
                    (Origin::Read(self.watcher.borrow_mut().intern(statement)?), given)
                }
                Sql::Write(given) => (Origin::Write, given),
            };
            Some(Prepared {
                origin,
                given: given.into_iter().enumerate().take(MOST_SLOTS).collect(),
            })
        };
        parse(text).into_iter().filter_map(prepare).collect()
    }

    fn forget_statement(&mut self, name: &[u8]) {
        self.statement_bytes -= self.statements.remove(name).map_or(0, |it| it.bytes(name));
    }

    fn hear_client(&mut self, message: ClientMessage<'_>) {
        let tick = self.watcher.borrow_mut().tick();
        match message {
            ClientMessage::Query(text) => {
                let bound = self.prepare(&text).iter().map(|it| it.bind(&[])).collect();
                self.awaited.push_back(Awaited::Query(bound, tick));
            }
            ClientMessage::Parse { statement, text } => {
                self.forget_statement(statement);
                if let Some(prepared) = self.prepare(&text).pop() {
                    self.statement_bytes += prepared.bytes(statement);
                    self.statements.insert(statement.into(), prepared);
                }
            }
            ClientMessage::Bind { portal, statement, parameters } => {
                match self.statements.get(statement) {
                    Some(prepared) => {
                        _ = self.portals.insert(portal.into(), prepared.bind(&parameters))
                    }
                    None => _ = self.portals.remove(portal),
                }
            }
            ClientMessage::Execute { portal } => {
                self.awaited.push_back(Awaited::Execute(self.portals.get(portal).cloned(), tick))
            }
            ClientMessage::CloseStatement(statement) => self.forget_statement(statement),
            // The server ignores a `Sync` that comes while it waits for the rows.
            ClientMessage::EndOfCopy => {
                while self.awaited.pop_back_if(|it| matches!(it, Awaited::Sync)).is_some() {}
            }
            ClientMessage::Sync => self.awaited.push_back(Awaited::Sync),
        }
    }

    fn hear_server(&mut self, message: ServerMessage<'_>) {
        match message {
            ServerMessage::Row(cells) => {
                let short = |it: &&&[u8]| it.len() <= LONGEST_FIRST_CELL;
                self.first_row.get_or_insert_with(|| {
                    cells
                        .iter()
                        .filter(short)
                        .filter_map(|it| text_of_cell(it))
                        .map(From::from)
                        .collect()
                });
                let room = MOST_MARKS.saturating_sub(self.marks.len());
                self.marks
                    .extend(cells.iter().filter_map(|it| mark_of(it)).take(room).map(Box::from));
            }
            ServerMessage::EndOfResult => {
                if let Some(Awaited::Execute(bound, began)) =
                    self.awaited.pop_front_if(|it| matches!(it, Awaited::Execute(..)))
                {
                    self.finish(Vec::from_iter(bound), began);
                }
            }
            // After an error, the server skips all up to the next `Sync`.
            ServerMessage::Ready { is_in_transaction } => {
                while self.awaited.pop_front_if(|it| matches!(it, Awaited::Execute(..))).is_some() {
                }
                match self.awaited.pop_front() {
                    Some(Awaited::Query(bound, began)) => self.finish(bound, began),
                    _ => self.finish(Vec::new(), 0),
                }
                if self.awaited.is_empty() {
                    self.portals.retain(|_, _| is_in_transaction);
                    self.awaited_bytes = self.portals.len() * LONGEST_GIVEN;
                    self.awaited.shrink_to(8);
                }
            }
        }
    }

    fn finish(&mut self, statements: Vec<Bound>, began: Tick) {
        let (first_row, marks): (_, Rc<[_]>) = (
            self.first_row.take().unwrap_or_default(),
            std::mem::take(&mut self.marks).into_iter().collect(),
        );
        for Bound { origin, given } in statements {
            let (first_row, marks) = (
                first_row.clone(),
                if origin == Origin::Write { Rc::default() } else { marks.clone() },
            );
            let event = Event {
                origin,
                connection: self.id,
                began,
                ended_at: Instant::now(),
                given,
                first_row,
                marks,
                claimed_by: None.into(),
            };
            self.watcher.borrow_mut().note_statement(event);
        }
    }
}

impl Tap for PostgresTap {
    fn hear(&mut self, speaker: Speaker, bytes: &[u8]) -> Result<(), Stop> {
        let mut scanner = std::mem::take(if speaker == Speaker::Client {
            &mut self.from_client
        } else {
            &mut self.from_server
        });
        let outcome = scanner.scan(bytes, |tag, body| match speaker {
            Speaker::Client => {
                if let Some(message) = ClientMessage::parse(tag, body) {
                    self.awaited_bytes += body.len() * 2 + 128;
                    self.hear_client(message);
                }
            }
            Speaker::Server => {
                ServerMessage::parse(tag, body).into_iter().for_each(|it| self.hear_server(it))
            }
        });
        *(if speaker == Speaker::Client { &mut self.from_client } else { &mut self.from_server }) =
            scanner;
        outcome.ok_or(Stop::Unreadable)
    }

    fn held_bytes(&self) -> usize {
        self.from_client.held_bytes()
            + self.from_server.held_bytes()
            + self.statement_bytes
            + self.awaited_bytes
            + self.marks.len() * 96
    }

    fn screens(&self) -> bool {
        false
    }
}
