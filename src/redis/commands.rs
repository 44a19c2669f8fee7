//! What the server says about its own commands: which block, which write, and where keys are.
//!
//! Invariant: nothing here names a command, so new ones and modules' work unchanged.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::resp::{Request, Value, integer};

const LONGEST_NAME: usize = 64;

#[derive(Default)]
pub struct Commands(HashMap<Box<[u8]>, Spec, foldhash::fast::RandomState>);

#[derive(Default)]
pub struct Spec {
    pub blocking: bool,
    /// Set if on Cluster it goes to every primary.
    pub spread: Option<Spread>,
    /// The number of words, or its negation for "at least".
    arity: i64,
    keys: Vec<KeySpec>,
    subcommands: Commands,
}

/// How the primaries' replies to one command become one.
#[derive(Clone, Copy, PartialEq)]
pub enum Spread {
    AllSucceeded,
    OneSucceeded,
    Sum,
    /// Lists of 0 and 1, combined item by item.
    And,
    Concatenated,
}

impl Spread {
    fn parse(tips: &Value) -> Option<Self> {
        let is_everywhere =
            tips.has("request_policy:all_shards") || tips.has("request_policy:all_nodes");
        let policy =
            tips.items().iter().find_map(|tip| tip.text().strip_prefix(b"response_policy:"));
        match policy {
            _ if !is_everywhere => None,
            Some(b"all_succeeded") => Some(Self::AllSucceeded),
            Some(b"one_succeeded") => Some(Self::OneSucceeded),
            Some(b"agg_sum") => Some(Self::Sum),
            Some(b"agg_logical_and") => Some(Self::And),
            Some(_) => None,
            None => Some(Self::Concatenated),
        }
    }
}

struct KeySpec {
    start: Start,
    extent: Extent,
    written: bool,
}

enum Start {
    Index(usize),
    /// After a keyword, sought from this index; backwards if it is negative.
    Keyword(Vec<u8>, i64),
}

enum Extent {
    /// `last` counts from the first key, or from the end if it is negative. With a `limit`,
    /// only that fraction of the remaining words are keys.
    Range {
        last: i64,
        step: usize,
        limit: usize,
    },
    Counted {
        count_at: usize,
        first: usize,
        step: usize,
    },
}

pub struct Key<'a> {
    pub name: &'a [u8],
    pub written: bool,
}

impl Commands {
    /// Reads the reply to `COMMAND`.
    pub fn parse(reply: &Value) -> Self {
        let entry = |command: &Value| {
            let [name, arity, flags, _, _, _, _, tips, keys, subcommands, ..] = command.items()
            else {
                return None;
            };
            let name = name.text().rsplit(|byte| *byte == b'|').next()?.to_ascii_lowercase();
            let spec = Spec {
                spread: Spread::parse(tips),
                blocking: flags.has("blocking"),
                arity: arity.integer()?,
                keys: keys.items().iter().filter_map(KeySpec::parse).collect(),
                subcommands: Self::parse(subcommands),
            };
            Some((name.into(), spec))
        };
        Self(reply.items().iter().filter_map(entry).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&self, request: &Request) -> Option<&Spec> {
        let spec = self.named(request.word(0))?;
        if spec.subcommands.is_empty() {
            return Some(spec);
        }
        Some(spec.subcommands.named(request.word(1)).unwrap_or(spec))
    }

    fn named(&self, name: &[u8]) -> Option<&Spec> {
        let mut buffer = [0; LONGEST_NAME];
        let lowered = buffer.get_mut(..name.len())?;
        lowered.copy_from_slice(name);
        lowered.make_ascii_lowercase();
        self.0.get(&*lowered)
    }
}

impl Spec {
    pub fn accepts(&self, request: &Request) -> bool {
        let words = request.word_count() as i64;
        if self.arity < 0 { words >= -self.arity } else { words == self.arity }
    }

    pub fn keys<'a>(&self, request: &'a Request) -> SmallVec<[Key<'a>; 4]> {
        let mut keys = SmallVec::new();
        for spec in &self.keys {
            let Some((first, count, step)) = spec.locate(request) else { continue };
            let names = request.words().skip(first).step_by(step).take(count);
            keys.extend(names.map(|name| Key { name, written: spec.written }));
        }
        keys
    }
}

impl KeySpec {
    fn parse(value: &Value) -> Option<Self> {
        let (start, extent) = (value.field("begin_search"), value.field("find_keys"));
        let signed = |part: &Value, name: &str| part.field("spec").field(name).integer();
        let number = |part: &Value, name: &str| usize::try_from(signed(part, name)?).ok();
        let step = number(extent, "keystep")?.max(1);
        let flags = value.field("flags");
        Some(Self {
            written: !flags.has("RO") && !flags.has("not_key"),
            start: match start.field("type").text() {
                b"index" => Start::Index(number(start, "index")?),
                _ => Start::Keyword(
                    start.field("spec").field("keyword").text().to_vec(),
                    signed(start, "startfrom")?,
                ),
            },
            extent: match extent.field("type").text() {
                b"range" => Extent::Range {
                    last: signed(extent, "lastkey")?,
                    step,
                    limit: number(extent, "limit")?,
                },
                _ => Extent::Counted {
                    count_at: number(extent, "keynumidx")?,
                    first: number(extent, "firstkey")?,
                    step,
                },
            },
        })
    }

    /// The first key's index, how many keys there are at most, and the step between them.
    fn locate(&self, request: &Request) -> Option<(usize, usize, usize)> {
        let total = request.word_count();
        let start = match &self.start {
            Start::Index(index) => *index,
            Start::Keyword(keyword, from) => {
                let found = request
                    .words()
                    .enumerate()
                    .filter(|(_, word)| word.eq_ignore_ascii_case(keyword));
                let (mut found, distance) = (found.map(|(at, _)| at), from.unsigned_abs() as usize);
                1 + if *from < 0 {
                    found.filter(|at| at + distance <= total).last()
                } else {
                    found.find(|at| *at >= distance)
                }?
            }
        };
        match self.extent {
            Extent::Range { last, step, limit } => {
                let distance = last.unsigned_abs() as usize;
                let span = match last {
                    0.. => distance,
                    _ => (total.checked_sub(start)? / limit.max(1)).checked_sub(distance)?,
                };
                Some((start, span / step + 1, step))
            }
            Extent::Counted { count_at, first, step } => {
                let count = usize::try_from(integer(request.word(start + count_at))?).ok()?;
                Some((start + first, count, step))
            }
        }
    }
}
