//! What follows a write to routed keys, or a transaction, once Redis has answered it.
//!
//! Invariant: nothing is done in snowshed's name for a write that Redis refused, and a delete is
//! acknowledged only once the fleet has been told and any second delete is on record. A write to
//! a guarded key is acknowledged only once it has been judged.

use std::cell::Cell;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::sync::SetOnce;

use super::amendment::Amendments;
use super::pending_read::ClientContext;
use super::write_plan::WritePlan;
use crate::cache::{Effect, RoutedKey};
use crate::proxy::command::Command;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Recipient, Reply};
use crate::resp::{self, Request};

pub struct PendingWrite {
    client: Rc<ClientContext>,
    command: Command,
    plan: WritePlan,
    amendments: Cell<Amendments>,
}

impl PendingWrite {
    pub fn new(
        client: &Rc<ClientContext>,
        command: Command,
        plan: WritePlan,
        amendments: Amendments,
    ) -> Rc<Self> {
        client.in_flight.writes.update(|count| count + 1);
        Rc::new(Self { client: client.clone(), command, plan, amendments: Cell::new(amendments) })
    }

    /// Gives what the reply must wait for, if anything.
    fn complete(&self, reply: &Reply) -> Option<impl Future<Output = ()> + use<>> {
        let Worker { cache, announcer, worker_cache, .. } = &*self.client.worker;
        let WritePlan { written, deleted, partial, built, flushes, swapped, .. } = &self.plan;
        let refusal = reply.as_ref().ok().filter(|frame| resp::is_error(frame));
        // A script can fail after it has written, so only these mean that nothing happened.
        if refusal.is_some_and(|frame| {
            *flushes || frame.starts_with(b"-NOPERM") || frame.starts_with(b"-EXECABORT")
        }) {
            return None;
        }
        written.iter().for_each(|it| cache.forget_written(&it.route, &it.key));
        if *flushes {
            cache.routes().iter().for_each(|route| route.forget_local_entries());
        }
        let own_replies: Vec<&[u8]> = match reply {
            Ok(frame) if self.command == Command::Exec && !built.is_empty() => {
                resp::elements(frame).into_iter().flatten().collect()
            }
            reply => reply.iter().map(|it| &it[..]).collect(),
        };
        let may_have_written = |(_, effect, place): &&(RoutedKey, Effect, usize)| match (
            reply,
            own_replies.get(*place),
        ) {
            (Err(failure), _) => !matches!(failure, Failure::Down(_)),
            // `WATCH` has stopped the `EXEC`.
            (_, None) => false,
            (_, Some(own)) => {
                *effect == Effect::Other
                    || !(resp::is_error(own) || *effect == Effect::SetIf && resp::is_nil(own))
            }
        };
        let built: Vec<_> = built
            .iter()
            .filter(may_have_written)
            .map(|(key, effect, _)| (key.clone(), *effect))
            .collect();
        // Redis counts a command's words before it looks at permissions.
        let has_not_run = |frame: &Bytes| {
            self.command != Command::Script
                || frame.starts_with(b"-ERR wrong number")
                || frame.starts_with(b"-NOSCRIPT")
        };
        let partial = if refusal.is_some_and(has_not_run) { &[][..] } else { partial };
        let is_awaited =
            built.iter().any(|(it, _)| it.route.config.kind.is_guarded()) || !partial.is_empty();
        let follow_up = (is_awaited || !built.is_empty()).then(|| {
            let (guard, invalidator, partial) = (
                worker_cache.fill_guard.clone(),
                worker_cache.invalidator.clone(),
                partial.to_vec(),
            );
            tokio::task::spawn_local(async move {
                guard.follow_up(&built).await;
                let remove = async || invalidator.invalidate(&partial).await;
                let removed = invalidator.redis.topology.outlasting_stalls(remove).await;
                removed.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
            })
        });
        let follow_up = follow_up.filter(|_| is_awaited);
        let deleted = if refusal.is_none() { &deleted[..] } else { &[] };
        let told = announcer.tell(written, deleted).filter(|_| !deleted.is_empty());
        let told = flushes.then(|| announcer.tell_of_flush(swapped)).flatten().or(told);
        (told.is_some() || follow_up.is_some()).then_some(async move {
            OptionFuture::from(follow_up).await;
            OptionFuture::from(told.as_deref().map(SetOnce::wait)).await;
        })
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.client.in_flight.writes.update(|count| count - 1);
    }
}

impl Recipient for PendingWrite {
    fn deliver(self: Rc<Self>, tag: u64, _: Request, reply: Reply) {
        let (amendments, completion) = (self.amendments.take(), self.complete(&reply));
        if matches!(amendments, Amendments::None) && completion.is_none() {
            return self.client.replies.settle(tag, reply);
        }
        tokio::task::spawn_local(async move {
            // Fills are judged first, so that none is taken to answer a later read's miss.
            OptionFuture::from(completion).await;
            let replies = self.client.replies.clone();
            replies.settle(tag, amendments.apply(&self.client, reply).await);
            drop(self);
            // Lets the others that have just been answered go out in the same write.
            tokio::task::yield_now().await;
            replies.flush();
        });
    }

    fn flush(&self) {
        self.client.replies.flush();
    }
}
