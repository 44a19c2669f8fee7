//! Sends one route's script calls of one wake-up as one, since a call costs Redis far more than a
//! key.
//!
//! Invariant: a batch waits for no timer and no I/O, however small it is.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::SetOnce;

use crate::cache::cache::Cache;
use crate::cache::routes::route::Route;
use crate::config::RouteId;
use crate::redis::{Client, Companion, Failure, LARGEST_SHARED, Script};
use crate::resp::{Request, Value, Words};

const MOST_KEYS: usize = 128;
const MOST_BYTES: usize = 256 * 1024;

/// Its script takes the key of every entry, then the first companion of each, and so on. It gives
/// one answer for each entry.
pub struct ScriptBatcher {
    script: Rc<BatchedScript>,
    redis: Client,
    open: RefCell<BTreeMap<RouteId, Rc<ScriptBatch>>>,
    spare: RefCell<Option<Client>>,
    gathers: bool,
}

struct BatchedScript {
    script: Script,
    companions: &'static [Companion],
    cache: Arc<Cache>,
}

#[derive(Default)]
struct ScriptBatch {
    contents: RefCell<Contents>,
    /// The arguments that come before the entries'.
    opening: Vec<Bytes>,
    answers: SetOnce<Result<Value, Failure>>,
}

#[derive(Default)]
struct Contents {
    keys: Words,
    arguments: Words,
    bytes: usize,
    is_closed: bool,
}

impl ScriptBatcher {
    pub fn new(
        source: &'static str,
        companions: &'static [Companion],
        cache: &Arc<Cache>,
        redis: &Client,
    ) -> Self {
        let script =
            BatchedScript { script: Script::new(source), companions, cache: cache.clone() };
        Self {
            script: Rc::new(script),
            redis: redis.clone(),
            open: RefCell::default(),
            spare: RefCell::default(),
            gathers: false,
        }
    }

    /// For callers that another thread wakes, as with a query's rows. The runtime runs its own
    /// thread's tasks before those, so a batch would otherwise leave with its first key.
    pub fn gathering(self) -> Self {
        Self { gathers: true, ..self }
    }

    /// Gives the entry's answer, and the first of its batch's opening arguments.
    pub async fn call(
        &self,
        route: &Route,
        opening: impl Fn() -> Vec<Bytes>,
        key: &[u8],
        arguments: &[&[u8]],
    ) -> Result<(Value, Bytes), Failure> {
        let bytes = key.len() * (1 + self.script.companions.len())
            + arguments.iter().map(|it| it.len()).sum::<usize>();
        if bytes > MOST_BYTES {
            return Box::pin(self.call_alone(route, opening(), key, arguments, bytes)).await;
        }
        // As `Topology::retry_on_crossslot`, whose future is too large to have one for each key.
        loop {
            let knew_slots = self.redis.topology.has_slots();
            let (batch, number) = self.join(route, &opening, key, arguments, bytes);
            match batch.answers.wait().await {
                Ok(answers) => return Ok(answer(answers, number, &batch.opening)),
                Err(_) if !knew_slots && self.redis.topology.has_slots() => {}
                Err(failure) => return Err(failure.clone()),
            }
        }
    }

    /// A call for one key, for whoever will send it. Redis may not have a script that `is_new`.
    pub fn request(
        &self,
        opening: &[Bytes],
        key: &[u8],
        arguments: &[&[u8]],
        is_new: bool,
    ) -> Request {
        let BatchedScript { script, companions, cache } = &*self.script;
        let names: Vec<_> = companions.iter().map(|it| cache.keyspace.beside(*it, key)).collect();
        let keys: Vec<_> = std::iter::once(key).chain(names.iter().map(|it| &it[..])).collect();
        let arguments: Vec<_> =
            opening.iter().map(|it| &it[..]).chain(arguments.iter().copied()).collect();
        if is_new { script.in_full(&keys, &arguments) } else { script.by_hash(&keys, &arguments) }
    }

