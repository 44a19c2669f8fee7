//! A `SET` that needs no lease removed first and no judging, and so costs what any command does.
//!
//! Invariant: on a route with SQL it leaves a value that outlasts every lease taken before it, and no
//! fill or refresh replaces such a value. On a guarded route, its key has long been unchanged.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::{Coverage, Route, RouteTable, Spelling, WorkerCache};
use crate::config::{RouteKind, ValueType};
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

    /// Whether a `SET` of this key, whose value lasts for `life`, can be such a one.
    #[inline]
    pub fn suits(
        worker: &Worker,
        routes: &RouteTable,
        route: &Route,
        key: &[u8],
        life: Duration,
        now: Instant,
    ) -> bool {
        let WorkerCache { filler, fill_guard, .. } = &worker.worker_cache;
        route.config.kind.serving().jitter_writes.is_none()
            && match &route.config.kind {
                RouteKind::Sql(loading, _) => {
                    loading.value_type == ValueType::String
                        && life > filler.life_beyond_leases()
                        && route.coverage() == Coverage::Live
                        && routes.canonical_spelling(route, key).is_none()
                }
                RouteKind::Guarded(_) => {
                    fill_guard.trusts(route, key, now)
                        && matches!(routes.spelling(route, key), Spelling::Stored)
                        && route.owns(key)
                }
                RouteKind::HoldOnly(_) | RouteKind::Observed => false,
            }
    }
}

impl Recipient for PlainSet {
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        if !reply.as_ref().is_ok_and(|frame| resp::is_error(frame)) {
            self.worker.note_written(&self.route, request.word(1));
            if self.route.config.kind.is_guarded() {
                let value =
                    request.words().skip(2).max_by_key(|word| word.len()).unwrap_or_default();
                self.worker.worker_cache.fill_guard.note_plain_set(
                    &self.route,
                    request.word(1),
                    value,
                );
            }
        }
        self.in_flight.writes.update(|count| count - 1);
        self.replies.settle(tag, reply);
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
