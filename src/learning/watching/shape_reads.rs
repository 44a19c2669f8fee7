//! From the builds of one shape of key, to the statements and other keys that its values come from.
//!
//! Invariant: a slot is tied to a placeholder only if different keys have shown that. When unsure, it goes wider.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use super::attribution::{Build, KeyPart, Step};
use super::timeline::{ConnectionId, Origin};
use crate::key::places_of;
use crate::learning::proposal::Read;
use crate::learning::statement::Statement;
use crate::learning::value_text::TELLING;

/// Whether the application lends out its connections by the command, and not for a whole request.
#[derive(Clone, Copy)]
pub struct Sharing {
    pub postgres: bool,
    pub redis: bool,
    /// One connection to Redis serves many requests at once, so it says nothing of whose a command is.
    pub is_multiplexed: bool,
}

/// A build, with the text of its key's placeholders.
pub type KeyBuild<'a> = (&'a Build, &'a [String]);

/// Cached values that went into a build: their database, their keys, and the parts of its own key.
pub type InnerKeys = (u32, Rc<[Box<str>]>, Rc<[String]>);

#[derive(Default)]
pub struct ShapeReads {
    pub reads: Vec<Read>,
    pub inner_keys: BTreeSet<InnerKeys>,
    pub builds: usize,
    /// How many of those came from SQL or other keys, held their rows' text, and wrote to Postgres.
    pub accounted_for: usize,
    pub holding_text: usize,
    pub writing: usize,
}

/// What a step is an instance of. All the keys that are read inside builds count by their first letters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source<'a> {
    Statement(&'a Rc<Statement>),
    Keys(&'a str),
}

fn source(step: &Step) -> Option<Source<'_>> {
    match &step.origin {
        Origin::Read(statement) => Some(Source::Statement(statement)),
        Origin::Cache(_, keys) => {
            let key = keys.first()?;
            Some(Source::Keys(
                &key[..crate::key::variable_parts(key, &[])
                    .first()
                    .map_or(key.len(), |it| it.start)],
            ))
        }
        Origin::Write => None,
    }
}

/// Each slot of a step that was given a whole placeholder.
fn ties<'a>(step: &'a Step, parts: &'a [String]) -> impl Iterator<Item = (&'a KeyPart, usize)> {
    let is_same = |part: &str, text: &str| {
        part == text || part.trim_start_matches('0') == text && text.parse::<u64>().is_ok()
    };
    step.key_parts.iter().flat_map(move |it| {
        (0..parts.len()).filter(move |at| is_same(&parts[*at], &it.text)).map(move |at| (it, at))
    })
}

/// The sources that have such a step in at least this many tenths of the builds.
fn usual<'a>(
    builds: &[KeyBuild<'a>],
    tenths: usize,
    is_such: impl Fn(&Step, KeyBuild<'a>) -> bool,
) -> BTreeSet<Source<'a>> {
    let mut counts = BTreeMap::<_, usize>::new();
    for (build, parts) in builds {
        let sources: BTreeSet<_> = build
            .steps
            .iter()
            .filter(|it| is_such(it, (build, parts)))
            .filter_map(source)
            .collect();
        sources.into_iter().for_each(|it| *counts.entry(it).or_default() += 1);
    }
    counts
        .into_iter()
        .filter(|(_, count)| count * 10 >= builds.len() * tenths)
        .map(|(it, _)| it)
        .collect()
}

/// The statements that were given a part of the key during the builds of too many keys for chance.
fn sometimes_given_the_key<'a>(builds: &[KeyBuild<'a>]) -> BTreeSet<Source<'a>> {
    // By a statement, the keys during whose builds it ran, and those of them that it was given.
    let mut keys = BTreeMap::<_, [BTreeSet<_>; 2]>::new();
    for (build, parts) in builds {
        for step in build.steps.iter().filter(|it| it.during.is_some()) {
            if let Origin::Read(statement) = &step.origin {
                let [ran, given] = keys.entry(Source::Statement(statement)).or_default();
                ran.insert(*parts);
                given.extend(ties(step, parts).next().map(|_| *parts));
            }
        }
    }
    keys.retain(|_, [ran, given]| given.len() >= 3 && given.len() * 5 >= ran.len());
    keys.into_keys().collect()
}

