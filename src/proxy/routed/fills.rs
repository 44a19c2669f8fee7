//! Takes a client's fills of guarded keys out of its stream of requests: alone, in a pipeline, or
//! as a whole transaction.
//!
//! Invariant: a fill runs after every earlier request has been answered, and before any later one
//! is sent. One that is not taken here goes to Redis like any write, and is judged afterwards.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::fill_batch::FillBatch;
use super::fill_command::FillCommand;
use super::respelling::respelt;
use crate::cache::{ReadAccess, RouteTable};
use crate::proxy::client::connection::{ClientConnection, Closed};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::verb::Verb;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Sender};
use crate::resp::{self, Request};

const OK: Bytes = Bytes::from_static(b"+OK\r\n");
const MAX_TRANSACTION_BYTES: usize = 16 << 20;
const REQUEST_OVERHEAD: usize = 512;

pub struct RoutedFills {
    worker: Rc<Worker>,
    routes: Arc<RouteTable>,
    /// For the next requests, which were run with an earlier one. None for one that must be sent.
    replies: VecDeque<Option<Bytes>>,
    /// The open transaction, as long as it holds nothing but fills.
    transaction: Option<FillTransaction>,
}

struct FillTransaction {
    fills: Vec<(FillCommand, Request)>,
    bytes: usize,
    /// Why Redis has not been sent it too.
    outage: Option<Failure>,
}

/// What became of a request.
#[derive(PartialEq)]
pub enum Taken {
    No,
    Yes,
    /// It was the `EXEC` of a transaction, which is over.
    Transaction,
}

impl RoutedFills {
    pub fn new(worker: &Rc<Worker>, routes: &Arc<RouteTable>) -> Self {
        Self {
            routes: routes.clone(),
            worker: worker.clone(),
            replies: VecDeque::new(),
            transaction: None,
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.bytes)
    }

    pub fn is_idle(&self) -> bool {
        self.transaction.is_none() && self.replies.is_empty()
    }

    /// False if `take` would do nothing.
    #[inline]
    pub fn may_take(&self, verb: Verb, request: &Request, upstream: &Upstream) -> bool {
        self.routes.has_guarded_routes()
            && (self.transaction.is_some()
                || !self.replies.is_empty()
                || matches!(verb, Verb::Multi | Verb::Other)
                    && upstream.reads_get_values()
                    && (verb == Verb::Multi || self.command(upstream, request).is_some()))
    }

    pub async fn take(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &ReadAccess,
        verb: Verb,
        request: &Request,
    ) -> Result<Taken, Closed> {
        if let Some(transaction) = self.transaction.take() {
            return self
                .continue_transaction(transaction, client, upstream, access, verb, request)
                .await;
        }
        if verb == Verb::Multi {
            return Ok(self.begin_transaction(client, upstream));
        }
        if self.replies.is_empty() {
            upstream.drain(client).await?;
            let behind = client.requests.look_ahead().iter();
            let fills = std::iter::once(request)
                .chain(behind)
                .map_while(|request| self.fill(upstream, request));
            let fills = fills.collect();
            self.replies = self.run(fills, client, upstream, access).await.into();
        }
        let reply = self.replies.pop_front().flatten();
        Ok(reply.map(|reply| client.replies.say(reply)).map_or(Taken::No, |()| Taken::Yes))
    }

    fn command(&self, upstream: &Upstream, request: &Request) -> Option<FillCommand> {
        FillBatch::command(&self.routes, upstream.profile().db, request)
    }

    fn fill(&self, upstream: &Upstream, request: &Request) -> Option<(FillCommand, Request)> {
        let (command, routes) = (self.command(upstream, request)?, &self.routes);
        let stored = (routes.has_free_spelling())
            .then(|| respelt(routes, upstream.profile().db, request, command.keys(request)));
        Some((command, stored.flatten().unwrap_or_else(|| request.clone())))
    }

    async fn run(
        &self,
        fills: Vec<(FillCommand, Request)>,
        client: &ClientConnection,
        upstream: &Upstream,
        access: &ReadAccess,
    ) -> Vec<Option<Bytes>> {
        let mut batch = FillBatch::new(&self.worker, &self.routes, upstream.profile(), access);
        fills.into_iter().for_each(|(command, request)| batch.add(command, request));
        upstream.note_write_elsewhere();
        batch.run(&client.in_flight.builds).await
    }

    fn begin_transaction(&mut self, client: &ClientConnection, upstream: &Upstream) -> Taken {
        let map = self.worker.topology.map();
        let outage = map.node(None).and_then(|node| node.check_for(Sender::Clients)).err();
        let outage = outage.filter(|_| upstream.cluster.is_none() && !upstream.holds_state());
        let taken =
            outage.as_ref().map(|_| client.replies.say(OK)).map_or(Taken::No, |()| Taken::Yes);
        self.transaction = Some(FillTransaction { fills: Vec::new(), bytes: 0, outage });
        taken
    }

    async fn continue_transaction(
        &mut self,
        mut transaction: FillTransaction,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &ReadAccess,
        verb: Verb,
        request: &Request,
    ) -> Result<Taken, Closed> {
        let outage = transaction.outage.clone();
        if outage.is_none() && !upstream.is_in_transaction() {
            // Redis has refused the `MULTI`.
            return match self.may_take(verb, request, upstream) {
                true => Box::pin(self.take(client, upstream, access, verb, request)).await,
                false => Ok(Taken::No),
            };
        }
        transaction.bytes += request.frame().len() + REQUEST_OVERHEAD;
        let command =
            self.fill(upstream, request).filter(|_| transaction.bytes <= MAX_TRANSACTION_BYTES);
        let (reply, taken) = match (verb, command) {
            (_, Some(fill)) => {
                transaction.fills.push(fill);
                self.transaction = Some(transaction);
                (outage.as_ref().map(|_| Bytes::from_static(b"+QUEUED\r\n")), Taken::Yes)
            }
            (Verb::Exec, _) if request.word_count() == 1 => {
                (self.execute(transaction, client, upstream, access).await?, Taken::Transaction)
            }
            (Verb::Discard, _) => (outage.as_ref().map(|_| OK), Taken::Yes),
            _ => (None, Taken::No),
        };
        match (reply, outage) {
            (Some(reply), _) => client.replies.say(reply),
            (None, Some(failure)) => upstream.refuse(Verb::Multi, &failure)?,
            (None, None) => return Ok(Taken::No),
        }
        Ok(if taken == Taken::Transaction { taken } else { Taken::Yes })
    }

    /// Runs the fills, and discards Redis's copy of them. None if Redis must run its own.
    async fn execute(
        &self,
        FillTransaction { fills, outage, .. }: FillTransaction,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: &ReadAccess,
    ) -> Result<Option<Bytes>, Closed> {
        if outage.is_none() && fills.is_empty() {
            return Ok(None);
        }
        upstream.drain(client).await?;
        if outage.is_none() && !upstream.is_transaction_sure_to_run() {
            return Ok(None);
        }
        let replies = self.run(fills, client, upstream, access).await;
        let Some(replies) = replies.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        upstream.discard_unseen(client).await?;
        Ok(Some(resp::array(&replies)))
    }
}