    /// A large value is not copied into a batch.
    async fn call_alone(
        &self,
        route: &Route,
        opening: Vec<Bytes>,
        key: &[u8],
        arguments: &[&[u8]],
        bytes: usize,
    ) -> Result<(Value, Bytes), Failure> {
        // Redis may hang up on it, so it has a connection to itself while it is out.
        let apart = (bytes > LARGEST_SHARED)
            .then(|| self.spare.take().unwrap_or_else(|| self.redis.apart()));
        let redis = apart.as_ref().unwrap_or(&self.redis).in_db(route.config.db);
        let answers =
            self.script.run(&redis, vec![key], &opening, arguments.iter().copied()).await?;
        if apart.is_some() {
            self.spare.replace(apart);
        }
        Ok(answer(&answers, 0, &opening))
    }

    fn join(
        &self,
        route: &Route,
        opening: impl Fn() -> Vec<Bytes>,
        key: &[u8],
        arguments: &[&[u8]],
        bytes: usize,
    ) -> (Rc<ScriptBatch>, usize) {
        let mut open = self.open.borrow_mut();
        let has_room =
            |contents: &Contents| !contents.is_closed && contents.bytes + bytes <= MOST_BYTES;
        let batch = match open.get(&route.id).filter(|batch| has_room(&batch.contents.borrow())) {
            Some(batch) => batch.clone(),
            None => {
                let batch = Rc::new(ScriptBatch { opening: opening(), ..ScriptBatch::default() });
                let redis = self.redis.in_db(route.config.db);
                tokio::task::spawn_local(batch.clone().send(
                    redis,
                    self.script.clone(),
                    self.gathers,
                ));
                open.insert(route.id, batch.clone());
                batch
            }
        };
        let mut contents = batch.contents.borrow_mut();
        contents.bytes += bytes;
        contents.keys.push(&[key]);
        arguments.iter().for_each(|argument| contents.arguments.push(&[argument]));
        let entries = contents.keys.count();
        contents.is_closed = entries == MOST_KEYS || self.redis.topology.has_slots();
        (batch.clone(), entries - 1)
    }
}

impl ScriptBatch {
    async fn send(self: Rc<Self>, redis: Client, script: Rc<BatchedScript>, gathers: bool) {
        let mut seen = 0;
        while gathers && self.contents.borrow().has_grown_since(&mut seen) {
            tokio::task::yield_now().await;
        }
        let Contents { keys, arguments, .. } =
            self.contents.replace(Contents { is_closed: true, ..Contents::default() });
        let answers = script.run(&redis, keys.iter().collect(), &self.opening, arguments.iter());
        self.answers.set(answers.await).ok();
    }
}

impl Contents {
    fn has_grown_since(&self, seen: &mut usize) -> bool {
        !self.is_closed && std::mem::replace(seen, self.keys.count()) < *seen
    }
}

impl BatchedScript {
    async fn run<'a>(
        &self,
        redis: &Client,
        keys: Vec<&[u8]>,
        opening: &'a [Bytes],
        arguments: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Value, Failure> {
        let mut names = Words::default();
        for companion in self.companions {
            for key in &keys {
                self.cache.keyspace.with_name(*companion, key, |parts| names.push(parts));
            }
        }
        let keys: Vec<_> = keys.into_iter().chain(names.iter()).collect();
        let arguments: Vec<_> = opening.iter().map(|it| &it[..]).chain(arguments).collect();
        redis.eval(&self.script, &keys, &arguments).await
    }
}

fn answer(answers: &Value, number: usize, opening: &[Bytes]) -> (Value, Bytes) {
    let answer = answers.items().get(number).cloned().unwrap_or(Value::Nil);
    (answer, opening.first().cloned().unwrap_or_default())
}

pub fn number(number: impl itoa::Integer) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())
}

pub fn milliseconds(duration: std::time::Duration) -> Bytes {
    number(duration.as_millis() as u64)
}
