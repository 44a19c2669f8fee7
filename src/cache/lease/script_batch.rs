//! Sends one route's script calls of one wake-up as one, since a call costs Redis far more than a
//! key.
//!
//! Invariant: a batch is sent on the runtime's next turn, however small it is.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::SetOnce;

use crate::cache::routes::route::Route;
use crate::config::RouteId;
use crate::redis::{Client, Failure, LARGEST_SHARED, Script};
use crate::resp::Value;

const MOST_KEYS: usize = 128;
const MOST_BYTES: usize = 256 * 1024;

/// Its script takes the first key of every entry, then the second of each, and so on. It gives one
/// answer for each entry.
pub struct ScriptBatcher {
    script: Rc<Script>,
    redis: Client,
    open: RefCell<BTreeMap<RouteId, Rc<ScriptBatch>>>,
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
    /// Entry by entry.
    keys: Vec<Bytes>,
    arguments: Vec<Bytes>,
    entries: usize,
    bytes: usize,
    is_closed: bool,
}

impl ScriptBatcher {
    pub fn new(source: &'static str, redis: &Client) -> Self {
        Self {
            script: Rc::new(Script::new(source)),
            redis: redis.clone(),
            open: RefCell::default(),
        }
    }

    /// Gives the entry's answer, and the first of its batch's opening arguments.
    pub async fn call(
        &self,
        route: &Route,
        opening: impl Fn() -> Vec<Bytes>,
        keys: &[Bytes],
        arguments: &[Bytes],
    ) -> Result<(Value, Bytes), Failure> {
        let attempt = async || {
            let (batch, number) = self.join(route, &opening, keys, arguments);
            let answers = batch.answers.wait().await.as_ref().map_err(Failure::clone)?;
            let answer = answers.items().get(number).cloned().unwrap_or(Value::Nil);
            Ok((answer, batch.opening.first().cloned().unwrap_or_default()))
        };
        self.redis.topology.minding_slots(attempt).await
    }

    fn join(
        &self,
        route: &Route,
        opening: impl Fn() -> Vec<Bytes>,
        keys: &[Bytes],
        arguments: &[Bytes],
    ) -> (Rc<ScriptBatch>, usize) {
        let mut open = self.open.borrow_mut();
        let bytes = keys.iter().chain(arguments).map(Bytes::len).sum::<usize>();
        let has_room =
            |contents: &Contents| !contents.is_closed && contents.bytes + bytes <= MOST_BYTES;
        let batch = match open.get(&route.id).filter(|batch| has_room(&batch.contents.borrow())) {
            Some(batch) => batch.clone(),
            None => {
                let batch = Rc::new(ScriptBatch { opening: opening(), ..ScriptBatch::default() });
                let redis = self.redis.in_db(route.config.db);
                let redis = if bytes > LARGEST_SHARED { redis.apart() } else { redis };
                tokio::task::spawn_local(batch.clone().send(redis, self.script.clone()));
                open.insert(route.id, batch.clone());
                batch
            }
        };
        let mut contents = batch.contents.borrow_mut();
        contents.bytes += bytes;
        contents.entries += 1;
        contents.keys.extend_from_slice(keys);
        contents.arguments.extend_from_slice(arguments);
        contents.is_closed = contents.entries == MOST_KEYS || self.redis.topology.has_slots();
        (batch.clone(), contents.entries - 1)
    }
}

impl ScriptBatch {
    async fn send(self: Rc<Self>, redis: Client, script: Rc<Script>) {
        let Contents { keys, arguments, entries, .. } =
            self.contents.replace(Contents { is_closed: true, ..Contents::default() });
        let width = keys.len() / entries;
        let columns = (0..width).flat_map(|column| keys[column..].iter().step_by(width));
        let keys: Vec<_> = columns.map(|key| &key[..]).collect();
        let arguments: Vec<_> = self.opening.iter().chain(&arguments).map(|it| &it[..]).collect();
        self.answers.set(redis.eval(&script, &keys, &arguments).await).ok();
    }
}

pub fn number(number: impl itoa::Integer) -> Bytes {
    Bytes::copy_from_slice(itoa::Buffer::new().format(number).as_bytes())
}

pub fn milliseconds(duration: std::time::Duration) -> Bytes {
    number(duration.as_millis() as u64)
}
