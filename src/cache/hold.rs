//! Client-loaded routes: the first reader gets nil and builds the value, and the others wait.
//!
//! Invariant: a connection that owes a write is never held, because on a multiplexing client
//! that write is queued behind the wait.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::Notify;

use super::Reader;
use super::flight::{Answer, Destination, Landing};
use super::gate::Refusal;
use super::lease::Claim;
use super::read::Pause;
use crate::metrics::Served;
use crate::resp;

/// A longer key is not worth a copy in a lease's name.
const LONGEST_KEY: usize = 4096;
const MAX_OWED: usize = 256;

/// One connection's part in client-loaded routes.
#[derive(Default)]
pub struct Holds {
    /// The keys that it was told to build, and until when.
    owed: RefCell<Vec<(Bytes, Instant)>>,
    released: Notify,
    is_hurried: Cell<bool>,
}

/// While it lives, the connection's reads are not held: something else waits behind them.
pub struct Hurry(Rc<Holds>);

impl Drop for Hurry {
    fn drop(&mut self) {
        self.0.is_hurried.set(false);
    }
}

impl Holds {
    fn owes_a_write(&self) -> bool {
        let (mut owed, now) = (self.owed.borrow_mut(), Instant::now());
        owed.retain(|(_, until)| *until > now);
        !owed.is_empty()
    }

    fn owe(&self, key: Bytes, until: Instant) {
        let mut owed = self.owed.borrow_mut();
        if owed.len() == MAX_OWED {
            owed.remove(0);
        }
        owed.push((key, until));
        self.released.notify_waiters();
    }

    pub fn wrote(&self, key: &[u8]) {
        self.owed.borrow_mut().retain(|(owed, _)| owed != key);
    }

    pub fn hurry(self: &Rc<Self>) -> Hurry {
        self.is_hurried.set(true);
        self.released.notify_waiters();
        Hurry(self.clone())
    }
}

impl Reader {
    pub(super) async fn hold(
        self: &Rc<Self>,
        holds: &Holds,
        destination: &Destination,
        hold: Duration,
    ) -> (Answer, Served) {
        let (asked_at, unheld) = (Instant::now(), (Answer::Absent, Served::Client));
        let key = &destination.key;
        if key.len() > LONGEST_KEY {
            return unheld;
        }
        let mut released = pin!(holds.released.notified());
        let mut may_wait = !holds.owes_a_write() && !holds.is_hurried.get();
        let mut pause = Pause::default();
        loop {
            // Each flight is one look, shared by all of this sidecar's waiters.
            let reader = self.clone();
            let flight =
                self.cache.board(destination, move |destination| reader.look(destination, hold));
            let landing = flight.wait().await;
            match &landing.answer {
                Answer::Value(_) if landing.as_of < asked_at => continue,
                Answer::Value(_) => return (landing.answer.clone(), Served::Merged),
                Answer::Absent if landing.take_credit() => {
                    holds.owe(key.clone(), landing.as_of + hold);
                    return unheld;
                }
                Answer::Absent if may_wait && asked_at.elapsed() < hold => {}
                Answer::Absent | Answer::Failed(_) => return unheld,
            }
            tokio::select! {
                () = &mut released => may_wait = false,
                () = pause.wait() => {}
            }
        }
    }

    async fn look(
        self: Rc<Self>,
        Destination { route, key, .. }: Destination,
        hold: Duration,
    ) -> Landing {
        let as_of = Instant::now();
        match self.acquire(route, &key, hold).await {
            Ok(Claim::Value(value)) => {
                Landing::new(Answer::Value(resp::bulk(&value)), as_of, false)
            }
            Ok(Claim::Granted(_)) => Landing::new(Answer::Absent, as_of, true),
            Ok(Claim::HeldElsewhere) => Landing::new(Answer::Absent, as_of, false),
            Ok(Claim::Absent | Claim::Occupied) | Err(_) => {
                Landing::failed(Refusal::Shed("no lease".into()))
            }
        }
    }
}
