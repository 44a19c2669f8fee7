//! Takes what the relays overhear, and pairs each miss with its fill. It does no I/O.
//!
//! Invariant: everything that it keeps is bounded in bytes, however long it runs.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::time::Instant;

use quick_cache::unsync::Cache;

use super::attribution::{Build, Look, attribute};
use super::ledger::{KeyRecord, Ledger};
use super::timeline::{ConnectionId, Event, LONGEST_BUILD, Origin, Tick, Timeline};
use crate::learning::encoding::Encoding;
use crate::learning::libraries::Libraries;
use crate::learning::statement::Statement;

const MOST_STATEMENT_BYTES: usize = 16 << 20;
const LONGEST_KEY: usize = 1024;
const MOST_KEYS_PER_EVENT: usize = 32;
const MOST_VERSIONS: usize = 4096;
const VERSION_LENGTHS: std::ops::RangeInclusive<usize> = 4..=16;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub statements: u64,
    pub reads: u64,
    pub builds: u64,
    /// Statements, keys and connections that were past a limit, and went unwatched.
    pub unwatched: u64,
}

impl std::fmt::Display for Counts {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "Heard {} cache reads, {} statements and {} builds",
            self.reads, self.statements, self.builds
        )
    }
}

pub struct Watcher {
    libraries: Libraries,
    tick: Tick,
    timeline: Timeline,
    pub(super) ledger: Ledger,
    statements: HashSet<Rc<Statement>>,
    statement_bytes: usize,
    /// By their values, the version keys that are part of other keys.
    versions: Cache<Box<str>, Box<str>>,
    /// How often one connection was seen to serve two builds at once.
    pub(super) shared_postgres: u64,
    pub(super) shared_redis: u64,
    /// How often two builds overlapped on one connection to Redis, with neither inside the other.
    pub(super) multiplexed_redis: u64,
    /// The miss of the last build, and when that ended.
    last_build: Option<(Look, Tick)>,
    pub counts: Counts,
}

pub struct Fill<'a> {
    pub key: &'a [u8],
    /// For a hash, its fields and their values.
    pub value: &'a [u8],
    pub is_hash: bool,
    pub has_ttl: bool,
    /// With `NX`.
    pub only_adds: bool,
}

/// What a command does to a key, other than to read or fill it.
#[derive(Clone, Copy)]
pub enum Touch {
    Delete,
    Expire,
    ChangeInPlace,
}

impl Watcher {
    pub fn new(libraries: Libraries) -> Self {
        Self {
            libraries,
            tick: 0,
            timeline: Timeline::default(),
            ledger: Ledger::default(),
            statements: HashSet::new(),
            statement_bytes: 0,
            versions: Cache::new(MOST_VERSIONS),
            shared_postgres: 0,
            shared_redis: 0,
            multiplexed_redis: 0,
            last_build: None,
            counts: Counts::default(),
        }
    }

    /// Frees what only further builds would need.
    pub fn stop(&mut self) {
        self.timeline = Timeline::default();
    }

    pub fn tick(&mut self) -> Tick {
        self.tick += 1;
        self.tick
    }

    /// The one copy of it that is kept. None if there is no room.
    pub fn intern(&mut self, statement: Rc<Statement>) -> Option<Rc<Statement>> {
        if let Some(known) = self.statements.get(&statement) {
            return Some(known.clone());
        }
        if self.statement_bytes > MOST_STATEMENT_BYTES && self.counts.unwatched.is_multiple_of(64) {
            self.statements.retain(|it| Rc::strong_count(it) > 1);
            self.statement_bytes = self.statements.iter().map(|it| it.bytes()).sum();
        }
        if self.statement_bytes > MOST_STATEMENT_BYTES {
            self.counts.unwatched += 1;
            return None;
        }
        self.statement_bytes += statement.bytes();
        self.statements.insert(statement.clone());
        Some(statement)
    }

    pub fn note_statement(&mut self, event: Event) {
        self.counts.statements += 1;
        self.timeline.push(event);
    }

    /// One command's keys, each with its value unless it missed.
    pub fn note_reads(
        &mut self,
        connection: ConnectionId,
        db: u32,
        found: &[(&[u8], Option<&[u8]>)],
        now: Instant,
    ) {
        let look =
            Look { tick: self.tick(), at: now, connection, statements: self.counts.statements };
        let (mut keys, mut marks) = (Vec::new(), Vec::new());
        for (key, value) in found {
            let Some(key) = self.readable(key) else { continue };
            self.counts.reads += 1;
            value.inspect(|it| self.note_version(key, it));
            let version_key = self.version_key_of(key).map(Box::<str>::from);
            let known = self.ledger.update(db, key, |record| {
                record.hangs_off = version_key.clone().or(record.hangs_off.take());
                record.reads += 1;
                record.hits += u64::from(value.is_some());
                match value {
                    Some(value) => {
                        (record.last_hit, record.digest) = (Some(look), Some(digest(value)))
                    }
                    None => record.note_miss(look),
                }
                record.marks.clone()
            });
            if keys.len() < MOST_KEYS_PER_EVENT {
                marks.extend(known.iter().filter(|_| value.is_some()).cloned());
                keys.push(version_key.unwrap_or(key.into()));
            }
        }
        self.timeline.push(Event {
            origin: Origin::Cache(db, keys.into()),
            connection,
            began: look.tick,
            ended_at: now,
            given: Vec::new(),
            first_row: Vec::new(),
            marks: marks.into(),
            claimed_by: None.into(),
        });
    }