struct Habits<'a> {
    sharing: Sharing,
    nearly_always_during: BTreeSet<Source<'a>>,
    often_on_own_connection: BTreeSet<Source<'a>>,
    often_explaining: BTreeSet<Source<'a>>,
    usually_given_the_key: BTreeSet<Source<'a>>,
    /// As a statement is that only some builds need.
    sometimes_given_the_key: BTreeSet<Source<'a>>,
}

pub fn shape_reads(builds: &[KeyBuild<'_>], sharing: Sharing) -> ShapeReads {
    let is_own = |step: &Step, (build, _): KeyBuild<'_>| {
        step.during
            .is_some_and(|it| build.redis_connections.contains(&it) || build.anchors.contains(&it))
    };
    let has_many_keys = builds.iter().map(|(_, parts)| parts).collect::<BTreeSet<_>>().len() > 2;
    let habits = Habits {
        sharing,
        nearly_always_during: usual(builds, 9, |it, _| {
            it.during.is_some()
                && !(sharing.is_multiplexed && matches!(it.origin, Origin::Cache(..)))
        }),
        sometimes_given_the_key: sometimes_given_the_key(builds),
        often_on_own_connection: usual(builds, 5, is_own),
        often_explaining: usual(builds, 5, |it, _| it.explains > 0),
        usually_given_the_key: usual(builds, 8, |it, (_, parts)| {
            has_many_keys && ties(it, parts).next().is_some()
        }),
    };
    let (mut found, mut own_steps) =
        (ShapeReads { builds: builds.len(), ..ShapeReads::default() }, Vec::new());
    for (number, (build, parts)) in builds.iter().enumerate() {
        let (steps, connections) = habits.own_steps(build, parts);
        found.accounted_for +=
            usize::from(steps.iter().any(|it| it.during.is_some() || it.explains > 0));
        found.holding_text += usize::from(steps.iter().any(|it| it.explains > 0));
        let is_own_write = |it: &Step| {
            it.origin == Origin::Write && it.during.is_some_and(|it| connections.contains(&it))
        };
        found.writing += usize::from(build.steps.iter().any(is_own_write));
        let shared_parts = Rc::<[String]>::from(*parts);
        for step in steps {
            match &step.origin {
                Origin::Read(statement) => own_steps.push((statement, step, *parts, number)),
                Origin::Cache(db, keys) => {
                    found.inner_keys.insert((*db, keys.clone(), shared_parts.clone()));
                }
                Origin::Write => {}
            }
        }
    }
    found.reads = reads(&own_steps, builds.len());
    found
}

