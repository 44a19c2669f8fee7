//! A `SET` that needs no lease removed first, and so costs no more round trips than any command.
//!
//! Invariant: it leaves a value that outlasts every lease taken before it, and no fill or refresh
//! replaces such a value. Should Redis lose it, the feed still removes the lease of a row that changed.

use std::rc::Rc;
use std::sync::Arc;

use crate::cache::{Coverage, Route, RouteTable};
use crate::config::ValueType;
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::worker::Worker;
use crate::redis::{Recipient, Reply};
use crate::resp::{self, Request};

/// Takes the replies to one client's plain `SET`s on one route.
pub struct PlainSet {
    worker: Rc<Worker>,
    replies: Rc<Replies>,
    in_flight: Rc<InFlightKeys>,
    pub route: Arc<Route>,
}

impl PlainSet {
    pub fn new(worker: &Rc<Worker>, client: &ClientConnection, route: &Arc<Route>) -> Rc<Self> {
        let (replies, in_flight) = (client.replies.clone(), client.in_flight.clone());
        Rc::new(Self { worker: worker.clone(), replies, in_flight, route: route.clone() })
    }

    /// The key's route, if a `SET` of it can be such a one.
    #[inline]
    pub fn route_of<'a>(routes: &'a RouteTable, db: u32, key: &[u8]) -> Option<&'a Arc<Route>> {
        let route = routes.find(db, key)?;
        let config = &route.config;
        let is_plain = config.kind.is_sql()
            && config.kind.loading().value_type == ValueType::String
            && config.kind.serving().jitter_writes.is_none()
            && route.coverage() == Coverage::Live
            && routes.canonical_spelling(route, key).is_none();
        is_plain.then_some(route)
    }
}

impl Recipient for PlainSet {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        if !reply.as_ref().is_ok_and(|frame| resp::is_error(frame)) {
            self.worker.note_written(&self.route, request.word(1));
        }
        self.in_flight.writes.update(|count| count - 1);
        self.replies.settle(tag, reply);
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
