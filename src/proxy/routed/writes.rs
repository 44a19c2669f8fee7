//! Writes to routed keys, transactions, and the reads among them: what must happen before each is sent.
//!
//! Invariant: a client's commands reach Redis in the order sent. Each has one plan, and one
//! completion in `pending_write.rs`.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_util::future::try_join_all;

use super::amendment::{Amendment, Amendments};
use super::field_writes::RowWrite;
use super::fill_batch::FillBatch;
use super::outage_transaction::discarded;
use super::pending_read::ClientContext;
use super::pending_write::PendingWrite;
use super::plain_set::PlainSet;
use super::preloads::{Preloads, Wanted};
use super::preparation::{Preparation, revoke_leases};
use super::ttl_read::TtlRead;
use super::write_plan::{
    WritePlan, as_stored, is_row, keys, normalized, stored_key, touches_routes,
};
use crate::cache::{ReadAccess, ReadReply, RouteTable, RoutedKey};
use crate::config::RouteId;
use crate::proxy::client::connection::{ClientConnection, Step};
use crate::proxy::command::{Command, WriteOp};
use crate::proxy::transaction::Queued;
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::{CALLS_AT_ONCE, Failure, Recipient, Spec};
use crate::resp::Request;

pub struct RoutedWrites {
    worker: Rc<Worker>,
    pub routes: Arc<RouteTable>,
    pub preparation: Preparation,
    last_plain_set: Option<Rc<PlainSet>>,
    /// For one version of the client's profile: itself, and on which routes it may run scripts.
    context: Option<(u64, Rc<ClientContext>)>,
    may_script: HashMap<RouteId, bool>,
}

impl RoutedWrites {
    pub fn new(worker: &Rc<Worker>, routes: &Arc<RouteTable>) -> Self {
        let (preparation, last_plain_set, context, may_script) = Default::default();
        Self {
            worker: worker.clone(),
            routes: routes.clone(),
            preparation,
            last_plain_set,
            context,
            may_script,
        }
    }

    /// The recipient of its reply, if it is a `SET` that can be sent as it is.
    #[inline]
    pub fn plain_set(
        &mut self,
        client: &ClientConnection,
        upstream: &Upstream,
        op: WriteOp,
        request: &Request,
    ) -> Option<Rc<dyn Recipient>> {
        let (life, key, in_flight) =
            (op.life_of_plain_set(request)?, request.word(1), &client.in_flight);
        let route = self.routes.find(upstream.db(), key)?;
        if !PlainSet::suits(
            &self.worker,
            &self.routes,
            route,
            key,
            life,
            client.requests.arrived_at,
        ) || !upstream.can_read_through()
            || in_flight.has_reads() && in_flight.may_be_reading(key)
        {
            return None;
        }
        self.last_plain_set.take_if(|last| last.route.id != route.id);
        in_flight.writes.update(|count| count + 1);
        Some(
            self.last_plain_set
                .get_or_insert_with(|| PlainSet::new(&self.worker, client, route))
                .clone(),
        )
    }

    /// False if the command can be sent as it is.
    pub fn concerns(
        &self,
        client: &ClientConnection,
        upstream: &Upstream,
        command: Command,
        spec: Option<&Spec>,
        request: &Request,
    ) -> bool {
        command == Command::Exec
            || touches_routes(&self.routes, upstream.db(), command, spec, request)
            || client.in_flight.has_reads()
                && self.could_overtake_a_read(client, upstream.db(), command, spec, request)
                && (client.in_flight.may_reread_unrouted.get() || keys(spec, request).is_empty())
    }

    fn could_overtake_a_read(
        &self,
        client: &ClientConnection,
        db: u32,
        command: Command,
        spec: Option<&Spec>,
        request: &Request,
    ) -> bool {
        let (keys, in_flight) = (keys(spec, request), &client.in_flight);
        let is_planned = self.preparation.has_every_read() && !in_flight.may_reread_unrouted.get();
        !is_planned
            && (keys.is_empty()
                || keys
                    .iter()
                    .any(|key| in_flight.may_be_reading(&normalized(&self.routes, db, key.name)))
                || command
                    .write(request)
                    .is_some_and(|op| op.unlisted_destination(0, request).is_some()))
    }

