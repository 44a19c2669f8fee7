//! One key's part in a call of a script in `lua/`, and what the script's answer means.
//!
//! Invariant: it does no I/O, so the simulation runs the same scripts with the same arguments.

use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::habits::Habit;
use super::open_misses::{OwnMisses, Receipt};
use super::recent_changes::CHANGE_IN_REDIS;
use super::write::{FillFacts, Write};
use crate::cache::lease::script_batch::{milliseconds, number};
use crate::config::RouteConfig;
use crate::metrics::Verdict;
use crate::redis::Failure;
use crate::resp::Value;

macro_rules! with_records {
    ($first_line:literal, $($file:literal),+) => {
        concat!($first_line, include_str!("lua/record.lua"), $(include_str!($file)),+)
    };
}

/// `RecordScript::Change`, for a record that cannot be named together with its key.
pub const CHANGE_APART: &str = with_records!(
    "#!lua flags=allow-oom\nlocal KEYS = {KEYS[1], KEYS[1], KEYS[1]}\n",
    "lua/change.lua"
);

#[derive(Clone, Copy, Debug, PartialEq, strum::VariantArray)]
pub enum RecordScript {
    Change,
    Look,
    Miss,
    /// A full Redis refuses it whole, since one write would let the rest past `maxmemory`.
    Fill,
    /// The same script, for writes that have been made.
    Judge,
    OwnTtl,
}

impl RecordScript {
    pub fn source(self) -> &'static str {
        match self {
            Self::Change => with_records!("#!lua flags=allow-oom\n", "lua/change.lua"),
            Self::Look => with_records!("", "lua/look.lua"),
            Self::Miss => with_records!("", "lua/miss.lua"),
            Self::Fill => with_records!("#!lua\n", "lua/judge.lua", "lua/fill.lua"),
            Self::Judge => {
                with_records!("#!lua flags=allow-oom\n", "lua/judge.lua", "lua/fill.lua")
            }
            Self::OwnTtl => include_str!("lua/own_ttl.lua"),
        }
    }
}

/// What a change does to a key besides making its open misses stale.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ChangeStep {
    DeleteKey,
    /// The same, but a key that has no record gets none.
    DeleteKeyInBulk,
    LeaveKey,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MissKind {
    Leased,
    Unleased,
    /// Whatever Redis holds, the reader may not have it.
    Untrusted,
    /// It seems to be a builder's second look, which no fill follows, so it is open only briefly.
    Reread,
    /// An `EXISTS`, which takes no lease.
    Probe,
    /// The key has a value that is about to expire.
    Refresh,
}

pub struct RecordCall<'a> {
    pub script: RecordScript,
    /// Several values as one argument, which `struct.unpack` takes apart. Each argument costs Redis
    /// an allocation, and Lua another.
    packed: SmallVec<[u8; 112]>,
    pub writes: &'a [Write],
}

impl<'a> RecordCall<'a> {
    /// The arguments that come before any key's.
    pub fn opening(route: &RouteConfig) -> Vec<Bytes> {
        let build_timeout = route.client().map_or(Duration::ZERO, |it| it.build_timeout);
        let is_strict = u8::from(route.kind.serving().strict);
        vec![route.redis_type_name().into(), milliseconds(build_timeout), number(is_strict)]
    }

    pub fn arguments(&self) -> SmallVec<[&[u8]; 8]> {
        let words = self.writes.iter().flat_map(|write| &write.words).map(|word| &word[..]);
        std::iter::once(&self.packed[..]).chain(words).collect()
    }

    pub fn change(step: ChangeStep) -> Self {
        Self::of(RecordScript::Change).time(CHANGE_IN_REDIS).text(step.into())
    }

    pub fn look(lease: Duration) -> Self {
        Self { packed: milliseconds(lease)[..].into(), ..Self::of(RecordScript::Look) }
    }

    pub fn miss(
        kind: MissKind,
        patience: Duration,
        refresh_window: Duration,
        own: OwnMisses,
    ) -> Self {
        Self::of(RecordScript::Miss)
            .text(kind.into())
            .time(patience)
            .time(refresh_window)
            .own_misses(own)
    }

