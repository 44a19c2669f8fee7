//! Sorts out which recent reads one fill may have been built from. It does no I/O and reads no clock.
//!
//! Other visitors' statements run between a miss and its fill too, and the build's own may have run before
//! the miss. So two ties count for more than time: a statement was given a part of the key, and its results
//! are in the value.
//!
//! Invariant: a `Build` holds no text but parts of its key.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::timeline::{ConnectionId, Event, Marks, Origin, Tick, Timeline};
use crate::key::places_of;
use crate::learning::value_text::ValueText;

const MOST_DURING: usize = 3000;
const MOST_BEFORE: usize = 600;
const LOOK_BACK: Duration = Duration::from_secs(5);
const QUIET_BEFORE: Duration = Duration::from_millis(100);
const MOST_STEPS: usize = 400;
const MOST_KEPT_MARKS: usize = 32;

/// A read of the key that was followed by a fill.
#[derive(Clone, Copy)]
pub struct Look {
    pub tick: Tick,
    pub at: Instant,
    pub connection: ConnectionId,
    /// How many had been heard by then.
    pub statements: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Step {
    pub origin: Origin,
    /// Its connection, if it ran between the miss and the fill.
    pub during: Option<ConnectionId>,
    pub key_parts: Vec<KeyPart>,
    /// How much of the value only it accounts for.
    pub explains: usize,
}

/// A slot that was given a part of the key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyPart {
    pub slot: usize,
    pub text: Box<str>,
    /// An earlier row had that text in another column, so the slot may have been given the other's.
    pub is_ambiguous: bool,
}

pub struct Build {
    pub steps: Vec<Step>,
    /// The connections to Postgres that its ties show to be the builder's. Several are all as likely.
    pub anchors: BTreeSet<ConnectionId>,
    /// Those on which the miss and the fill came.
    pub redis_connections: [ConnectionId; 2],
    /// Nobody else was seen to be at work.
    pub is_quiet: bool,
    /// The value has a token that came from no row.
    pub holds_secret: bool,
}

pub struct Attribution {
    pub build: Build,
    /// Some of the rows' text that is in the value.
    pub marks: Marks,
    /// An anchor also served a build that had begun earlier, so the application lends out connections by the statement.
    pub shows_shared_connection: bool,
}

struct Candidate<'a> {
    event: &'a Event,
    is_during: bool,
    key_parts: Vec<KeyPart>,
    /// The bytes of its marks that are in the value, and of those that nothing above it accounts for.
    held: usize,
    explains: usize,
}

impl Candidate<'_> {
    fn has_both_ties(&self) -> bool {
        self.held > 0 && !self.key_parts.is_empty()
    }
}

