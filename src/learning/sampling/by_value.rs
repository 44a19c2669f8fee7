//! Ties keys to rows by what their values hold. It does no I/O.
//!
//! Invariant: text counts only if it is in a key's own value, and neither in the key nor in every other value.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use memchr::memmem;

use super::probes::Rows;
use crate::key::variable_parts;
use crate::learning::value_text::{TELLING, ValueText};

const MOST_CANDIDATES: usize = 24;

pub struct Sampled {
    pub key: String,
    pub value: ValueText,
}

/// A path's rows for one placeholder of each sampled key.
pub struct Trial {
    pub path: usize,
    pub placeholder: usize,
    pub rows: Vec<Rows>,
}

pub struct Match {
    pub trial: Trial,
    /// How many of the values hold text of their rows.
    pub held: usize,
}

/// The parts and tails of a key that a column might hold.
pub fn candidates(key: &str) -> Vec<Range<usize>> {
    let after = |marks: &'static [char]| key.match_indices(marks).map(|(at, _)| at + 1).chain([0]);
    let segments = after(&[':', '/', '|'])
        .map(|from| from..key[from..].find([':', '/', '|']).map_or(key.len(), |it| from + it));
    let tails = after(&[':', '/', '|', '_', '-', '.']).map(|from| from..key.len());
    let parts = variable_parts(key, &[]);
    // An id can be glued to the word before it.
    let last = parts.last().filter(|it| it.end == key.len() && it.len() > 16);
    let glued = last
        .into_iter()
        .flat_map(|it| (it.start + 1..it.end - 16).take(12).map(|from| from..key.len()));
    let all = parts.iter().cloned().chain(segments).chain(tails).chain(glued);
    let mut seen = BTreeSet::new();
    all.filter(|it| {
        key.get(it.clone()).is_some_and(|it| !it.is_empty()) && seen.insert((it.start, it.end))
    })
    .take(MOST_CANDIDATES)
    .collect()
}

/// The marks of these rows that are in the value, and say something of it.
fn telling_marks<'a>(rows: &'a Rows, own: &Sampled, other: Option<&Sampled>) -> Vec<&'a [u8]> {
    let marks = rows.iter().flatten().map(|(_, mark)| &mark[..]);
    let tells = |mark: &&[u8]| {
        own.value.holds(mark)
            && memmem::find(own.key.as_bytes(), mark).is_none()
            && other.map_or(mark.len() >= TELLING, |it| !it.value.holds(mark))
    };
    marks.filter(tells).collect()
}

/// The places in the key whose rows its value holds.
pub fn places_with_rows(
    own: &Sampled,
    other: Option<&Sampled>,
    found: &HashMap<&str, Rows>,
) -> Vec<Range<usize>> {
    let has_rows = |place: &Range<usize>| {
        found
            .get(&own.key[place.clone()])
            .is_some_and(|rows| !telling_marks(rows, own, other).is_empty())
    };
    candidates(&own.key).into_iter().filter(has_rows).collect()
}

/// The trials that account for text in most values, which no earlier one does.
pub fn matches(sampled: &[&Sampled], mut trials: Vec<Trial>) -> Vec<Match> {
    let other = |at: usize| {
        Some(sampled[(at + sampled.len() / 2) % sampled.len()]).filter(|_| sampled.len() > 1)
    };
    let marks = |trial: &Trial, at: usize| -> Vec<Vec<u8>> {
        telling_marks(&trial.rows[at], sampled[at], other(at)).into_iter().map(Vec::from).collect()
    };
    trials.sort_by_cached_key(|it| {
        std::cmp::Reverse(
            (0..sampled.len()).filter(|at| !marks(it, *at).is_empty()).count() * 4 / sampled.len(),
        )
    });
    let (mut explained, mut found): (Vec<_>, Vec<_>) =
        (sampled.iter().map(|it| it.value.unexplained()).collect(), Vec::new());
    for trial in trials {
        let held: Vec<_> = (0..sampled.len()).map(|at| marks(&trial, at)).collect();
        let count = held.iter().filter(|it| !it.is_empty()).count();
        let with_rows = trial.rows.iter().filter(|it| !it.is_empty()).count();
        // Many values may be stale, and only some keys may have children.
        if count * 3 < with_rows || count * 3 < sampled.len() && (found.is_empty() || count < 3) {
            continue;
        }
        let new = (0..sampled.len())
            .filter(|at| sampled[*at].value.explain(&held[*at], &mut explained[*at]) > 0);
        if new.count() * 2 > count {
            found.push(Match { trial, held: count });
        }
    }
    found
}

/// How many values lack a column's text that most others hold.
pub fn disagreeing(sampled: &[&Sampled], matches: &[Match]) -> usize {
    let mut stale = BTreeSet::new();
    for Match { trial, .. } in matches {
        let mut by_column = BTreeMap::<_, (usize, Vec<_>)>::new();
        for (at, (name, mark)) in trial
            .rows
            .iter()
            .enumerate()
            .flat_map(|(at, rows)| rows.iter().flatten().map(move |it| (at, it)))
        {
            let (held, lacking) = by_column.entry(name).or_default();
            if sampled[at].value.holds(mark) { *held += 1 } else { lacking.push(at) }
        }
        stale.extend(
            by_column
                .into_values()
                .filter(|(held, lacking)| *held > lacking.len())
                .flat_map(|(_, it)| it),
        );
    }
    stale.len()
}

/// Whether nearly every value has a token that its rows lack.
pub fn hold_secrets(sampled: &[&Sampled], matches: &[Match]) -> bool {
    let holds = |(at, it): &(usize, &&Sampled)| {
        let cells = matches.iter().flat_map(|it| it.trial.rows[*at].iter().flatten());
        let mut explained = it.value.unexplained();
        it.value.explain(&Vec::from_iter(cells.map(|(_, mark)| mark)), &mut explained);
        it.value.has_own_secret(&it.key, &explained)
    };
    sampled.iter().enumerate().filter(holds).count() * 5 > sampled.len() * 4
}