    /// For a command inside a transaction.
    pub async fn queue(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        command: Command,
        spec: Option<&Spec>,
        request: Request,
    ) -> Step {
        let mut queued = Queued::new(command, upstream.db(), request);
        let is_routed = touches_routes(&self.routes, queued.db, command, spec, &queued.request);
        if is_routed {
            self.restate(&mut queued, spec);
            if let Some(ttl) = TtlRead::of(&self.routes, &queued) {
                ttl.script(&self.worker, upstream, &mut queued);
            }
            let context = self.context(client, upstream);
            if let Some(write) = RowWrite::of(&self.routes, &queued)
                .filter(|_| spec.is_some_and(|it| it.accepts(&queued.request)))
                && self.may_script(&context, &write).await
            {
                let is_deleted = upstream
                    .transaction
                    .as_ref()
                    .is_some_and(|it| it.deleted.contains(&write.row.key));
                (queued.sent, queued.is_scripted) = (write.script(!is_deleted), true);
            }
            if let Some(transaction) = &mut upstream.transaction
                && command.write(&queued.request).is_some_and(|op| op.deletes(&queued.request))
            {
                transaction.deleted.extend(
                    WritePlan::of(&self.routes, &queued, spec).written.into_iter().map(|it| it.key),
                );
            }
        }
        upstream.queue(client, queued, spec, is_routed, client.replies.clone()).await
    }

    /// For a command outside one, or its `EXEC`.
    pub async fn send(
        &mut self,
        client: &mut ClientConnection,
        upstream: &mut Upstream,
        access: Option<&Arc<ReadAccess>>,
        command: Command,
        spec: Option<&Spec>,
        request: Request,
    ) -> Step {
        if client.in_flight.has_reads()
            && self.could_overtake_a_read(client, upstream.db(), command, spec, &request)
        {
            let (in_flight, _no_waiting) =
                (client.in_flight.clone(), client.in_flight.builds.forbid_waiting());
            upstream.wait_until(client, || !in_flight.has_reads()).await?;
        }
        if command == Command::Exec
            && upstream
                .transaction
                .as_ref()
                .is_some_and(|it| it.is_outdated(|it| RowWrite::of(&self.routes, it).is_some()))
        {
            return abort(
                client,
                upstream,
                "the routes were reloaded while it was open; try again",
            )
            .await;
        }
        let (context, mut own) =
            (self.context(client, upstream), Queued::new(command, upstream.db(), request));
        let (commands, is_followed) =
            (self.commands_run_by(&own, upstream), !client.requests.look_ahead().is_empty());
        let field = RowWrite::of(&self.routes, &own).filter(|_| upstream.can_read_through());
        // A write to a field that comes alone loads its row only if it finds none.
        let is_own = self.worker.worker_cache.write_checker.is_own(&upstream.profile().credentials);
        let is_plain = |it: &RowWrite| {
            is_own && !it.row.route.config.kind.serving().strict && !upstream.holds_state()
        };
        let needs_nothing = commands.is_empty() || field.as_ref().is_some_and(is_plain);
        if self.preparation.is_over() && (is_followed || !needs_nothing) {
            match Preparation::new(&context, &self.routes, client, upstream, command, &commands)
                .await
            {
                Ok(preparation) => self.preparation = preparation,
                Err(halt) => return upstream.halt(command, halt),
            }
        }
        let mut plan = self.plan(&commands);
        if !plan.aliases.is_empty() {
            upstream.drain(client).await?;
            if let Err(failure) = remove_aliases(&context, &plan.aliases).await {
                return upstream.refuse(command, &failure);
            }
        }
        self.restate(&mut own, spec);
        let is_from_reader =
            plan.built.iter().any(|(it, ..)| client.in_flight.builds.owes(&it.key, Instant::now()));
        for (RoutedKey { key, .. }, effect, _) in &plan.built {
            client.in_flight.builds.note_write(key, *effect, Instant::now());
        }
        let (mut turn, preloads) =
            (self.preparation.take_turn(), self.preparation.preloads.clone().unwrap_or_default());
        let row = turn.stored.first().and_then(|row| preloads.get(row));
        let (has_row, has_none) = (
            row.is_some_and(|it| it.is_in_redis),
            row.is_some_and(|it| matches!(it.reply, Some(ReadReply::Nil))),
        );
        let amendments = match field {
            _ if command == Command::Exec => match turn.failure(&preloads) {
                Some(why) => {
                    return abort(client, upstream, &format!("a key could not be loaded: {why}"))
                        .await;
                }
                None => Amendments::of_transaction(&self.routes, &commands, turn.reads, preloads),
            },
            Some(write)
                if (has_row || has_none || upstream.holds_state())
                    && self.may_script(&context, &write).await =>
            {
                (own.sent, plan.partial) = (write.script(!has_none), Vec::new());
                Amendments::One(Amendment::Field(write), preloads)
            }
            Some(write) if !upstream.holds_state() => {
                upstream.drain(client).await?;
                if let Some(reply) = write.run(&context).await {
                    upstream.note_write_elsewhere();
                    plan.partial.clear();
                    let tag = client.replies.reserve(own.request.frame().len());
                    PendingWrite::new(&context, command, plan, Amendments::None).deliver(
                        tag,
                        own.request,
                        reply,
                    );
                    return Ok(());
                }
                Amendments::None
            }
            _ if let Some(ttl) = TtlRead::of(&self.routes, &own) => Amendments::One(
                Amendment::Ttl(ttl.script(&self.worker, upstream, &mut own)),
                preloads,
            ),
            _ => match turn.reads.pop() {
                Some((_, read)) => Amendments::One(Amendment::Read(read), preloads),
                None => access
                    .and_then(|it| {
                        self.script_fill(upstream, it, &mut own, &mut plan, is_from_reader)
                    })
                    .unwrap_or_default(),
            },
        };
        let (specs, to) =
            (self.worker.commands(), PendingWrite::new(&context, command, plan, amendments));
        upstream.send_command(client, command, specs.find(&own.sent), to, own.sent).await
    }

