//! What follows a write to routed keys, once Redis has answered it.
//!
//! Invariant: nothing is done in snowshed's name for a write that Redis refused, and a delete is
//! acknowledged only once the fleet has been told and any second delete is on record. A write to
//! a guarded key is acknowledged only once it has been judged, and a nil once it is counted.

use std::collections::BTreeSet;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::sync::SetOnce;

use super::field_writes::is_field_write;
use super::forwarded_read::ForwardedRead;
use crate::cache::{Effect, RoutedKey};
use crate::proxy::client::connection::ClientConnection;
use crate::proxy::client::in_flight_keys::InFlightKeys;
use crate::proxy::client::replies::Replies;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Recipient, Reply};
use crate::resp::{self, Request};

#[derive(Clone, Default)]
pub struct Touched {
    pub written: Vec<RoutedKey>,
    /// The client's own spellings of some of those, under which Redis may still have a value.
    pub aliases: Vec<RoutedKey>,
    pub deleted: Vec<RoutedKey>,
    /// Hashes that it may have made from a few fields, and which are therefore removed.
    pub partial: Vec<RoutedKey>,
    /// Those whose values the application builds.
    pub built: Vec<(RoutedKey, Effect)>,
    pub reads: Vec<ForwardedRead>,
    /// Each with its place among the commands of its transaction.
    pub queued_fills: Vec<(usize, RoutedKey)>,
    pub flushes: bool,
    /// The routes' databases that it swaps for others.
    pub swapped: BTreeSet<u32>,
}

impl Touched {
    pub fn absorb(&mut self, other: Self) {
        self.written.extend(other.written);
        self.aliases.extend(other.aliases);
        self.partial.extend(other.partial);
        self.deleted.extend(other.deleted);
        self.built.extend(other.built);
        self.reads.extend(other.reads);
        self.queued_fills.extend(other.queued_fills);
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
    fn deliver(self: Rc<Self>, tag: u64, request: Request, reply: Reply) {
        let (
            Worker { cache, announcer, own, .. },
            Touched {
                written, deleted, partial, built, reads, queued_fills, flushes, swapped, ..
            },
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
            cache.routes().iter().for_each(|route| route.forget_local_entries());
        }
        // An `EXEC` that `WATCH` has stopped, and a plain command that failed, wrote nothing.
        let is_void = |frame: &Bytes| {
            resp::is_error(frame)
                || (frame == "*-1\r\n" || frame == "_\r\n")
                    && request.word(0).eq_ignore_ascii_case(b"exec")
        };
        let may_have_written = |(_, effect): &&(RoutedKey, Effect)| match &reply {
            Ok(frame) => *effect == Effect::Other || !is_void(frame),
            Err(failure) => !matches!(failure, Failure::Down(_)),
        };
        let built: Vec<_> = built.iter().filter(may_have_written).cloned().collect();
        // Redis counts a command's words before it looks at permissions.
        let is_field_write = is_field_write(&request);
        let has_not_run = |frame: &Bytes| {
            is_field_write
                || frame.starts_with(b"-ERR wrong number")
                || frame.starts_with(b"-NOSCRIPT")
        };
        let partial = if refusal.is_some_and(has_not_run) { &[][..] } else { partial };
        let missed = reply
            .as_ref()
            .map_or(Vec::new(), |it| ForwardedRead::unfilled_keys(reads, queued_fills, it));
        let is_awaited = built.iter().any(|(it, _)| it.route.config.guards_fills())
            || !partial.is_empty()
            || !missed.is_empty();
        let follow_up = (is_awaited || !built.is_empty()).then(|| {
            let (guard, invalidator, partial) =
                (own.fill_guard.clone(), own.invalidator.clone(), partial.to_vec());
            tokio::task::spawn_local(async move {
                guard.follow_up(&built).await;
                guard.count_misses(&missed).await;
                let remove = async || invalidator.invalidate(&partial).await;
                let removed = invalidator.redis.topology.outlasting_stalls(remove).await;
                removed.inspect_err(|failure| invalidator.cache.report_refusal(failure)).ok();
            })
        });
        let follow_up = follow_up.filter(|_| is_awaited);
        let deleted = if refusal.is_none() { &deleted[..] } else { &[] };
        let told = announcer.tell(written, deleted).filter(|_| !deleted.is_empty());
        let told = flushes.then(|| announcer.tell_of_flush(swapped)).flatten().or(told);
        if told.is_none() && follow_up.is_none() {
            return self.replies.settle(tag, reply);
        }
        let replies = self.replies.clone();
        tokio::task::spawn_local(async move {
            OptionFuture::from(follow_up).await;
            OptionFuture::from(told.as_deref().map(SetOnce::wait)).await;
            replies.settle(tag, reply);
            tokio::task::yield_now().await;
            replies.flush();
        });
    }

    fn flush(&self) {
        self.replies.flush();
    }
}
