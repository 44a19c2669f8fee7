//! Other commands that touch routed keys: they wait for the client's earlier loads, and a write
//! first takes the lease from any SQL load that is under way.
//!
//! Invariant: the lease goes before the write, on snowshed's identity and connection, so nothing
//! is ever added to a client's transaction.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::future::try_join_all;
use smallvec::SmallVec;

use super::destination::unlisted_destination;
use super::field_writes::{FieldWrites, is_field_write};
use super::fill_command::FillCommand;
use super::forwarded_read::ForwardedRead;
use super::jitter::add_jitter;
use super::pending_write::{PendingWrite, Touched};
use super::plain_set::PlainSet;
use super::respelling::respelt;
use crate::cache::{Effect, RouteTable, RoutedKey};
use crate::config::ValueType;
use crate::proxy::client::connection::{ClientConnection, Closed};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::verb::Verb;
use crate::proxy::worker::Worker;
use crate::redis::{CALLS_AT_ONCE, Failure, Key, Profile, Recipient, Reply, Spec};
use crate::resp::{self, Request};

/// The most that is remembered of one transaction's routed writes: about half a million keys.
const MAX_TRANSACTION_BYTES: usize = 64 << 20;
const KEY_OVERHEAD: usize = 112;

pub struct RoutedWrites {
    worker: Rc<Worker>,
    pub routes: Arc<RouteTable>,
    /// How many requests, the current one included, have been prepared for already.
    prepared: usize,
    /// The open transaction's routed writes, and their size.
    transaction: Option<(Touched, usize)>,
    /// How many commands it has, the current one included.
    queued: usize,
    last_plain_set: Option<Rc<PlainSet>>,
}

pub enum Prepared {
    /// With the recipient of its reply.
    Send(Rc<dyn Recipient>),
    /// It has been carried out and answered.
    Done,
}