impl Habits<'_> {
    /// Also gives the connections to Postgres that may be the builder's.
    fn own_steps<'b>(
        &self,
        build: &'b Build,
        parts: &[String],
    ) -> (Vec<&'b Step>, BTreeSet<ConnectionId>) {
        let sql_during = || {
            build
                .steps
                .iter()
                .filter(|it| !matches!(it.origin, Origin::Cache(..)))
                .filter_map(|it| Some((it.during?, it)))
        };
        let is_quiet = build.is_quiet && !self.sharing.is_multiplexed;
        let is_usual =
            |step: &Step| source(step).is_some_and(|it| self.nearly_always_during.contains(&it));
        let connections: BTreeSet<_> = match build.anchors.is_empty() {
            true => {
                sql_during().filter(|(_, it)| is_quiet || is_usual(it)).map(|(on, _)| on).collect()
            }
            false => build.anchors.clone(),
        };
        let is_on_all = |step: &Step| {
            connections
                .iter()
                .all(|one| sql_during().any(|(on, it)| on == *one && it.origin == step.origin))
        };
        let is_own = |step: &&Step| {
            let Some(source) = source(step) else { return false };
            let (is_on_own, is_shared) = match (source, step.during) {
                (_, None) => (false, false),
                (Source::Keys(_), Some(on)) => {
                    (build.redis_connections.contains(&on), self.sharing.redis)
                }
                (Source::Statement(_), Some(on)) => {
                    (connections.contains(&on) && is_on_all(step), self.sharing.postgres)
                }
            };
            // Any two cached values have some words in common.
            if matches!((source, step.during), (Source::Keys(_), None)) {
                return step.explains >= 2 * TELLING;
            }
            if let (Origin::Cache(_, keys), true) = (&step.origin, self.sharing.is_multiplexed) {
                let has_part =
                    |key: &str| parts.iter().any(|it| places_of(key, it).next().is_some());
                return step.explains >= TELLING
                    || self.often_on_own_connection.contains(&source)
                        && keys.iter().any(|it| has_part(it));
            }
            let is_given_the_key = self.usually_given_the_key.contains(&source)
                || step.during.is_some() && self.sometimes_given_the_key.contains(&source);
            step.explains >= TELLING
                || step.explains > 0 && self.often_explaining.contains(&source)
                || is_given_the_key && ties(step, parts).next().is_some()
                || is_on_own
                    && (!is_shared || is_quiet || self.often_on_own_connection.contains(&source))
        };
        let mut steps: Vec<_> = build.steps.iter().filter(is_own).collect();
        // A pool can run it on any connection. Of several runs, one with a part of the key is the likeliest.
        for usual in &self.nearly_always_during {
            let runs =
                build.steps.iter().filter(|it| it.during.is_some() && source(it) == Some(*usual));
            if !steps.iter().any(|it| source(it) == Some(*usual)) {
                steps.extend(runs.max_by_key(|it| ties(it, parts).count()));
            }
        }
        // Where connections are shared, a run with no tie beside one that has it is another visitor's.
        if self.sharing.postgres && !is_quiet {
            let tied: BTreeSet<_> = steps
                .iter()
                .filter(|it| ties(it, parts).next().is_some())
                .filter_map(|it| source(it))
                .collect();
            steps.retain(|it| {
                it.explains > 0
                    || ties(it, parts).next().is_some()
                    || source(it).is_none_or(|it| !tied.contains(&it))
            });
        }
        (steps, connections)
    }
}

/// Each step is with its key's parts, and the number of its build.
fn reads(steps: &[(&Rc<Statement>, &Step, &[String], usize)], builds: usize) -> Vec<Read> {
    let mut shown = BTreeMap::<_, BTreeSet<_>>::new();
    for (statement, step, parts, _) in steps {
        let is_clear = |(it, at): &(&KeyPart, usize)| {
            !it.is_ambiguous && parts.iter().filter(|it| **it == parts[*at]).count() == 1
        };
        for (part, placeholder) in ties(step, parts).filter(is_clear) {
            shown.entry((*statement, part.slot, placeholder)).or_default().insert(&*part.text);
        }
    }
    // By a statement and its ties, the builds that ran it, ran it before the miss, and held its results.
    let mut runs = BTreeMap::<_, [BTreeSet<usize>; 3]>::new();
    for (statement, step, parts, number) in steps {
        let proof = |(part, placeholder): (&KeyPart, usize)| {
            let texts = shown.get(&(*statement, part.slot, placeholder))?;
            (texts.len() > 1 || part.text.len() >= 2 * TELLING).then_some((
                texts.len(),
                part.slot,
                placeholder,
            ))
        };
        // If two placeholders have one text, the better shown comes last, and stays.
        let proved = BTreeSet::from_iter(ties(step, parts).filter_map(proof));
        let ties: BTreeMap<_, _> =
            proved.into_iter().map(|(_, slot, placeholder)| (slot, placeholder)).collect();
        let counted = runs.entry((*statement, ties)).or_default();
        for (builds, counts) in
            counted.iter_mut().zip([true, step.during.is_none(), step.explains > 0])
        {
            builds.extend(counts.then_some(*number));
        }
    }
    let read = |((statement, ties), [ran, before, held]): (
        (&Rc<Statement>, BTreeMap<_, _>),
        [BTreeSet<usize>; 3],
    )| {
        let mut evidence = format!("Ran for {} of {builds} builds", ran.len());
        if !before.is_empty() {
            evidence += &format!(", {} times before the miss", before.len());
        }
        if !ties.is_empty() {
            evidence += ", with a part of the key";
        }
        if !held.is_empty() {
            evidence += &format!("; {} values held its results", held.len());
        }
        Read { statement: statement.clone(), ties, evidence: evidence + "." }
    };
    runs.into_iter().map(read).collect()
}
