//! Takes a client's fills of guarded keys out of its stream of requests: alone, in a run, or as a
//! whole transaction.
//!
//! Invariant: a fill that is taken runs after every earlier request has been answered, and before
//! any later one is sent. The others go through `writes.rs`.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::fill_batch::FillBatch;
use super::respelling::respelt;
use crate::cache::{KeyHistory, ReadAccess, Route, RouteTable};
use crate::proxy::client::connection::{ClientConnection, Closed};
use crate::proxy::command::{Command, WriteOp};
use crate::proxy::transaction::Queued;
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::resp::{self, Request};

/// So many fills in a row are worth a wait, since they then share one script.
const LONG_RUN: usize = 32;

pub struct RoutedFills {
    worker: Rc<Worker>,
    routes: Arc<RouteTable>,
    /// For the next requests, which were run with an earlier one. None for one that must be sent.
    replies: VecDeque<Option<Bytes>>,
}

impl RoutedFills {
    pub fn new(worker: &Rc<Worker>, routes: &Arc<RouteTable>) -> Self {
        Self { routes: routes.clone(), worker: worker.clone(), replies: VecDeque::new() }
    }

    pub fn is_idle(&self) -> bool {
        self.replies.is_empty()
    }

    /// False if `take` would do nothing.
    #[inline]
    pub fn may_take(&self, command: Command, request: &Request, upstream: &Upstream) -> bool {
        !self.replies.is_empty()
            || self.routes.has_guarded_routes()
                && match upstream.can_read_through() {
                    true => self.fill(upstream.db(), command, request).is_some(),
                    false => {
                        command == Command::Exec
                            && request.word_count() == 1
                            && !upstream.is_tunnel()
                    }
                }
    }

    /// Gives whether the request has been answered.
    pub async fn take(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &ReadAccess,
        command: Command,
        request: &Request,
    ) -> Result<bool, Closed> {
        let reply = match command {
            Command::Exec => self.execute(client, upstream, access).await?,
            _ if !self.replies.is_empty() => self.replies.pop_front().flatten(),
            // One connection carries a whole process's stampede, and this is what its reads wait for.
            _ if self.is_awaited(client, upstream, request) => {
                let fill = self.fill(upstream.db(), command, request).into_iter().collect();
                let reply = self.run(fill, client, upstream, access).await.pop().flatten();
                client.in_flight.builds.wake();
                reply
            }
            _ if !client.replies.is_answered()
                && self.need_not_wait(client, upstream, command, request) =>
            {
                None
            }
            _ => {
                upstream.drain(client).await?;
                let all = std::iter::once(request).chain(client.requests.look_ahead().iter());
                let fills =
                    all.map_while(|it| self.fill(upstream.db(), Command::parse(it), it)).collect();
                self.replies = self.run(fills, client, upstream, access).await.into();
                self.replies.pop_front().flatten()
            }
        };
        Ok(reply.map(|reply| client.replies.say(reply)).is_some())
    }

    pub fn is_fill(&self, queued: &Queued) -> bool {
        self.fill(queued.db, queued.command, &queued.request).is_some()
    }

    fn fill(&self, db: u32, command: Command, request: &Request) -> Option<(WriteOp, Request)> {
        let (op, routes) =
            (FillBatch::command(&self.worker, &self.routes, db, command, request)?, &self.routes);

        let stored =
            routes.needs_normalizing().then(|| respelt(routes, db, request, op.keys(request)));
        Some((op, stored.flatten().unwrap_or_else(|| request.clone())))
    }

    /// Whether all that is ahead of it are held reads of its key, which its connection was told to build.
    fn is_awaited(
        &self,
        client: &ClientConnection,
        upstream: &Upstream,
        request: &Request,
    ) -> bool {
        let (ClientConnection { in_flight, replies, .. }, key) = (client, request.word(1));
        let held = in_flight.builds.held_reads();
        let owes = |route: &Arc<Route>| in_flight.builds.own_misses(route, key, Instant::now()) > 0;
        held > 0
            && (in_flight.reads_of_one_key(), replies.unanswered()) == (Some(held), held)
            && in_flight.may_be_reading(key)
            && self.routes.find(upstream.db(), key).is_some_and(owes)
    }

    /// Whether it can follow the client's other commands on their connection: in its script, or
    /// judged afterwards, where a second's staleness is allowed and none is likely.
    fn need_not_wait(
        &self,
        client: &mut ClientConnection,
        upstream: &Upstream,
        command: Command,
        request: &Request,
    ) -> bool {
        let (db, now) = (upstream.db(), Instant::now());
        let Some(op) = command.write(request) else { return false };
        let is_fill = |it: &&Request| {
            FillBatch::command(&self.worker, &self.routes, db, Command::parse(it), it).is_some()
        };
        let is_unchanged = |key| {
            self.routes.find(db, key).is_some_and(|it| {
                !it.config.kind.serving().strict && it.history(key, now) == KeyHistory::Unchanged
            })
        };
        client.requests.look_ahead().iter().take(LONG_RUN).take_while(is_fill).count() < LONG_RUN
            && (FillBatch::can_use_clients_connection(&self.worker, upstream, op, request)
                || self.worker.topology.check().is_ok()
                    && op.is_write_only()
                    && op.keys(request).all(is_unchanged))
    }

    async fn run(
        &self,
        fills: Vec<(WriteOp, Request)>,
        client: &ClientConnection,
        upstream: &Upstream,
        access: &ReadAccess,
    ) -> Vec<Option<Bytes>> {
        let mut batch = FillBatch::new(&self.worker, &self.routes, upstream.profile(), access);
        fills.into_iter().for_each(|(op, request)| batch.add(op, request));
        upstream.note_write_elsewhere();
        batch.run(&client.in_flight.builds).await
    }

    /// Runs a transaction of nothing but fills, and discards Redis's copy. None if Redis must run its own.
    async fn execute(
        &self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &ReadAccess,
    ) -> Result<Option<Bytes>, Closed> {
        if self.queued_fills(upstream).is_none_or(|fills| fills.is_empty()) {
            return Ok(None);
        }
        upstream.drain(client).await?;
        if !upstream.is_transaction_sure_to_run() {
            return Ok(None);
        }
        let Some(reply) = self.run_transaction(client, upstream, access).await else {
            return Ok(None);
        };
        upstream.discard_unseen(client).await.map(|()| Some(reply))
    }

    pub async fn run_transaction(
        &self,
        client: &ClientConnection,
        upstream: &Upstream,
        access: &ReadAccess,
    ) -> Option<Bytes> {
        let replies = self.run(self.queued_fills(upstream)?, client, upstream, access).await;
        Some(resp::array(&replies.into_iter().collect::<Option<Vec<_>>>()?))
    }

    /// Nothing if the transaction has anything else.
    fn queued_fills(&self, upstream: &Upstream) -> Option<Vec<(WriteOp, Request)>> {
        let queued = &upstream.transaction.as_ref().filter(|it| it.is_whole())?.queued;
        queued.iter().map(|it| self.fill(it.db, it.command, &it.request)).collect()
    }
}
