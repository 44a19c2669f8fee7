//! The build records in Redis, through the scripts in `lua/`. A record holds a key's open misses
//! and its latest change, so that a fill is judged in the same step that stores it.
//!
//! Invariant: each call also tells Redis of this sidecar's misses that the record lacks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::open_misses::OwnMisses;
use super::recent_changes::CHANGE_IN_REDIS;
use super::write::{KeyHistory, Write};
use crate::cache::cache::Cache;
use crate::cache::lease::script_batch::{ScriptBatcher, milliseconds, number};
use crate::cache::routes::coverage::UNVOUCHED_LIFE;
use crate::cache::routes::route::Route;
use crate::metrics::Verdict;
use crate::redis::{Client, Companion, Failure};
use crate::resp::Value;

macro_rules! with_records {
    ($first_line:literal, $file:literal) => {
        concat!($first_line, include_str!("lua/record.lua"), include_str!($file))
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

#[derive(Clone, Copy, Debug, PartialEq)]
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

pub struct RecordStore {
    cache: Arc<Cache>,
    change: ScriptBatcher,
    look: ScriptBatcher,
    miss: ScriptBatcher,
    /// A full Redis refuses it whole, since one write would let the rest past `maxmemory`.
    fill: ScriptBatcher,
    /// The same script, for writes that have been made.
    judge: ScriptBatcher,
}

impl RecordStore {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        let batcher = |source| ScriptBatcher::new(source, redis);
        Self {
            cache: cache.clone(),
            change: batcher(with_records!("#!lua flags=allow-oom\n", "lua/change.lua")),
            look: batcher(with_records!("", "lua/look.lua")),
            miss: batcher(with_records!("", "lua/miss.lua")),
            fill: batcher(with_records!("#!lua\n", "lua/fill.lua")),
            judge: batcher(with_records!("#!lua flags=allow-oom\n", "lua/fill.lua")),
        }
    }

    /// Deletes the key, and makes its open misses stale.
    pub async fn change(&self, route: &Route, key: &Bytes) -> Result<(), Failure> {
        self.call(&self.change, route, key, &[CHANGE_IN_REDIS], &[]).await.map(drop)
    }

    pub async fn look(&self, route: &Route, key: &Bytes, lease: Duration) -> Result<Look, Failure> {
        let drains_for =
            if route.config.strict { route.builds.holds.patience() } else { Duration::ZERO };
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
        let kind = ["leased", "unleased", "untrusted", "reread", "refresh"][kind as usize];
        let arguments = [&[kind.into()][..], &own_misses(own)].concat();
        let times = [route.builds.holds.patience(), route.builds.refresh_window()];
        Ok(match self.call(&self.miss, route, key, &times, &arguments).await? {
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
        let mut arguments = vec![history.name().into(), milliseconds(route.builds.draw_cap())];
        arguments.extend(own_misses(own));
        arguments.extend([number(u8::from(own.has_reread)), number(writes.len())]);
        for Write { effect, words } in writes {
            arguments.extend([effect.name().into(), number(words.len())]);
            arguments.extend_from_slice(words);
        }
        let suspect_life = if route.config.strict { Duration::ZERO } else { UNVOUCHED_LIFE };
        let is_made = writes.iter().all(|write| write.words.is_empty());
        let script = if is_made { &self.judge } else { &self.fill };
        let answer = self.call(script, route, key, &[suspect_life], &arguments).await?;
        let [_, is_unasked, pairs @ ..] = answer.items() else {
            return Err(Failure::Error("NOPERM its user may not make a client's write".into()));
        };
        let verdict = |code: &Value| Some(Verdict::ALL.get(code.integer()? as usize)?.0);
        Ok(Filled {
            record: record_id(&answer),
            is_unasked: is_unasked.integer() == Some(1),
            outcomes: pairs
                .chunks_exact(2)
                .map(|pair| (pair[0].clone(), verdict(&pair[1])))
                .collect(),
        })
    }

    async fn call(
        &self,
        script: &ScriptBatcher,
        route: &Route,
        key: &Bytes,
        times: &[Duration],
        arguments: &[Bytes],
    ) -> Result<Value, Failure> {
        let beside = |companion| self.cache.keyspace.beside(companion, key).into();
        let keys = [key.clone(), beside(Companion::Lease), beside(Companion::BuildRecord)];
        let opening = || {
            let times = [&[route.builds.hold, route.builds.build_timeout], times].concat();
            let id = number(fastrand::u64(1..1 << 62));
            std::iter::once(id).chain(times.into_iter().map(milliseconds)).collect()
        };
        Ok(script.call(route, opening, &keys, arguments).await?.0)
    }
}

fn own_misses(own: OwnMisses) -> [Bytes; 3] {
    [number(own.record), number(own.recorded), number(own.unrecorded)]
}

fn record_id(answer: &Value) -> Option<u64> {
    answer.items().first()?.integer()?.try_into().ok()
}
