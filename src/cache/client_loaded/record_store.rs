//! The build records in Redis, through the scripts in `lua/`. A record holds a key's open misses
//! and its latest change, so that a fill is judged in the same step that stores it.
//!
//! Invariant: while a key and its record lie on two nodes, a change reaches the record first, and
//! every fill is suspect.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use strum::VariantArray;

use super::record_call::{CHANGE_APART, ChangeStep, Filled, RecordCall, RecordScript};
use super::write::{FillFacts, Write};
use crate::cache::cache::Cache;
use crate::cache::lease::script_batch::{ScriptBatcher, milliseconds, number};
use crate::cache::routes::coverage::UNVOUCHED_LIFE;
use crate::cache::routes::route::{Route, RoutedKey};
use crate::metrics::Verdict;
use crate::redis::{Client, Companion, Failure, Script};
use crate::resp::{Request, Value};

/// What runs the scripts: Redis, or the simulation's own Lua.
pub trait RecordServer {
    fn run<'a>(
        &'a self,
        route: &'a Route,
        key: &'a Bytes,
        call: &'a RecordCall<'a>,
    ) -> LocalBoxFuture<'a, Result<Value, Failure>>;
}

/// One for each of `RecordScript::VARIANTS`.
struct Batchers(Vec<ScriptBatcher>);

impl RecordServer for Batchers {
    fn run<'a>(
        &'a self,
        route: &'a Route,
        key: &'a Bytes,
        call: &'a RecordCall<'a>,
    ) -> LocalBoxFuture<'a, Result<Value, Failure>> {
        Box::pin(async move {
            let (batcher, opening) =
                (&self.0[call.script as usize], || RecordCall::opening(&route.config));
            Ok(batcher.call(route, opening, key, &call.arguments()).await?.0)
        })
    }
}

pub struct RecordStore {
    server: Rc<dyn RecordServer>,
    batchers: Rc<Batchers>,
    cache: Arc<Cache>,
    redis: Client,
    change_apart: Script,
    fill_apart: Script,
}

impl RecordStore {
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        let companions = &[Companion::Lease, Companion::BuildRecord];
        let batcher = |it: &RecordScript| ScriptBatcher::new(it.source(), companions, cache, redis);
        let batchers = Rc::new(Batchers(RecordScript::VARIANTS.iter().map(batcher).collect()));
        Self {
            server: batchers.clone(),
            batchers,
            change_apart: Script::new(CHANGE_APART),
            fill_apart: Script::new(concat!(
                include_str!("../lease/lua/holds.lua"),
                include_str!("lua/fill_apart.lua")
            )),
            cache: cache.clone(),
            redis: redis.clone(),
        }
    }

    pub fn on(self, server: Rc<dyn RecordServer>) -> Self {
        Self { server, ..self }
    }

    pub async fn run<T: From<Value>>(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        call: RecordCall<'_>,
    ) -> Result<T, Failure> {
        self.server.run(route, key, &call).await.map(T::from)
    }

    pub async fn change(&self, routed: &RoutedKey, step: ChangeStep) -> Result<(), Failure> {
        match self.run::<Value>(routed, RecordCall::change(step)).await {
            Err(failure) if failure.is_split_slot() => {
                Box::pin(self.change_apart(routed, step)).await
            }
            outcome => outcome.map(drop),
        }
    }

    async fn change_apart(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        step: ChangeStep,
    ) -> Result<(), Failure> {
        let (redis, record) = (
            self.redis.in_db(route.config.db),
            self.cache.keyspace.beside(Companion::BuildRecord, key),
        );
        let (opening, call) =
            (RecordCall::opening(&route.config), RecordCall::change(ChangeStep::LeaveKey));
        let arguments: Vec<_> = opening.iter().map(|it| &it[..]).chain(call.arguments()).collect();
        redis.eval(&self.change_apart, &[&record], &arguments).await?;
        if step != ChangeStep::LeaveKey {
            redis.call(&[b"UNLINK", key]).await?;
        }
        Ok(())
    }

    pub async fn fill(
        &self,
        routed: &RoutedKey,
        facts: &FillFacts,
        writes: &[Write],
    ) -> Result<Filled, Failure> {
        match self.run(routed, RecordCall::fill(facts, writes)).await {
            Err(failure) if failure.is_split_slot() => {
                Box::pin(self.fill_apart(routed, writes)).await
            }
            answer => Filled::of(&answer?),
        }
    }

    /// For a caller who sends it. The answer is the first item of its reply.
    pub fn request(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        call: &RecordCall<'_>,
        is_first: bool,
    ) -> Request {
        let batcher = &self.batchers.0[call.script as usize];
        batcher.request(&RecordCall::opening(&route.config), key, &call.arguments(), is_first)
    }

    async fn fill_apart(
        &self,
        RoutedKey { route, key }: &RoutedKey,
        writes: &[Write],
    ) -> Result<Filled, Failure> {
        let life = if route.config.kind.serving().strict { Duration::ZERO } else { UNVOUCHED_LIFE };
        let opening = [Bytes::from(route.config.redis_type_name()), milliseconds(life)];
        let counted = writes
            .iter()
            .flat_map(|it| std::iter::once(number(it.words.len())).chain(it.words.iter().cloned()));
        let words: Vec<_> = opening.into_iter().chain(counted).collect();
        let arguments: Vec<_> = words.iter().map(|word| &word[..]).collect();
        let replies =
            self.redis.in_db(route.config.db).eval(&self.fill_apart, &[key], &arguments).await?;
        let outcome = |(write, reply): (&Write, &Value)| {
            let has_filled = write.effect.is_fill() && !matches!(reply, Value::Error(_));
            (reply.clone(), has_filled.then_some(Verdict::Suspect))
        };
        let outcomes = writes.iter().zip(replies.items()).map(outcome).collect();
        Ok(Filled { receipt: None, habit: None, outcomes })
    }
}
