//! A transaction that begins while Redis is down.
//!
//! Invariant: it is answered only if each of its commands would be by itself: all fills, or all
//! reads of routes that Redis last let the client read. Anything else closes the client.

use std::rc::Rc;

use bytes::Bytes;

use super::fills::RoutedFills;
use super::pending_read::ClientContext;
use super::preloads::Preloads;
use super::write_plan::stored_key;
use crate::cache::Behind;
use crate::cache::{Miss, MissedRequest, ReadAccess, RoutedKey};
use crate::proxy::client::connection::{ClientConnection, Closed};
use crate::proxy::command::{Command, ReadOp};
use crate::proxy::transaction::{Keeper, Queued, Transaction};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Sender};
use crate::resp::{self, Request};

const OK: Bytes = Bytes::from_static(b"+OK\r\n");

/// Why Redis cannot have the transaction that the command begins, or is part of.
#[inline]
pub fn outage(worker: &Worker, upstream: &Upstream, command: Command) -> Option<Failure> {
    match &upstream.transaction {
        Some(Transaction { keeper: Keeper::Outage(failure), .. }) => Some(failure.clone()),
        _ if command != Command::Multi
            || upstream.cluster.is_some()
            || upstream.holds_state()
            || worker.cache.routes().is_empty() =>
        {
            None
        }
        _ => {
            worker.topology.map().node(None).and_then(|node| node.check_for(Sender::Clients)).err()
        }
    }
}

pub struct OutageTransaction<'a> {
    pub worker: &'a Rc<Worker>,
    pub fills: &'a RoutedFills,
    pub access: &'a ReadAccess,
    pub failure: Failure,
}

impl OutageTransaction<'_> {
    pub async fn take(
        self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: Command,
        request: Request,
    ) -> Result<(), Closed> {
        if !upstream.is_in_transaction() {
            upstream.transaction = Some(Transaction::new(Keeper::Outage(self.failure)));
            client.replies.say(OK);
            return Ok(());
        }
        let queued = Queued::new(command, upstream.db(), request);
        let reply = match command {
            Command::Exec if queued.request.word_count() == 1 => {
                match self.fills.run_transaction(client, upstream, self.access).await {
                    None => self.run_reads(client, upstream).await,
                    reply => reply,
                }
            }
            Command::Discard => Some(OK),
            _ if self.read(&queued).is_some() || self.fills.is_fill(&queued) => {
                return upstream.queue(client, queued, None, true, client.replies.clone()).await;
            }
            _ => None,
        };
        upstream.transaction = None;
        match reply {
            Some(reply) => client.replies.say(reply),
            None => upstream.refuse(Command::Multi, &self.failure)?,
        }
        Ok(())
    }

    fn read(
        &self,
        Queued { command, db, request, .. }: &Queued,
    ) -> Option<(ReadOp, Vec<RoutedKey>)> {
        let (Command::Read(op), routes) = (*command, self.worker.cache.routes()) else {
            return None;
        };
        let key = |name| {
            let route =
                routes.find(*db, name).filter(|it| op.loads(&it.config) && it.owns(name))?;
            let is_served = route.config.kind.is_sql() || route.config.kind.is_guarded();
            (is_served && self.access.proof(route.id).was_allowed())
                .then(|| stored_key(&routes, route, name))
        };
        Some((op, op.keys(request).map(key).collect::<Option<_>>()?))
            .filter(|_| op.is_answerable(request))
    }

    async fn run_reads(&self, client: &ClientConnection, upstream: &Upstream) -> Option<Bytes> {
        let (context, preloads) =
            (ClientContext::new(self.worker, client, upstream.profile()), Preloads::default());
        let (queued, mut replies, mut bytes) =
            (&upstream.transaction.as_ref()?.queued, Vec::new(), 0);
        let reads: Vec<_> = queued.iter().map(|it| self.read(it)).collect::<Option<_>>()?;
        let missed = MissedRequest::new(&client.in_flight.builds, &|| Behind::Nothing);
        for ((op, keys), Queued { request, .. }) in reads.iter().zip(queued) {
            let mut parts = Vec::new();
            for routed in keys {
                let miss = if routed.route.config.kind.serving().strict {
                    Miss::Bypass
                } else {
                    Miss::Fill
                };
                let reply = preloads.read_through(&context, routed, miss, &missed).await;
                parts.push(op.encode(request, reply, upstream.profile().protocol));
                bytes += parts.last().map_or(0, Bytes::len);
                (bytes <= client.replies.limits.get().max_output_buffer).then_some(())?;
            }
            match op.join(&parts) {
                error if error.starts_with(b"-TRYAGAIN") => {
                    return Some(discarded(format_args!(
                        "a key could not be loaded: {}",
                        resp::error_text(&error)
                    )));
                }
                reply => replies.push(reply),
            }
        }
        Some(resp::array(&replies))
    }
}

pub fn discarded(why: impl std::fmt::Display) -> Bytes {
    resp::error("EXECABORT", format_args!("Transaction discarded because {why}"))
}
