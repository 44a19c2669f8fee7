//! The build records in Redis, through the scripts in `lua/`. A record holds a key's open misses
//! and its latest change, so that a fill is judged in the same step that stores it.
//!
//! Invariant: each call also tells Redis of this sidecar's misses that the record lacks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;

use super::open_misses::OwnMisses;
use super::recent_changes::CHANGE_IN_REDIS;
use super::write::{KeyHistory, Write};
use crate::cache::cache::Cache;
use crate::cache::lease::script_batch::{ScriptBatcher, milliseconds, number};
use crate::cache::routes::coverage::UNVOUCHED_LIFE;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::metrics::Verdict;
use crate::redis::{Client, Companion, Failure, Script};
use crate::resp::{Request, Value};

macro_rules! with_records {
    ($first_line:literal, $file:literal) => {
        concat!(
            $first_line,
            include_str!("../lease/lua/holds.lua"),
            include_str!("lua/record.lua"),
            include_str!($file)
        )
    };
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

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MissKind {
    Leased,
    Unleased,
    /// Whatever Redis holds, the reader may not have it.
    Untrusted,
    /// It seems to be a builder's look at what it has just stored, which no fill will follow.
    Reread,
    /// The key has a value that is about to expire.
    Refresh,
}

#[derive(Debug, PartialEq)]
pub enum RecordedMiss {
    /// In the record with this id.
    Counted(u64),
    /// The reader can have this instead.
    Value(Bytes),
}

pub struct Filled {
    /// Its id, unless Redis refused every write.
    pub record: Option<u64>,
    /// Whether a fill among them found no open miss.
    pub is_unasked: bool,
    /// For each write.
    pub outcomes: Vec<(Value, Option<Verdict>)>,
}

impl Filled {
    pub fn of(answer: &Value) -> Result<Self, Failure> {
        let [_, is_unasked, pairs @ ..] = answer.items() else {
            return Err(Failure::Error("NOPERM its user may not make a client's write".into()));
        };
        let verdict = |code: &Value| {
            [Verdict::Stored, Verdict::Capped, Verdict::Suspect]
                .get(code.integer()? as usize)
                .copied()
        };
        Ok(Self {
            record: record_id(answer),
            is_unasked: is_unasked.integer() == Some(1),
            outcomes: pairs
                .chunks_exact(2)
                .map(|pair| (pair[0].clone(), verdict(&pair[1])))
                .collect(),
        })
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

pub struct RecordStore {
    change: ScriptBatcher,
    /// The same script, for a record that cannot be named together with its key.
    change_apart: Script,
    cache: Arc<Cache>,
    redis: Client,
    look: ScriptBatcher,
    miss: ScriptBatcher,
    /// A full Redis refuses it whole, since one write would let the rest past `maxmemory`.
    fill: ScriptBatcher,
    /// The same script, for writes that have been made.
    judge: ScriptBatcher,
    fill_apart: Script,
}

impl RecordStore {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        let companions = &[Companion::Lease, Companion::BuildRecord];
        let batcher = |source| ScriptBatcher::new(source, companions, cache, redis);
        Self {
            change: batcher(with_records!("#!lua flags=allow-oom\n", "lua/change.lua")),
            change_apart: Script::new(with_records!(
                "#!lua flags=allow-oom\nlocal KEYS = {KEYS[1], KEYS[1], KEYS[1]}\n",
                "lua/change.lua"
            )),
            fill_apart: Script::new(concat!(
                include_str!("../lease/lua/holds.lua"),
                include_str!("lua/fill_apart.lua")
            )),
            cache: cache.clone(),
            redis: redis.clone(),
            look: batcher(with_records!("", "lua/look.lua")),
            miss: batcher(with_records!("", "lua/miss.lua")),
            fill: batcher(with_records!("#!lua\n", "lua/fill.lua")),
            judge: batcher(with_records!("#!lua flags=allow-oom\n", "lua/fill.lua")),
        }
    }

    pub async fn change(
        &self,
        route: &Route,
        key: &Bytes,
        step: ChangeStep,
    ) -> Result<(), Failure> {
        let name = <&str>::from(step).as_bytes();
        match self.call(&self.change, route, key, &[CHANGE_IN_REDIS], &[name]).await {
            Err(failure) if failure.is_split_slot() => {
                Box::pin(self.change_apart(route, key, step)).await
            }
            outcome => outcome.map(drop),
        }
    }

    /// The record goes first, so that no fill from before the change can follow the delete.
    async fn change_apart(
        &self,
        route: &Route,
        key: &Bytes,
        step: ChangeStep,
    ) -> Result<(), Failure> {
        let (redis, record) = (
            self.redis.in_db(route.config.db),
            self.cache.keyspace.beside(Companion::BuildRecord, key),
        );
        let opening = opening(route, &[CHANGE_IN_REDIS]);
        let arguments: Vec<_> = opening
            .iter()
            .map(|it| &it[..])
            .chain([<&str>::from(ChangeStep::LeaveKey).as_bytes()])
            .collect();
        redis.eval(&self.change_apart, &[&record], &arguments).await?;
        if step != ChangeStep::LeaveKey {
            redis.call(&[b"UNLINK", key]).await?;
        }
        Ok(())
    }

    pub async fn look(&self, route: &Route, key: &Bytes, lease: Duration) -> Result<Look, Failure> {
        let drains_for = if route.config.kind.serving().strict {
            route.builds.holds.patience()
        } else {
            Duration::ZERO
        };
        Ok(match self.call(&self.look, route, key, &[lease, drains_for], &[]).await? {
            Value::Text(value) => Look::Value(value),
            Value::Integer(0) => Look::Granted,
            Value::Integer(left @ 1..) => Look::HeldFor(Duration::from_millis(left.unsigned_abs())),
            _ => Look::Pass,
        })
    }

    pub async fn miss(
        &self,
        route: &Route,
        key: &Bytes,
        kind: MissKind,
        own: OwnMisses,
    ) -> Result<RecordedMiss, Failure> {
        let kind: &str = kind.into();
        let mut packed = Packed::default();
        packed.text(kind).own_misses(own);
        let times = [route.builds.holds.patience(), route.builds.refresh_window()];
        Ok(match self.call(&self.miss, route, key, &times, &[&packed.0]).await? {
            Value::Text(value) => RecordedMiss::Value(value),
            listed => RecordedMiss::Counted(record_id(&listed).unwrap_or_default()),
        })
    }

    pub async fn fill(
        &self,
        route: &Route,
        key: &Bytes,
        history: KeyHistory,
        own: OwnMisses,
        writes: &[Write],
    ) -> Result<Filled, Failure> {
        let (packed, life) = (Packed::for_fill(route, history, own, writes), suspect_life(route));
        let is_made = writes.iter().all(|write| write.words.is_empty());
        let script = if is_made { &self.judge } else { &self.fill };
        match self.call(script, route, key, &[life], &packed.followed_by(writes)).await {
            Err(failure) if failure.is_split_slot() => {
                Box::pin(self.fill_apart(route, key, life, writes)).await
            }
            answer => Filled::of(&answer?),
        }
    }

    /// The same for a caller who sends it. `Filled::of` takes the first item of its reply.
    pub fn fill_request(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        history: KeyHistory,
        own: OwnMisses,
        writes: &[Write],
        is_first: bool,
    ) -> Request {
        let packed = Packed::for_fill(route, history, own, writes);
        self.fill.request(
            &opening(route, &[suspect_life(route)]),
            key,
            &packed.followed_by(writes),
            is_first,
        )
    }

    async fn fill_apart(
        &self,
        route: &Route,
        key: &Bytes,
        life: Duration,
        writes: &[Write],
    ) -> Result<Filled, Failure> {
        let opening = [Bytes::from(route.config.redis_type_name()), milliseconds(life)];
        let counted = writes
            .iter()
            .flat_map(|it| std::iter::once(number(it.words.len())).chain(it.words.iter().cloned()));
        let words: Vec<_> = opening.into_iter().chain(counted).collect();
        let arguments: Vec<_> = words.iter().map(|word| &word[..]).collect();
        let replies =
            self.redis.in_db(route.config.db).eval(&self.fill_apart, &[key], &arguments).await?;
        let outcome = |reply: &Value| {
            (reply.clone(), (!matches!(reply, Value::Error(_))).then_some(Verdict::Suspect))
        };
        Ok(Filled {
            record: None,
            is_unasked: false,
            outcomes: replies.items().iter().map(outcome).collect(),
        })
    }

    async fn call(
        &self,
        script: &ScriptBatcher,
        route: &Route,
        key: &Bytes,
        times: &[Duration],
        arguments: &[&[u8]],
    ) -> Result<Value, Failure> {
        Ok(script.call(route, || opening(route, times), key, arguments).await?.0)
    }
}

fn suspect_life(route: &Route) -> Duration {
    if route.config.kind.serving().strict { Duration::ZERO } else { UNVOUCHED_LIFE }
}

/// The arguments that `lua/record.lua` takes, and then a script's own `times`.
fn opening(route: &Route, times: &[Duration]) -> Vec<Bytes> {
    let times = [&[route.builds.hold, route.builds.build_timeout], times].concat();
    let id = number(fastrand::u64(1..1 << 62));
    std::iter::once(id).chain(times.into_iter().map(milliseconds)).collect()
}

/// Several values as one argument, which `struct.unpack` takes apart. Each argument costs Redis
/// an allocation, and Lua another.
#[derive(Default)]
struct Packed(SmallVec<[u8; 96]>);

impl Packed {
    fn for_fill(route: &Route, history: KeyHistory, own: OwnMisses, writes: &[Write]) -> Self {
        let mut packed = Self::default();
        packed
            .text(route.config.redis_type_name())
            .text(history.name())
            .number(route.builds.draw_cap().as_millis() as f64);
        packed.own_misses(own).number(own.has_reread).number(writes.len() as f64);
        for Write { effect, words } in writes {
            packed.text(effect.name()).number(words.len() as f64);
        }
        packed
    }

    fn followed_by<'a>(&'a self, writes: &'a [Write]) -> SmallVec<[&'a [u8]; 8]> {
        let words = writes.iter().flat_map(|write| &write.words).map(|word| &word[..]);
        std::iter::once(&self.0[..]).chain(words).collect()
    }

    /// Its format is `s`.
    fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self.0.push(0);
        self
    }

    /// Its format is `<d`.
    fn number(&mut self, number: impl Into<f64>) -> &mut Self {
        self.0.extend_from_slice(&number.into().to_le_bytes());
        self
    }

    fn own_misses(&mut self, own: OwnMisses) -> &mut Self {
        self.text(itoa::Buffer::new().format(own.record))
            .number(own.recorded)
            .number(own.unrecorded)
    }
}

fn record_id(answer: &Value) -> Option<u64> {
    answer.items().first()?.integer()?.try_into().ok()
}
