//! Sends the script calls of one wake-up as one, since a call costs Redis far more than a key.
//!
//! Invariant: a batch is sent on the runtime's next turn, however small it is.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::SetOnce;

use crate::redis::{Client, Failure, Script};
use crate::resp::Value;

const MOST_KEYS: usize = 128;
const MOST_BYTES: usize = 256 * 1024;

/// Its script takes keys, then their leases, and gives one answer for each key.
#[derive(Default)]
pub struct ScriptBatch {
    contents: RefCell<Contents>,
    answers: SetOnce<Result<Value, Failure>>,
}

#[derive(Default)]
struct Contents {
    keys: Vec<Bytes>,
    leases: Vec<Bytes>,
    arguments: Vec<Bytes>,
    bytes: usize,
    is_closed: bool,
}

/// Holds the batch that is open, for one route and script.
#[derive(Default)]
pub struct ScriptBatcher(RefCell<Option<Rc<ScriptBatch>>>);

impl ScriptBatcher {
    /// Joins the open batch. If this starts one, `opening` gives its first arguments.
    pub fn join<const N: usize>(
        &self,
        redis: &Client,
        script: &Rc<Script>,
        key: &Bytes,
        lease: &Bytes,
        opening: impl FnOnce() -> Vec<Bytes>,
        arguments: [Bytes; N],
    ) -> BatchEntry {
        let mut open = self.0.borrow_mut();
        let bytes = key.len() + arguments.iter().map(Bytes::len).sum::<usize>();
        let has_room =
            |contents: &Contents| !contents.is_closed && contents.bytes + bytes <= MOST_BYTES;
        let batch = match open.as_ref().filter(|batch| has_room(&batch.contents.borrow())) {
            Some(batch) => batch.clone(),
            None => {
                let batch = Rc::new(ScriptBatch {
                    contents: RefCell::new(Contents {
                        arguments: opening(),
                        ..Contents::default()
                    }),
                    ..ScriptBatch::default()
                });
                tokio::task::spawn_local(batch.clone().send(redis.clone(), script.clone()));
                open.insert(batch).clone()
            }
        };
        let mut contents = batch.contents.borrow_mut();
        contents.bytes += bytes;
        contents.keys.push(key.clone());
        contents.leases.push(lease.clone());
        contents.arguments.extend(arguments);
        contents.is_closed = contents.keys.len() == MOST_KEYS || redis.topology.has_slots();
        BatchEntry {
            number: contents.keys.len() - 1,
            first_argument: contents.arguments[0].clone(),
            batch: batch.clone(),
        }
    }
}

impl ScriptBatch {
    async fn send(self: Rc<Self>, redis: Client, script: Rc<Script>) {
        let Contents { keys, leases, arguments, .. } =
            self.contents.replace(Contents { is_closed: true, ..Contents::default() });
        let keys: Vec<_> = keys.iter().chain(&leases).map(|key| &key[..]).collect();
        let arguments: Vec<_> = arguments.iter().map(|argument| &argument[..]).collect();
        self.answers.set(redis.eval(&script, &keys, &arguments).await).ok();
    }
}

pub struct BatchEntry {
    batch: Rc<ScriptBatch>,
    number: usize,
    pub first_argument: Bytes,
}

impl BatchEntry {
    pub async fn answer(&self) -> Result<Value, Failure> {
        let answers = self.batch.answers.wait().await.as_ref().map_err(Failure::clone)?;
        Ok(answers.items().get(self.number).cloned().unwrap_or(Value::Nil))
    }
}