    pub fn note_fill(&mut self, connection: ConnectionId, db: u32, fill: Fill<'_>, now: Instant) {
        let Fill { key, value, is_hash, has_ttl, only_adds } = fill;
        let Some(key) = self.readable(key) else { return };
        self.note_version(key, value);
        let (miss, hit, is_same) = self.ledger.update(db, key, |record| {
            (record.fills, record.is_hash, record.encoding) =
                (record.fills + 1, is_hash, Some(Encoding::of(value)));
            record.fills_with_ttl += u64::from(has_ttl);
            record.adds += u64::from(only_adds);
            record.open_misses.retain(|it| now - it.at < LONGEST_BUILD);
            // On another connection, the oldest miss gives the widest window.
            let own = record.open_misses.iter().position(|it| it.connection == connection);
            let miss = own
                .or((!record.open_misses.is_empty()).then_some(0))
                .map(|at| record.open_misses.remove(at));
            let (hit, is_same) = (
                record.last_hit.take(),
                record.digest.replace(digest(value)) == Some(digest(value)),
            );
            record.unasked_fills += u64::from(miss.is_none() && hit.is_none() && !is_same);
            record.written_back += u64::from(miss.is_none() && hit.is_some() && is_same);
            (miss, hit, is_same)
        });
        let Some(look) = miss.or(hit.filter(|_| !is_same && !is_hash)) else { return };
        let found = attribute(&self.timeline, key, value, look, connection);
        if miss.is_none() {
            let is_refresh = is_refresh(&found.build, key);
            return self.ledger.update(db, key, |it| {
                *(if is_refresh { &mut it.refreshes } else { &mut it.rewrites }) += 1
            });
        }
        self.counts.builds += 1;
        self.shared_postgres += u64::from(found.shows_shared_connection);
        self.shared_redis += u64::from(look.connection != connection);
        let ended = self.tick();
        let overlaps = |(last, ended): (Look, Tick)| {
            last.connection == connection && last.statements < look.statements && look.tick < ended
        };
        self.multiplexed_redis +=
            u64::from(self.last_build.replace((look, ended)).is_some_and(overlaps));
        self.ledger.update(db, key, |record| record.marks = found.marks);
        let version_key = self.version_key_of(key).map(str::to_owned);
        if self.libraries.version_in_key(key).is_none() {
            self.ledger.update(db, version_key.as_deref().unwrap_or(key), |record| {
                record.add_build(found.build)
            });
        }
    }

    pub fn note_touch(&mut self, db: u32, key: &[u8], touch: Touch) {
        let Some(key) = self.readable(key) else { return };
        if self.version_key_of(key).is_some() {
            return;
        }
        self.ledger.update(db, key, |record: &mut KeyRecord| match touch {
            Touch::Delete => {
                (record.last_hit, record.digest, record.deletes) = (None, None, record.deletes + 1)
            }
            Touch::Expire => record.ttls_set += 1,
            Touch::ChangeInPlace => record.is_changed_in_place = true,
        });
    }

    fn readable<'a>(&mut self, key: &'a [u8]) -> Option<&'a str> {
        let text = str::from_utf8(key)
            .ok()
            .filter(|it| it.len() <= LONGEST_KEY && !it.contains(char::is_control));
        self.counts.unwatched += u64::from(text.is_none());
        text
    }

    fn note_version(&mut self, key: &str, value: &[u8]) {
        if self.libraries.version_in_key(key).is_some()
            && let Some(text) = value.split(|it| !it.is_ascii_graphic()).max_by_key(|it| it.len())
            && VERSION_LENGTHS.contains(&text.len())
        {
            self.versions.insert(String::from_utf8_lossy(text).into(), key.into());
        }
    }

    /// Of several, the first is the widest: a function's version stands before an instance's.
    fn version_key_of(&self, key: &str) -> Option<&str> {
        let starts = (key.len().saturating_sub(2 * VERSION_LENGTHS.end())..key.len())
            .filter(|_| !self.versions.is_empty());
        let mut texts = starts.flat_map(|from| {
            VERSION_LENGTHS.filter_map(move |length| key.get(from..from + length))
        });
        texts.find_map(|it| self.versions.get(it)).map(|it| &**it)
    }
}

/// Whether a fill after a hit came from the key's own rows, as when a value is written through or built ahead of time.
fn is_refresh(build: &Build, key: &str) -> bool {
    let has_parts = !crate::key::variable_parts(key, &[]).is_empty();
    build.steps.iter().any(|it| match it.origin {
        Origin::Write => !it.key_parts.is_empty(),
        Origin::Read(_) => {
            it.during.is_some() && it.explains > 0 && (!it.key_parts.is_empty() || !has_parts)
        }
        Origin::Cache(..) => false,
    })
}

fn digest(value: &[u8]) -> u64 {
    foldhash::fast::FixedState::default().hash_one(value)
}
