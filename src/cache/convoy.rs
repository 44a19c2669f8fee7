//! Lets the script calls of one wake-up travel as one, since a call costs Redis far more than a key.
//!
//! Invariant: nothing waits for company. A convoy leaves as soon as the tasks that were already
//! due to run have had their turn.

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
pub struct Convoy {
    load: RefCell<Load>,
    answers: SetOnce<Result<Value, Failure>>,
}

#[derive(Default)]
struct Load {
    keys: Vec<Bytes>,
    leases: Vec<Bytes>,
    arguments: Vec<Bytes>,
    bytes: usize,
    is_closed: bool,
}

/// Where the next convoy gathers, for one route and script.
#[derive(Default)]
pub struct Depot(RefCell<Option<Rc<Convoy>>>);

impl Depot {
    /// Joins the convoy that is gathering. If this starts one, `opening` gives its first arguments.
    pub fn join<const N: usize>(
        &self,
        redis: &Client,
        script: &Rc<Script>,
        key: &Bytes,
        lease: &Bytes,
        opening: impl FnOnce() -> Vec<Bytes>,
        arguments: [Bytes; N],
    ) -> Seat {
        let mut gathering = self.0.borrow_mut();
        let bytes = key.len() + arguments.iter().map(Bytes::len).sum::<usize>();
        let has_room = |load: &Load| !load.is_closed && load.bytes + bytes <= MOST_BYTES;
        let convoy = match gathering.as_ref().filter(|convoy| has_room(&convoy.load.borrow())) {
            Some(convoy) => convoy.clone(),
            None => {
                let convoy = Rc::new(Convoy {
                    load: RefCell::new(Load { arguments: opening(), ..Load::default() }),
                    ..Convoy::default()
                });
                tokio::task::spawn_local(convoy.clone().travel(redis.clone(), script.clone()));
                gathering.insert(convoy).clone()
            }
        };
        let mut load = convoy.load.borrow_mut();
        load.bytes += bytes;
        load.keys.push(key.clone());
        load.leases.push(lease.clone());
        load.arguments.extend(arguments);
        load.is_closed = load.keys.len() == MOST_KEYS || redis.topology.has_slots();
        Seat {
            number: load.keys.len() - 1,
            first_argument: load.arguments[0].clone(),
            convoy: convoy.clone(),
        }
    }
}

impl Convoy {
    async fn travel(self: Rc<Self>, redis: Client, script: Rc<Script>) {
        let Load { keys, leases, arguments, .. } =
            self.load.replace(Load { is_closed: true, ..Load::default() });
        let keys: Vec<_> = keys.iter().chain(&leases).map(|key| &key[..]).collect();
        let arguments: Vec<_> = arguments.iter().map(|argument| &argument[..]).collect();
        self.answers.set(redis.eval(&script, &keys, &arguments).await).ok();
    }
}

pub struct Seat {
    convoy: Rc<Convoy>,
    number: usize,
    pub first_argument: Bytes,
}

impl Seat {
    pub async fn answer(&self) -> Result<Value, Failure> {
        let answers = self.convoy.answers.wait().await.as_ref().map_err(Failure::clone)?;
        Ok(answers.items().get(self.number).cloned().unwrap_or(Value::Nil))
    }
}
