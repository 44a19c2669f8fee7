//! What follows a write to routed keys, once Redis has answered it.
//!
//! Invariant: nothing is done in snowshed's name for a write that Redis refused, and a delete is
//! acknowledged only once the fleet has been told and any second delete is on record.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::cache::RoutedKey;
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::worker::Worker;
use crate::redis::{Recipient, Reply};
use crate::resp::{self, Request};

#[derive(Clone, Default)]
pub struct Touched {
    pub written: Vec<RoutedKey>,
    /// Those of `written` that stand in for another spelling, and those that are deleted.
    pub canonical: Vec<RoutedKey>,
    pub deleted: Vec<RoutedKey>,
    pub flushes: bool,
    /// The routes' databases that it swaps for others.
    pub swapped: BTreeSet<u32>,
}

impl Touched {
    pub fn absorb(&mut self, other: Self) {
        self.written.extend(other.written);
        self.canonical.extend(other.canonical);
        self.deleted.extend(other.deleted);
        self.flushes |= other.flushes;
        self.swapped.extend(other.swapped);
    }
}

pub struct PendingWrite {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    in_flight: Rc<InFlightKeys>,
    touched: Touched,
}

impl PendingWrite {
    pub fn new(
        worker: &Rc<Worker>,
        ClientConnection { replies, in_flight, .. }: &ClientConnection,
        touched: Touched,
    ) -> Self {
        in_flight.writes.update(|count| count + 1);
        Self {
            worker: worker.clone(),
            replies: replies.clone(),
            in_flight: in_flight.clone(),
            touched,
        }
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.in_flight.writes.update(|count| count - 1);
    }
}

impl Recipient for PendingWrite {
    fn deliver(self: Rc<Self>, tag: u64, _: Request, reply: Reply) {
        let (
            Worker { cache, announcer, own, .. },
            Touched { written, deleted, flushes, swapped, .. },
        ) = (&*self.worker, &self.touched);
        let refusal = reply.as_ref().ok().filter(|frame| resp::is_error(frame));
        // A script can fail after it has written, so only these two mean that nothing happened.
        if refusal.is_some_and(|frame| {
            *flushes || frame.starts_with(b"-NOPERM") || frame.starts_with(b"-EXECABORT")
        }) {
            return self.replies.settle(tag, reply);
        }
        written.iter().for_each(|it| cache.forget_written(&it.route, &it.key));
        if *flushes {
            cache.routes.iter().for_each(|route| route.forget_local_entries());
        }
        let built: Vec<_> =
            written.iter().filter(|it| !it.route.config.is_loaded_by_sql()).cloned().collect();
        if !built.is_empty() {
            let invalidator = own.invalidator.clone();
            tokio::task::spawn_local(async move { invalidator.revoke_leases(&built).await.ok() });
        }
        let deleted = if refusal.is_none() { &deleted[..] } else { &[] };
        let told = announcer.tell(written, deleted).filter(|_| !deleted.is_empty());
        let Some(told) = flushes.then(|| announcer.tell_of_flush(swapped)).flatten().or(told)
        else {
            return self.replies.settle(tag, reply);
        };
        let replies = self.replies.clone();
        tokio::task::spawn_local(async move {
            told.wait().await;
            replies.settle(tag, reply);
            tokio::task::yield_now().await;
            replies.flush();
        });
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