pub fn attribute(
    timeline: &Timeline,
    key: &str,
    value: &[u8],
    miss: Look,
    filled_on: ConnectionId,
) -> Attribution {
    let (text, mut candidates) = (ValueText::new(value), candidates(timeline, key, miss));
    let mut marks = BTreeSet::new();
    for candidate in &mut candidates {
        for mark in candidate.event.marks.iter().filter(|it| text.holds(it)) {
            candidate.held += mark.len();
            marks.extend((marks.len() < MOST_KEPT_MARKS).then(|| mark.clone()));
        }
        // A count is often stored as it is.
        if candidate.is_during
            && matches!(&candidate.event.first_row[..], [only] if only.as_bytes() == value)
        {
            (candidate.held, candidate.explains) = (value.len(), value.len());
        }
    }
    // The sort is stable, so of two that are alike the later comes first.
    candidates.sort_by_key(|it| {
        Reverse((it.has_both_ties(), it.is_during, if it.is_during { it.held } else { 0 }))
    });
    let mut explained = text.unexplained();
    for candidate in candidates.iter_mut().filter(|it| it.held > 0) {
        candidate.explains =
            candidate.explains.max(text.explain(&candidate.event.marks, &mut explained));
    }
    let (anchors, redis_connections) = (anchors(&candidates), [miss.connection, filled_on]);
    let during = || candidates.iter().filter(|it| it.is_during && it.event.is_sql());
    let is_anothers = |it: &Candidate<'_>| {
        !it.has_both_ties() && it.event.claimed_by.get().is_some_and(|it| it < miss.tick)
    };
    let shows_shared_connection = during()
        .any(|it| anchors.len() == 1 && anchors.contains(&it.event.connection) && is_anothers(it));
    during()
        .filter(|it| it.has_both_ties() && it.explains > 0)
        .for_each(|it| it.event.claimed_by.set(Some(miss.tick)));

    let mut lately = timeline
        .newest_first()
        .take_while(|it| it.ended_at + QUIET_BEFORE > miss.at)
        .take(MOST_DURING);
    let is_quiet = BTreeSet::from_iter(during().map(|it| it.event.connection)).len() <= 1
        && lately.all(|it| it.is_sql() || redis_connections.contains(&it.connection));
    let step = |it: Candidate<'_>| {
        let during = it.is_during.then_some(it.event.connection);
        let is_of_interest = it.is_during
            || it.explains > 0
            || !it.key_parts.is_empty() && it.event.origin != Origin::Write;
        is_of_interest.then(|| Step {
            origin: it.event.origin.clone(),
            during,
            key_parts: it.key_parts,
            explains: it.explains,
        })
    };
    candidates.sort_by_key(|it| {
        Reverse((it.explains > 0, anchors.contains(&it.event.connection), it.is_during))
    });
    let mut seen = BTreeSet::new();
    let steps = candidates
        .into_iter()
        .filter_map(step)
        .filter(|it| seen.insert(it.clone()))
        .take(MOST_STEPS)
        .collect();
    let holds_secret = text.has_own_secret(key, &explained);
    let build = Build { steps, anchors, redis_connections, is_quiet, holds_secret };
    Attribution { build, marks: marks.into_iter().collect(), shows_shared_connection }
}

/// The newest first.
fn candidates<'a>(timeline: &'a Timeline, key: &str, miss: Look) -> Vec<Candidate<'a>> {
    let events = timeline.newest_first().take_while(|it| it.ended_at + LOOK_BACK > miss.at);
    let (mut room, mut found) = ([MOST_BEFORE, MOST_DURING], Vec::new());
    for event in events.take(MOST_BEFORE + MOST_DURING) {
        let is_during = event.began > miss.tick;
        let is_own_look =
            matches!(&event.origin, Origin::Cache(_, keys) if keys.iter().any(|it| **it == *key));
        if room[usize::from(is_during)] == 0 || is_own_look {
            continue;
        }
        room[usize::from(is_during)] -= 1;
        let in_key = event.given.iter().filter(|(_, text)| places_of(key, text).next().is_some());
        let key_parts = in_key.map(|(slot, text)| KeyPart {
            slot: *slot,
            text: text.clone(),
            is_ambiguous: false,
        });
        found.push(Candidate {
            event,
            is_during,
            key_parts: key_parts.collect(),
            held: 0,
            explains: 0,
        });
    }
    let mut doubled = BTreeSet::new();
    for Candidate { event, key_parts, .. } in found.iter_mut().rev().filter(|it| it.is_during) {
        for part in key_parts {
            part.is_ambiguous = doubled.contains(&(event.connection, part.text.clone()));
            let is_in_another_column =
                match event.first_row.iter().filter(|it| **it == part.text).count() {
                    0 => false,
                    1 => matches!(&event.origin, Origin::Read(it) if !it.may_return(part.slot)),
                    _ => true,
                };
            if is_in_another_column {
                doubled.insert((event.connection, part.text.clone()));
            }
        }
    }
    found
}

/// `candidates` has the best first.
fn anchors(candidates: &[Candidate<'_>]) -> BTreeSet<ConnectionId> {
    let sql = || candidates.iter().filter(|it| it.event.is_sql());
    let connections = |is_wanted: &dyn Fn(&Candidate<'_>) -> bool| {
        sql().filter(|it| is_wanted(it)).map(|it| it.event.connection).collect()
    };
    let explaining = || sql().filter(|it| it.explains > 0);
    match (explaining().find(|it| it.is_during), explaining().find(|it| it.has_both_ties())) {
        (Some(best), _) => connections(&|it| {
            it.is_during && it.event.origin == best.event.origin && it.held == best.held
        }),
        (None, Some(earlier)) => [earlier.event.connection].into(),
        (None, None) => connections(&|it| it.is_during && !it.key_parts.is_empty()),
    }
}
