//! One client, from its first request to its last reply: which part handles each request.
//!
//! Invariant: requests are dispatched strictly in order. Replies come back by themselves, without
//! waking this task.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::watch;
use tokio::time::timeout;

use super::client::connection::{ClientConnection, Closed, Step};
use super::client::replies::Replies;
use super::client::requests::Requests;
use super::command::{Command, ReadOp, TrackingMode, local_only_setting};
use super::login::login::Login;
use super::routed::fills::RoutedFills;
use super::routed::reads::RoutedReads;
use super::routed::tracking::invalidation;
use super::routed::writes::RoutedWrites;
use super::upstream::upstream::Upstream;
use super::worker::Worker;
use crate::cache::RouteTable;
use crate::net::Reader;
use crate::proxy::routed::outage_transaction::{OutageTransaction, outage};
use crate::resp::{Protocol, Request, RequestLimits};

/// A client that fills both directions and reads nothing for this long will not read until it
/// has written all of its pipeline.
const STALL: Duration = Duration::from_millis(100);
/// Closing with input unread resets the connection, which can destroy the last reply.
const LINGER: Duration = Duration::from_millis(200);
const LAST_WRITE: Duration = Duration::from_secs(30);

pub struct Session {
    worker: Rc<Worker>,
    later_routes: watch::Receiver<Arc<RouteTable>>,
    client: ClientConnection,
    upstream: Upstream,
    login: Login,
    reads: RoutedReads,
    writes: RoutedWrites,
    fills: RoutedFills,
    is_from_elsewhere: bool,
}

impl Session {
    pub fn new(
        worker: Rc<Worker>,
        reader: Reader,
        replies: Rc<Replies>,
        is_from_elsewhere: bool,
    ) -> Self {
        let limits =
            RequestLimits { max_bytes: replies.limits.get().max_request_size, authenticated: true };
        let later_routes = worker.cache.watch_routes();
        let routes = later_routes.borrow().clone();
        Self {
            is_from_elsewhere,
            later_routes,
            upstream: Upstream::new(&worker, &replies),
            client: ClientConnection {
                requests: Requests::new(reader, limits, replies.share.clone()),
                replies,
                in_flight: Rc::default(),
                has_dispatched_all: false,
            },
            login: Login::new(&worker),
            reads: RoutedReads::new(&worker, &routes),
            writes: RoutedWrites::new(&worker, &routes),
            fills: RoutedFills::new(&worker, &routes),
            worker,
        }
    }

    pub async fn run(&mut self) {
        let Worker { local_only, login_checker, .. } = &*self.worker;
        if self.is_from_elsewhere
            && let Some(refusal) = Box::pin(local_only.refusal(login_checker)).await
        {
            self.client.replies.say(refusal);
            return Box::pin(self.hang_up()).await;
        }
        let greeting = Box::pin(self.login.greet(&mut self.client, &mut self.upstream));
        if greeting.await.is_ok() && self.serve().await.is_ok() {
            self.client.has_dispatched_all = true;
            self.upstream.drain(&mut self.client).await.ok();
        }
        Box::pin(self.hang_up()).await;
    }

    async fn serve(&mut self) -> Step {
        loop {
            match self.client.requests.next() {
                Ok(Some(request)) => {
                    self.worker.cache.metrics.commands.add(1);
                    if !self.client.replies.has_room() {
                        Box::pin(self.wait_for_room(&request)).await?;
                    }
                    self.dispatch(request).await?;
                    if self.client.replies.is_closed() {
                        return Err(Closed);
                    }
                }
                Ok(None) => {
                    if !self.wait_for_input().await? {
                        return Ok(());
                    }
                }
                Err(violation) => {
                    self.worker.cache.metrics.protocol_errors.add(1);
                    self.client.replies.muted.set(self.login.reply_mode.next());
                    match self.upstream.tunnel_link() {
                        // Only Redis knows where among its bytes the error belongs.
                        Some(link) => link.send_unticketed(&self.client.requests.take_rest()),
                        None => self.client.replies.say(violation.reply()),
                    }
                    return Ok(());
                }
            }
        }
    }

