//! Decides whether a key that matches a route is the route's, or the application's own.
//!
//! Invariant: snowshed deletes, shortens or holds a key only if `Route::owns` it, or a row has
//! named it. A key in doubt is left alone, since a stale value can be mended and a lost session
//! cannot.

use std::collections::{BTreeMap, HashSet};
use std::hash::BuildHasher;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::RwLock;

use crate::config::RouteConfig;
use crate::key::{KeyCodec, Kind, Param};
use crate::postgres::SeparatedValues;

/// Of the values that hold a separator, how many a route remembers.
const MOST_VALUES: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ownership {
    /// A part breaks its type or its `params`.
    Foreign,
    /// A part holds a separator, as `ann:visits` does in `user:{name}`, and no row is known to.
    Doubtful,
    Owned,
}

/// What is known of a route's keys besides its plan.
pub struct KeyEvidence {
    /// For the time that there is no plan.
    stand_in: RwLock<StandIn>,
    separated: RwLock<Separated>,
    /// How often a key has been left alone for a doubt, and how often when that was last reported.
    keys_left: AtomicU64,
    keys_reported: AtomicU64,
}

struct StandIn {
    codec: Option<KeyCodec>,
    /// If not, it takes every part for text unless its rule says otherwise.
    knows_types: bool,
}

/// How far the rows' own values hold separators.
#[derive(Default)]
struct Separated {
    /// By placeholder, those that most of its column's values hold, as URLs do, and the most times
    /// that one value does.
    usual: BTreeMap<(usize, char), usize>,
    /// Hashes of a placeholder and a value.
    values: HashSet<u64>,
    hasher: foldhash::quality::RandomState,
}

impl KeyEvidence {
    pub fn new(route: &RouteConfig) -> Self {
        let kinds: Vec<_> = (0..route.rules.len()).map(|at| route.implied_kind(at)).collect();
        let codec = KeyCodec::new(&route.key, &kinds, &route.rules).ok();
        Self {
            stand_in: RwLock::new(StandIn { codec, knows_types: !route.has_tables() }),
            separated: RwLock::default(),
            keys_left: 0.into(),
            keys_reported: 0.into(),
        }
    }

    /// Takes on the types that an earlier plan had.
    pub fn remember_kinds(&self, route: &RouteConfig, kinds: &[Kind]) {
        if kinds.len() == route.rules.len()
            && let Ok(codec) = KeyCodec::new(&route.key, kinds, &route.rules)
        {
            *self.stand_in.write() = StandIn { codec: Some(codec), knows_types: true };
        }
    }

    pub fn kinds(&self) -> Option<Vec<Kind>> {
        let stand_in = self.stand_in.read();
        Some(stand_in.codec.as_ref().filter(|_| stand_in.knows_types)?.kinds().collect())
    }

    pub(super) fn judge_without_plan(&self, key: &[u8]) -> Ownership {
        self.stand_in
            .read()
            .codec
            .as_ref()
            .map_or(Ownership::Foreign, |codec| self.judge(codec, key))
    }

    #[inline]
    pub(super) fn judge(&self, codec: &KeyCodec, key: &[u8]) -> Ownership {
        if codec.is_plainly_canonical(key) {
            return Ownership::Owned;
        }
        let judge_reading = |params: &Vec<Param>| {
            let is_settled = separators_in(codec, params).all(|(at, value, separator)| {
                let known = self.separated.read();
                known.usual.get(&(at, separator)) >= Some(&value.matches(separator).count())
                    || known.values.contains(&known.hasher.hash_one((at, value)))
            });
            if is_settled { Ownership::Owned } else { Ownership::Doubtful }
        };
        match codec.readings(key) {
            Ok(readings) => readings.iter().map(judge_reading).max().unwrap_or(Ownership::Foreign),
            Err(invalid) if invalid.has_no_row() => Ownership::Foreign,
            Err(_) => Ownership::Doubtful,
        }
    }

    /// A row has this key. Only the placeholders that are `in_a_column` count, as the leader can
    /// find no others before a purge.
    pub(super) fn note_row(
        &self,
        codec: &KeyCodec,
        key: &[u8],
        in_a_column: impl Fn(usize) -> bool,
    ) {
        let readings = codec.readings(key).unwrap_or_default();
        let mut telling = readings
            .iter()
            .filter(|params| separators_in(codec, params).all(|(at, ..)| in_a_column(at)));
        for (at, value, _) in
            telling.next().into_iter().flat_map(|params| separators_in(codec, params))
        {
            self.add(at, value);
        }
    }

    /// Gives whether any of these values of a placeholder's column is new.
    pub fn note_values(&self, codec: &KeyCodec, placeholder: usize, values: &[String]) -> bool {
        let params = values.iter().filter_map(|value| codec.param(placeholder, value.as_bytes()));
        params.filter(|param| self.add(placeholder, &param.text())).count() > 0
    }

    pub fn note_sample(&self, codec: &KeyCodec, placeholder: usize, sample: &SeparatedValues) {
        self.note_values(codec, placeholder, &sample.values);
        for separator in codec.unsettled_separators(placeholder) {
            let counts = sample.values.iter().map(|it| it.matches(*separator).count());
            if counts.clone().filter(|count| *count > 0).count() * 2 > sample.rows {
                let mut known = self.separated.write();
                let most = known.usual.entry((placeholder, *separator)).or_default();
                *most = counts.fold(*most, usize::max);
            }
        }
    }

    fn add(&self, placeholder: usize, value: &str) -> bool {
        let mut known = self.separated.write();
        let hash = known.hasher.hash_one((placeholder, value));
        known.values.len() < MOST_VALUES && known.values.insert(hash)
    }

    /// It grows whenever a key that was in doubt may have become the route's.
    pub fn known_values(&self) -> usize {
        let known = self.separated.read();
        known.values.len() + known.usual.values().sum::<usize>()
    }

    pub fn note_key_left(&self) {
        self.keys_left.fetch_add(1, Relaxed);
    }

    pub fn keys_left(&self) -> u64 {
        self.keys_left.load(Relaxed)
    }

    /// Whether one has been left since the last call.
    pub fn take_key_left(&self) -> bool {
        let left = self.keys_left();
        self.keys_reported.swap(left, Relaxed) != left
    }
}

/// Each separator that a part holds, with that part's position and value.
fn separators_in<'a>(
    codec: &'a KeyCodec,
    params: &'a [Param],
) -> impl Iterator<Item = (usize, &'a str, char)> {
    let texts = params.iter().enumerate().filter_map(|(at, param)| match param {
        Param::Text(text) => Some((at, text.as_str())),
        _ => None,
    });
    texts.flat_map(|(at, text)| {
        codec
            .unsettled_separators(at)
            .iter()
            .filter(move |it| text.contains(**it))
            .map(move |it| (at, text, *it))
    })
}