    /// Puts the script that guards a fill in its place, where that can be done.
    fn script_fill(
        &mut self,
        upstream: &Upstream,
        access: &Arc<ReadAccess>,
        own: &mut Queued,
        plan: &mut WritePlan,
        is_from_reader: bool,
    ) -> Option<Amendments> {
        let op = FillBatch::command(&self.worker, &self.routes, own.db, own.command, &own.request)
            .filter(|op| {
                FillBatch::can_use_clients_connection(&self.worker, upstream, *op, &own.request)
            })?;
        let (routed, ..) = plan.built.pop()?;

        let is_first = !std::mem::replace(&mut self.preparation.has_sent_fill_script, true);
        let (script, fill) = self.worker.worker_cache.fill_guard.request(
            routed,
            op.writes(&own.sent),
            is_from_reader,
            is_first,
        );
        Some(Amendments::Fill(
            Box::new(fill),
            op,
            std::mem::replace(&mut own.sent, script),
            access.clone(),
        ))
    }

    /// A row that is watched is stored first, so that Redis itself sees every write to it.
    pub async fn prepare_watch(
        &mut self,
        client: &mut ClientConnection,
        upstream: &Upstream,
        request: &Request,
    ) -> Step {
        request
            .words()
            .skip(1)
            .for_each(|key| client.in_flight.watch(&normalized(&self.routes, upstream.db(), key)));
        let key = |name| {
            Some(stored_key(&self.routes, self.routes.find(upstream.db(), name)?, name))
                .filter(is_row)
        };
        let rows: Vec<_> = request
            .words()
            .skip(1)
            .filter_map(key)
            .map(|routed| Wanted { routed, must_be_stored: false })
            .collect();
        if !rows.is_empty() {
            upstream.drain(client).await?;
            let strict: Vec<_> = rows
                .iter()
                .map(|it| it.routed.route.clone())
                .filter(|it| it.config.kind.serving().strict)
                .collect();
            Preloads::load(&self.context(client, upstream), rows.iter(), &strict, false).await;
        }
        Ok(())
    }