    #[inline]
    async fn dispatch(&mut self, mut request: Request) -> Step {
        if self.is_from_elsewhere
            && let Some(setting) = local_only_setting(&request)
        {
            request = Box::pin(self.worker.local_only.screen(setting, request)).await;
        }
        let command = Command::parse(&request);
        if self.later_routes.has_changed().unwrap_or(false) {
            self.adopt_routes();
        }
        let Self { worker, client, upstream, login, reads, writes, fills, .. } = self;
        client.replies.muted.set(login.reply_mode.next());
        writes.preparation.advance();
        client.in_flight.builds.wake();
        upstream.choose_pool(command);
        if command == Command::Script {
            client.in_flight.script_writes.note_script();
        }
        if login.access.is_none()
            && !command.needs_no_login()
            && !Box::pin(login.admit(client, upstream, &request)).await?
        {
            return Ok(());
        }
        worker.sampling.note(
            &worker.cache,
            &reads.routes,
            upstream.profile().db,
            command,
            &request,
            client.requests.arrived_at,
        );
        if let Some((failure, access)) =
            outage(worker, upstream, command).zip(login.access.as_deref())
        {
            let transaction = OutageTransaction { worker, fills, access, failure };
            return Box::pin(transaction.take(client, upstream, command, request)).await;
        }
        if matches!(command, Command::Write(_))
            && !writes.routes.is_empty()
            && worker.commands().is_empty()
        {
            // A fill does not need them, but a plain `SET` does.
            Box::pin(worker.learn_commands(upstream.profile())).await.ok();
        }
        if let Command::Write(op) = command
            && let commands = worker.commands()
            && !commands.is_empty()
            && fills.is_idle()
            && let Some(to) = writes.plain_set(client, upstream, op, &request)
        {
            return upstream
                .send_command(client, command, commands.find(&request), to, request)
                .await;
        }
        if fills.may_take(command, &request, upstream)
            && let Some(access) = &login.access
            && Box::pin(fills.take(client, upstream, access, command, &request)).await?
        {
            return Ok(());
        }
        if let (Command::Read(op), Some(access)) = (command, &login.access)
            && upstream.can_read_through()
            && !writes.preparation.has_read()
        {
            let as_sent = reads.respell(op, &mut request, upstream);
            match reads
                .pin_routes(op, &request, client, upstream, access)
                .filter(|_| op.is_answerable(&request))
            {
                Some(read) => reads.send(read, request, client, upstream, access).await?,
                None if matches!(op, ReadOp::Get | ReadOp::Mget) => {
                    upstream.send_read(client, command, client.replies.clone(), request).await?
                }
                None => return self.command(command, request).await,
            }
            // Redis tracks the stored spelling, which the client would not know for its own.
            if let Some(as_sent) = as_sent
                && (client.replies.tracking.get(), upstream.profile().protocol)
                    == (TrackingMode::Pushed, Protocol::Resp3)
            {
                client.replies.push(None, &invalidation(&op.keys(&as_sent).collect::<Vec<_>>()));
            }
            return Ok(());
        }
        match command.is_stateless() && !upstream.is_tunnel() {
            true => self.command(command, request).await,
            false => Box::pin(self.dispatch_rare(command, request)).await,
        }
    }

    #[cold]
    fn adopt_routes(&mut self) {
        if self.fills.is_idle() {
            let routes = self.later_routes.borrow_and_update().clone();
            self.reads = RoutedReads::new(&self.worker, &routes);
            self.fills = RoutedFills::new(&self.worker, &routes);
            self.writes = RoutedWrites::new(&self.worker, &routes);
            self.upstream.transaction.iter_mut().for_each(|it| it.has_seen_reload = true);
        }
    }

    async fn dispatch_rare(&mut self, command: Command, request: Request) -> Step {
        let Self { client, upstream, login, .. } = self;
        if upstream.needs_tunnel_for(command) {
            // Redis may yet refuse the MULTI that this would be inside.
            upstream.drain(client).await?;
        }
        match command {
            _ if upstream.is_tunnel() || upstream.needs_tunnel_for(command) => {
                self.tunnel(request).await
            }
            Command::Quit | Command::Http => {
                if command == Command::Quit {
                    client.replies.say(Bytes::from_static(b"+OK\r\n"));
                }
                upstream.drain(client).await?;
                Err(Closed)
            }
            Command::Login(command) => login.handle(client, upstream, command, request).await,
            Command::Subscription { .. } | Command::Monitor | Command::Tunnel => {
                upstream.change_mode(client, command, request).await
            }
            _ => self.command(command, request).await,
        }
    }

