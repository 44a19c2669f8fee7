//! One task for each key that is being fetched, whoever and however many wait for it.
//!
//! Invariant: a flight belongs to no client, so it lands even if all who wanted it have left. A
//! change does not start another beside it, or a row that keeps changing would take every connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use tokio::sync::SetOnce;

use super::Cache;
use super::gate::Refusal;
use crate::route::RouteId;

const MAX_FLIGHTS: usize = 32_768;

#[derive(Clone)]
pub enum Answer {
    /// A whole RESP frame.
    Value(Bytes),
    Absent,
    Failed(Refusal),
}

pub struct Landing {
    pub answer: Answer,
    /// The answer is good for whoever asked before this.
    pub as_of: Instant,
    /// Whether this flight did the work itself. The first waiter to take it gets the credit.
    credit: AtomicBool,
}

impl Landing {
    pub fn new(answer: Answer, as_of: Instant, did_the_work: bool) -> Self {
        Self { answer, as_of, credit: AtomicBool::new(did_the_work) }
    }

    pub fn failed(refusal: Refusal) -> Self {
        Self::new(Answer::Failed(refusal), Instant::now(), false)
    }

    pub fn take_credit(&self) -> bool {
        self.credit.swap(false, SeqCst)
    }
}

pub type Flight = Arc<SetOnce<Landing>>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Destination {
    pub route: RouteId,
    pub key: Bytes,
    /// Straight from Postgres, whatever Redis holds.
    pub bypass: bool,
}

#[derive(Default)]
pub struct Flights {
    joinable: DashMap<Destination, Flight, foldhash::fast::RandomState>,
    airborne: AtomicUsize,
}

impl Cache {
    /// The flight to `destination`. If there is none, `fly` makes one on this thread.
    pub(super) fn board<F>(
        self: &Arc<Self>,
        destination: &Destination,
        fly: impl FnOnce(Destination) -> F + 'static,
    ) -> Flight
    where
        F: Future<Output = Landing> + 'static,
    {
        let flight = match self.flights.joinable.entry(destination.clone()) {
            Entry::Occupied(entry) => return entry.get().clone(),
            Entry::Vacant(_) if self.flights.airborne.load(SeqCst) >= MAX_FLIGHTS => {
                return Arc::new(SetOnce::from(Landing::failed(Refusal::Shed(
                    "too many keys are being loaded".into(),
                ))));
            }
            Entry::Vacant(entry) => entry.insert(Flight::default()).clone(),
        };
        self.flights.airborne.fetch_add(1, SeqCst);
        let (cache, destination, own) = (self.clone(), destination.clone(), flight.clone());
        tokio::task::spawn_local(async move {
            let landing = fly(destination.clone()).await;
            cache.flights.joinable.remove(&destination);
            cache.flights.airborne.fetch_sub(1, SeqCst);
            own.set(landing).ok();
        });
        flight
    }
}