    /// Gives what to send into a tunnel, where no reply is read. Nothing if Redis is down.
    pub async fn prepare_for_tunnel(
        &mut self,
        client: &ClientConnection,
        upstream: &Upstream,
        request: Request,
    ) -> Option<Request> {
        let (mut own, specs) =
            (Queued::new(Command::parse(&request), upstream.db(), request), self.worker.commands());
        let plan = self.plan(&self.commands_run_by(&own, upstream));
        revoke_leases(&self.worker, &plan.leased).await.ok()?;
        remove_aliases(&self.context(client, upstream), &plan.aliases).await.ok()?;
        let spec = specs.find(&own.request);
        self.restate(&mut own, spec);
        Some(own.sent)
    }

    /// Those that touch routes: the request itself, or the transaction that it ends.
    fn commands_run_by(&self, own: &Queued, upstream: &Upstream) -> Vec<Queued> {
        let (specs, ended) = (
            self.worker.commands(),
            upstream
                .transaction
                .as_ref()
                .filter(|_| own.command == Command::Exec && upstream.is_in_transaction()),
        );
        let is_routed = |it: &&Queued| {
            touches_routes(&self.routes, it.db, it.command, specs.find(&it.request), &it.request)
        };
        ended
            .map_or(std::slice::from_ref(own), |it| &it.queued)
            .iter()
            .filter(is_routed)
            .cloned()
            .collect()
    }

    fn plan(&self, commands: &[Queued]) -> WritePlan {
        let (mut plan, specs) = (WritePlan::default(), self.worker.commands());
        commands
            .iter()
            .for_each(|it| plan.absorb(WritePlan::of(&self.routes, it, specs.find(&it.request))));
        plan
    }

    /// Respells its keys, and spreads its TTL.
    fn restate(&self, Queued { command, db, request, sent, .. }: &mut Queued, spec: Option<&Spec>) {
        *sent = as_stored(&self.routes, *db, spec, request);
        if let Some(op) = command.write(request)
            && let Some(jitter) = op
                .keys(request)
                .next()
                .and_then(|key| self.routes.find(*db, key)?.config.kind.serving().jitter_writes)
        {
            op.add_jitter(sent, jitter);
        }
    }

    fn context(&mut self, client: &ClientConnection, upstream: &Upstream) -> Rc<ClientContext> {
        if self.context.take_if(|(version, _)| *version != upstream.profile_version()).is_some() {
            self.may_script.clear();
        }
        let new = || {
            (
                upstream.profile_version(),
                Rc::new(ClientContext::new(&self.worker, client, upstream.profile())),
            )
        };
        self.context.get_or_insert_with(new).1.clone()
    }

    async fn may_script(&mut self, client: &ClientContext, write: &RowWrite) -> bool {
        if let Some(known) = self.may_script.get(&write.row.route.id) {
            return *known;
        }
        let is_allowed = write.is_allowed(client, write.script(true)).await;
        *self.may_script.entry(write.row.route.id).or_insert(is_allowed)
    }
}

/// The write goes to the stored spelling, and a value under the client's own would hide it.
async fn remove_aliases(client: &ClientContext, aliases: &[RoutedKey]) -> Result<(), Failure> {
    let unlink = async |it: &RoutedKey| {
        client
            .redis
            .in_db(it.route.config.db)
            .raw(Some(&it.key), Request::new(&[b"UNLINK", &it.key[..]]))
            .await
    };
    for together in aliases.chunks(CALLS_AT_ONCE) {
        try_join_all(together.iter().map(unlink)).await?;
    }
    Ok(())
}

async fn abort(client: &mut ClientConnection, upstream: &mut Upstream, why: &str) -> Step {
    upstream.discard_unseen(client).await?;
    client.replies.say(discarded(why));
    Ok(())
}