    /// Any command that is not read through and does not change the client's profile or mode.
    async fn command(&mut self, command: Command, request: Request) -> Step {
        let Self { worker, client, upstream, writes, login, .. } = self;
        let (mut commands, has_routes) = (worker.commands(), !writes.routes.is_empty());
        // On a dedicated connection, with no routes, an unknown command needs no looking up.
        let matters = has_routes || upstream.dedicated().is_none();
        if commands.is_empty() || matters && commands.find(&request).is_none() {
            let learn = async || worker.learn_commands(upstream.profile()).await;
            match Box::pin(worker.topology.outlasting_stalls(learn)).await {
                Err(failure)
                    if commands.is_empty()
                        && !matches!(command, Command::Unshared | Command::Interrupt) =>
                {
                    return upstream.refuse(command, &failure);
                }
                _ => commands = worker.commands(),
            }
        }
        let spec = commands.find(&request);
        let is_in_transaction = upstream.is_in_transaction();
        match command {
            Command::Watch if !is_in_transaction => {
                Box::pin(writes.prepare_watch(client, upstream, &request)).await?;
            }
            Command::Unwatch if !is_in_transaction => client.in_flight.unwatch(),
            _ => {}
        }
        if is_in_transaction && command.is_queued() {
            return Box::pin(writes.queue(client, upstream, command, spec, request)).await;
        }
        if has_routes
            && command != Command::Ping
            && writes.concerns(client, upstream, command, spec, &request)
        {
            Box::pin(writes.send(client, upstream, login.access.as_ref(), command, spec, request))
                .await?;
        } else {
            upstream.send_command(client, command, spec, client.replies.clone(), request).await?;
        }
        if is_in_transaction && matches!(command, Command::Exec | Command::Discard) {
            client.in_flight.unwatch();
        }
        Ok(())
    }

    /// From here on, Redis's bytes go to the client as they are. Leases are still revoked.
    async fn tunnel(&mut self, request: Request) -> Step {
        let Self { client, upstream, writes, .. } = self;
        upstream.drain(client).await?;
        let request = writes.prepare_for_tunnel(client, upstream, request).await.ok_or(Closed)?;
        upstream.send_through_tunnel(client, Command::parse(&request), request).await
    }

    /// False when there will be no more: the client has finished, or is idle during a drain.
    #[inline]
    async fn wait_for_input(&mut self) -> Result<bool, Closed> {
        let ClientConnection { requests, replies, .. } = &mut self.client;
        replies.share.set_queued(self.upstream.transaction.as_ref().map_or(0, |it| it.bytes));
        replies.flush();
        poll_fn(|context| {
            if replies.is_closed() {
                return Poll::Ready(Err(Closed));
            }
            let may_leave = self.worker.draining.get()
                && requests.is_empty()
                && !self.upstream.is_transacting();
            if requests.has_ended || may_leave && replies.is_answered() {
                return Poll::Ready(Ok(false));
            }
            replies.listen(context, may_leave);
            requests.limits.max_bytes = replies.limits.get().max_request_size;
            requests.poll_read(context).map(|()| Ok(true))
        })
        .await
    }

    /// Held reads make no room by themselves, so they either let `request` join them, or are let go.
    async fn wait_for_room(&mut self, request: &Request) -> Step {
        let (in_flight, replies) = (self.client.in_flight.clone(), self.client.replies.clone());
        tokio::select! {
            biased;
            outcome = self.wait_for_replies() => return outcome,
            () = in_flight.builds.until_a_read_is_held() => {}
        }
        if in_flight.reads_of_one_key() == Some(replies.unanswered())
            && in_flight.may_be_reading(request.word(1))
            && replies.unanswered() < replies.limits.get().max_pending_replies
        {
            return Ok(());
        }
        let _no_waiting = in_flight.builds.forbid_waiting();
        self.wait_for_replies().await
    }

    async fn wait_for_replies(&mut self) -> Step {
        let (client, upstream) = (&mut self.client, &self.upstream);
        let replies = client.replies.clone();
        loop {
            upstream
                .wait_until(client, || {
                    replies.has_room() || replies.is_backlogged() && !replies.stalled.get()
                })
                .await?;
            if replies.has_room() {
                return Ok(());
            }
            let written = replies.written.get();
            if timeout(STALL, upstream.wait_until(client, || replies.has_room())).await.is_err() {
                replies.stalled.set(client.requests.is_full() && replies.written.get() == written);
            }
        }
    }

    async fn hang_up(&mut self) {
        self.upstream.close(&mut self.client).await;
        let ClientConnection { requests, replies, .. } = &mut self.client;
        replies.resume();
        replies.close();
        let last_write = |context: &mut std::task::Context<'_>| {
            replies.listen(context, true);
            if replies.is_written() { Poll::Ready(()) } else { Poll::Pending }
        };
        // A slow reader gets all the time that it needs; one that has stopped does not.
        let mut written = None;
        while written.replace(replies.written.get()) != Some(replies.written.get())
            && timeout(LAST_WRITE, poll_fn(last_write)).await.is_err()
        {}
        replies.end_output();
        let lingering = poll_fn(|context| {
            while !requests.has_ended {
                requests.take_rest();
                std::task::ready!(requests.poll_read(context));
            }
            Poll::Ready(())
        });
        timeout(LINGER, lingering).await.ok();
        replies.abort();
    }
}