/// Every word of an unknown command may be a key that it writes.
fn keys<'a>(spec: Option<&Spec>, request: &'a Request) -> SmallVec<[Key<'a>; 4]> {
    spec.map_or_else(
        || request.words().skip(1).map(|name| Key { name, written: true }).collect(),
        |spec| spec.keys(request),
    )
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

impl RoutedWrites {
    pub fn new(worker: &Rc<Worker>, routes: &Arc<RouteTable>) -> Self {
        Self {
            worker: worker.clone(),
            routes: routes.clone(),
            prepared: 0,
            transaction: None,
            queued: 0,
            last_plain_set: None,
        }
    }

    /// Called for each request.
    #[inline]
    pub fn advance(&mut self, verb: Verb, upstream: &Upstream) {
        self.prepared = self.prepared.saturating_sub(1);
        self.queued = match upstream.is_in_transaction() {
            // Redis refuses these two, and goes on with the transaction.
            true => self.queued + usize::from(!matches!(verb, Verb::Multi | Verb::Watch)),
            false => 0,
        };
    }

    pub fn reset(&mut self) {
        (self.prepared, self.transaction) = (0, None);
    }

    /// The recipient of its reply, if it is a `SET` that can be sent as it is.
    #[inline]
    pub fn plain_set(
        &mut self,
        client: &ClientConnection,
        upstream: &Upstream,
        request: &Request,
    ) -> Option<Rc<dyn Recipient>> {
        let (least_life, in_flight) =
            (self.worker.own.filler.life_beyond_leases(), &client.in_flight);
        let route = PlainSet::route_of(&self.routes, upstream.db(), request, least_life)?;
        if !upstream.reads_get_values()
            || in_flight.has_reads() && in_flight.may_be_reading(request.word(1))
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

    pub fn touches_routes(
        &self,
        client: &ClientConnection,
        upstream: &Upstream,
        verb: Verb,
        spec: Option<&Spec>,
        request: &Request,
    ) -> bool {
        let (keys, router) = (keys(spec, request), &self.routes);
        let sees_everything = keys.is_empty() && client.in_flight.has_reads();
        sees_everything
            || matches!(verb, Verb::Exec | Verb::Discard | Verb::Flush)
            || keys.iter().any(|key| router.find(upstream.db(), key.name).is_some())
            || unlisted_destination(upstream.db(), request)
                .is_some_and(|(db, key)| router.find(db, key).is_some())
    }

    /// Makes the command safe to send.
    pub async fn prepare(
        &mut self,
        client: &mut ClientConnection,
        upstream: &Upstream,
        verb: Verb,
        spec: Option<&Spec>,
        request: &mut Request,
    ) -> Result<Result<Prepared, Failure>, Closed> {
        let mut touched = self.touched(upstream.db(), verb, spec, request);
        if let Some(stored) = self.respelt(upstream.db(), spec, request) {
            *request = stored;
        }
        let place = self.queued.checked_sub(1).filter(|_| upstream.is_in_transaction());
        touched.reads.extend(ForwardedRead::of(&self.routes, upstream.db(), verb, request, place));
        if let Some(place) = place {
            let fills = touched.built.iter().filter(|(_, effect)| effect.is_fill());
            touched.queued_fills.extend(fills.map(|(key, _)| (place, key.clone())));
        }
        let conflicts = |keys: &[Key<'_>]| {
            keys.is_empty() || keys.iter().any(|key| client.in_flight.may_be_reading(key.name))
        };
        if client.in_flight.has_reads()
            && (conflicts(&keys(spec, request))
                || unlisted_destination(upstream.db(), request).is_some())
        {
            let (in_flight, _no_waiting) =
                (client.in_flight.clone(), client.in_flight.builds.forbid_waiting());
            upstream.wait_until(client, || !in_flight.has_reads()).await?;
        }
        if let Some(jitter) = touched.written.first().and_then(|it| it.route.config.jitter_writes) {
            add_jitter(request, jitter);
        }
        if verb == Verb::Exec || verb == Verb::Discard {
            // The application may have committed between queueing a delete and now.
            touched = self.transaction.take().filter(|_| verb == Verb::Exec).unwrap_or_default().0;
        } else if upstream.is_in_transaction() {
            let (queued, bytes) = self.transaction.get_or_insert_default();
            let read = touched.reads.iter().flat_map(|it| &it.keys).map(|(_, key)| key);
            let remembered = touched.written.iter().chain(read);
            *bytes += remembered.map(|it| it.key.len() + KEY_OVERHEAD).sum::<usize>();
            if *bytes > MAX_TRANSACTION_BYTES {
                return Ok(Err(Failure::Unfit(
                    "the transaction writes too many routed keys; split it".into(),
                )));
            }
            queued.absorb(touched);
            return Ok(Ok(Prepared::Send(client.replies.clone())));
        }
        if touched.written.is_empty() && touched.reads.is_empty() && !touched.flushes {
            return Ok(Ok(Prepared::Send(client.replies.clone())));
        }
        if !touched.aliases.is_empty() {
            upstream.drain(client).await?;
        }
        let may_write_field = !touched.partial.is_empty()
            && verb == Verb::Other
            && upstream.reads_get_values()
            && !upstream.holds_state();
        // It lands on a stored row, so it removes no lease: writers would undo each other's loads.
        if may_write_field
            && let Some(reply) = self.write_field(client, upstream, &touched, request).await?
        {
            touched.partial.clear();
            let write = Rc::new(PendingWrite::new(&self.worker, client, touched));
            write.deliver(client.replies.reserve(request.frame().len()), request.clone(), reply);
            return Ok(Ok(Prepared::Done));
        }
        if (self.prepared == 0 || verb == Verb::Exec)
            && let Err(failure) = self.prepare_pipeline(client, upstream, &touched).await
        {
            return Ok(Err(failure));
        }
        for (RoutedKey { route, key }, effect) in &touched.built {
            client.in_flight.builds.note_write(route, key, *effect, Instant::now());
        }
        Ok(Ok(Prepared::Send(Rc::new(PendingWrite::new(&self.worker, client, touched)))))
    }

    /// None if the client must send it itself.
    async fn write_field(
        &self,
        client: &mut ClientConnection,
        upstream: &Upstream,
        touched: &Touched,
        request: &Request,
    ) -> Result<Option<Reply>, Closed> {
        upstream.drain(client).await?;
        if !touched.aliases.is_empty() {
            let aliases = Touched { aliases: touched.aliases.clone(), ..Touched::default() };
            self.revoke_leases(upstream, aliases).await.ok();
        }
        let writes = FieldWrites::new(&self.worker);
        let reply = writes.run(&touched.partial[0], request, upstream.profile()).await;
        Ok(reply.inspect(|_| upstream.note_write_elsewhere()))
    }

    fn respelt(&self, db: u32, spec: Option<&Spec>, request: &Request) -> Option<Request> {
        respelt(&self.routes, db, request, spec?.keys(request).into_iter().map(|key| key.name))
    }

    fn touched(&self, db: u32, verb: Verb, spec: Option<&Spec>, request: &Request) -> Touched {
        let mut touched = Touched { flushes: verb == Verb::Flush, ..Touched::default() };
        if touched.flushes && request.word(0).eq_ignore_ascii_case(b"swapdb") {
            let databases = request.words().skip(1).take(2);
            touched
                .swapped
                .extend(databases.filter_map(|db| u32::try_from(resp::integer(db)?).ok()));
            touched.swapped.retain(|db| self.routes.iter().any(|route| route.config.db == *db));
        }
        for key in keys(spec, request).iter().filter(|key| key.written) {
            let Some(route) = self.routes.find(db, key.name) else { continue };
            let routed = |key| RoutedKey { route: route.clone(), key };
            let stored = self.routes.canonical_spelling(route, key.name);
            let alias = Bytes::copy_from_slice(key.name);
            // Under a free spelling it is never read.
            if stored.is_some() && !route.has_free_spelling() {
                touched.aliases.push(routed(alias.clone()));
            }
            touched.written.push(routed(stored.map_or(alias, Bytes::from)));
        }
        // It lands as it is sent: respelt for the source database, if at all.
        let sent = unlisted_destination(db, request).and_then(|_| self.respelt(db, spec, request));
        if let Some((db, key)) = unlisted_destination(db, sent.as_ref().unwrap_or(request))
            && let Some(route) = self.routes.find(db, key)
        {
            touched.written.push(RoutedKey { route: route.clone(), key: key.to_vec().into() });
        }
        if verb == Verb::Script || is_field_write(request) {
            let is_row = |it: &&RoutedKey| {
                it.route.config.value_type == ValueType::Hash && it.route.owns_stored(&it.key)
            };
            touched.partial = touched.written.iter().filter(is_row).cloned().collect();
        }
        let effect = match FillCommand::of(request) {
            Some(command) => command.effect,
            None if request.word(0).eq_ignore_ascii_case(b"getdel") => Effect::Delete,
            None => Effect::Other,
        };
        if effect == Effect::Delete {
            touched.deleted = touched.written.clone();
        }
        let is_built =
            |it: &&RoutedKey| !it.route.config.is_loaded_by_sql() && it.route.owns_stored(&it.key);
        touched.built =
            touched.written.iter().filter(is_built).map(|it| (it.clone(), effect)).collect();
        touched
    }

    /// One round trip serves a whole pipeline of writes.
    async fn prepare_pipeline(
        &mut self,
        client: &mut ClientConnection,
        upstream: &Upstream,
        own: &Touched,
    ) -> Result<(), Failure> {
        let is_ordinary = |request: &&Request| {
            matches!(Verb::of(request), Verb::Other | Verb::Read(_) | Verb::Ping | Verb::Script)
        };
        let behind: Vec<_> =
            client.requests.look_ahead().iter().take_while(is_ordinary).cloned().collect();
        let (commands, mut all) = (self.worker.commands(), own.clone());
        // Preparing for another spelling deletes a key, which must wait its turn.
        let behind = behind.iter().map(|request| {
            self.touched(upstream.db(), Verb::Other, commands.find(request), request)
        });
        let covered = behind
            .take_while(|touched| touched.aliases.is_empty())
            .map(|touched| all.absorb(touched))
            .count();
        match self.revoke_leases(upstream, all).await {
            Ok(()) => self.prepared = covered + 1,
            // On Cluster, the trouble may be with another write's shard.
            Err(_) if covered > 0 && upstream.cluster.is_some() => {
                self.revoke_leases(upstream, own.clone()).await?
            }
            Err(failure) => return Err(failure),
        }
        Ok(())
    }

    async fn revoke_leases(
        &self,
        upstream: &Upstream,
        Touched { mut written, aliases, .. }: Touched,
    ) -> Result<(), Failure> {
        let Worker { cache, own, redis, .. } = &*self.worker;
        // A client-loaded key keeps its lease until it has a value, or a second client would build
        // it.
        written.retain(|it| it.route.config.is_loaded_by_sql());
        match redis
            .topology
            .outlasting_stalls(async || own.invalidator.revoke_leases(&written).await)
            .await
        {
            // If Redis never lets us touch a lease, no load can have one either.
            Err(failure) if is_forbidden(&failure) => cache.report_refusal(&failure),
            Err(failure) => return Err(failure),
            Ok(()) => {}
        }
        // The write goes to the stored spelling, and a value under the client's own would hide it.
        let unlink = async |it: &RoutedKey| {
            let profile = Profile { db: it.route.config.db, ..upstream.profile().clone() };
            redis
                .with_profile(profile)
                .raw(Some(&it.key), Request::new(&[b"UNLINK", &it.key[..]]))
                .await
        };
        for together in aliases.chunks(CALLS_AT_ONCE) {
            try_join_all(together.iter().map(unlink)).await?;
        }
        Ok(())
    }
}
