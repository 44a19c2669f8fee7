//! Prepares for a window of one client's requests, and keeps the outcome until each has had its turn.
//!
//! Invariant: a write to a key is sent only after the end of any SQL load of it that began before
//! the write arrived.

use std::collections::VecDeque;
use std::rc::Rc;

use super::pending_read::ClientContext;
use super::preloads::Preloads;
use super::window::{Prepared, Window};
use crate::cache::{RouteTable, RoutedKey};
use crate::proxy::client::connection::{ClientConnection, Halt};
use crate::proxy::command::Command;
use crate::proxy::transaction::Queued;
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::Failure;
use crate::resp::Request;

#[derive(Default)]
pub struct Preparation {
    /// For the current request and those behind it.
    turns: VecDeque<Prepared>,
    pub preloads: Option<Rc<Preloads>>,
    /// Whether no read from before those can still be out.
    has_no_older_reads: bool,
    pub has_sent_fill_script: bool,
}

impl Preparation {
    /// `current` are the commands that the current request, which is `command`, runs.
    pub async fn new(
        context: &ClientContext,
        routes: &RouteTable,
        client: &mut ClientConnection,
        upstream: &Upstream,
        command: Command,
        current: &[Queued],
    ) -> Result<Self, Halt> {
        let (specs, in_flight, is_exec) =
            (context.worker.commands(), &context.in_flight, command == Command::Exec);
        let plan = |behind: &VecDeque<Request>| {
            // Any other command may change what those behind it mean.
            let behind = behind.iter().filter(|_| is_exec || command.is_stateless());
            Window::plan(routes, &specs, current, is_exec, upstream.db(), behind)
        };
        let mut window = plan(client.requests.look_ahead());
        loop {
            if !window.to_preload.is_empty()
                && (in_flight.has_reads() || in_flight.writes.get() > 0)
            {
                upstream.drain(client).await?;
            }
            client.replies.flush();
            let may_hold = is_exec && window.turns.len() == 1 && !window.has_writes;
            let (revoked, preloads) = tokio::join!(
                biased;
                revoke_leases(&context.worker, &window.leased),
                Preloads::load(context, window.to_preload.values(), &window.strict, may_hold)
            );
            match (revoked, &preloads) {
                (Ok(()), Some(_)) => {}
                // On Cluster, the trouble may be with another request's shard.
                _ if window.turns.len() > 1 && upstream.cluster.is_some() => {
                    window = plan(&VecDeque::new());
                    continue;
                }
                (Err(failure), _) => return Err(Halt::Failed(failure)),
                // Each read then takes its own way round the outage.
                (Ok(()), None) => window.turns.truncate(1),
            }
            return Ok(Self {
                turns: window.turns,
                preloads: preloads.map(Rc::new),
                has_no_older_reads: !in_flight.has_reads(),
                has_sent_fill_script: false,
            });
        }
    }

    /// Called for each request.
    #[inline]
    pub fn advance(&mut self) {
        if self.turns.pop_front().is_some() && self.is_over() {
            *self = Self::default();
        }
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.turns.is_empty()
    }

    /// Whether the current request is a read that has been prepared for.
    #[inline]
    pub fn has_read(&self) -> bool {
        self.turns.front().is_some_and(|turn| !turn.reads.is_empty())
    }

    /// Whether every read that the current request could overtake has been prepared for.
    pub fn has_every_read(&self) -> bool {
        self.has_no_older_reads
    }

    pub fn take_turn(&mut self) -> Prepared {
        self.turns.front_mut().map(std::mem::take).unwrap_or_default()
    }
}

pub async fn revoke_leases(
    Worker { cache, worker_cache, redis, .. }: &Worker,
    keys: &[RoutedKey],
) -> Result<(), Failure> {
    match redis
        .topology
        .outlasting_stalls(async || worker_cache.invalidator.revoke_leases(keys).await)
        .await
    {
        // If Redis never lets us touch a lease, no load can have one either.
        Err(failure) if is_forbidden(&failure) => cache.report_refusal(&failure),
        outcome => outcome?,
    }
    Ok(())
}

/// True for a lasting refusal such as `NOPERM`, and false for a passing one such as `BUSY`.
fn is_forbidden(failure: &Failure) -> bool {
    match failure {
        Failure::Error(said) => {
            ["NOPERM", "NOAUTH", "ERR "].iter().any(|code| said.starts_with(code))
        }
        _ => !failure.is_outage(),
    }
}