    pub fn fill(facts: &FillFacts, writes: &'a [Write]) -> Self {
        let is_made = writes.iter().all(|write| write.words.is_empty());
        let script = if is_made { RecordScript::Judge } else { RecordScript::Fill };
        let call = Self { writes, ..Self::of(script) }.text(facts.history.into()).time(facts.cap);
        let call = call
            .number(facts.has_unasked_writes)
            .number(facts.is_from_reader)
            .own_misses(facts.own)
            .number(writes.len() as f64);
        writes
            .iter()
            .fold(call, |call, it| call.text(it.effect.into()).number(it.words.len() as f64))
    }

    /// `command` is in lower case. If it `is_optional`, a key with no cap gives nil.
    pub fn own_ttl(command: &str, is_optional: bool) -> Self {
        let packed = command.bytes().chain(is_optional.then_some(b'?')).collect();
        Self { packed, ..Self::of(RecordScript::OwnTtl) }
    }

    fn of(script: RecordScript) -> Self {
        Self { script, packed: SmallVec::new(), writes: &[] }
    }

    /// Its format is `s`.
    fn text(mut self, text: &str) -> Self {
        self.packed.extend_from_slice(text.as_bytes());
        self.packed.push(0);
        self
    }

    /// Its format is `<d`.
    fn number(mut self, number: impl Into<f64>) -> Self {
        self.packed.extend_from_slice(&number.into().to_le_bytes());
        self
    }

    fn time(self, time: Duration) -> Self {
        self.number(time.as_millis().max(1) as f64)
    }

    fn own_misses(self, own: OwnMisses) -> Self {
        let last = if own.is_from_earlier_era { own.receipt.last } else { 0 };
        self.text(itoa::Buffer::new().format(own.receipt.record))
            .text(itoa::Buffer::new().format(last))
            .number(own.recorded)
            .number(own.unrecorded)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Look {
    Value(Bytes),
    /// The reader has the lease.
    Granted,
    HeldFor(Duration),
    /// Waiting is no use.
    Pass,
}

impl From<Value> for Look {
    fn from(answer: Value) -> Self {
        match answer {
            Value::Text(value) => Self::Value(value),
            Value::Integer(0) => Self::Granted,
            Value::Integer(left @ 1..) => Self::HeldFor(Duration::from_millis(left.unsigned_abs())),
            _ => Self::Pass,
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum RecordedMiss {
    Counted(Receipt),
    /// The reader can have this instead.
    Value(Bytes),
}

impl From<Value> for RecordedMiss {
    fn from(answer: Value) -> Self {
        match answer {
            Value::Text(value) => Self::Value(value),
            listed => Self::Counted(receipt(&listed).unwrap_or_default()),
        }
    }
}

pub struct Filled {
    /// None if the record was out of reach.
    pub receipt: Option<Receipt>,
    pub habit: Option<Habit>,
    /// For each write. One that has no verdict has stored nothing, and closed no miss.
    pub outcomes: Vec<(Value, Option<Verdict>)>,
}

impl Filled {
    pub fn of(answer: &Value) -> Result<Self, Failure> {
        let [_, _, habit, pairs @ ..] = answer.items() else {
            return Err(Failure::Error("NOPERM its user may not make a client's write".into()));
        };
        let verdicts = [Verdict::Stored, Verdict::Capped, Verdict::Suspect];
        let verdict = |code: &Value| verdicts.get(code.integer()? as usize).copied();
        Ok(Self {
            receipt: receipt(answer),
            habit: str::from_utf8(habit.text()).ok().and_then(|name| name.parse().ok()),
            outcomes: pairs
                .chunks_exact(2)
                .map(|pair| (pair[0].clone(), verdict(&pair[1])))
                .collect(),
        })
    }
}

fn receipt(answer: &Value) -> Option<Receipt> {
    let number = |at: usize| answer.items().get(at)?.integer()?.try_into().ok();
    Some(Receipt { record: number(0)?, last: number(1)? })
}
