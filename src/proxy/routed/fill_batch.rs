//! Carries out a run of one client's fills on snowshed's identity, or in memory if Redis is down.
//!
//! Invariant: nothing is stored unless Redis says that the client may store it, or is down and last
//! said that the client may write the whole route. Each key's writes keep their order, and none
//! is sent twice. Without Redis, only a fill that answers this sidecar's own nil is acknowledged,
//! as no other write can be lost without harm.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use smallvec::SmallVec;

use crate::cache::{
    Effect, LocalValue, OwedBuilds, ReadAccess, RouteTable, RoutedKey, UNVOUCHED_LIFE, Write,
};
use crate::proxy::command::{Command, WriteOp};
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::redis::{CALLS_AT_ONCE, Failure, LARGEST_SHARED, Profile};
use crate::resp::{self, Protocol, Request, Value};

pub struct FillBatch<'a> {
    worker: &'a Worker,
    routes: &'a RouteTable,
    profile: &'a Profile,
    access: &'a ReadAccess,
    commands: Vec<WriteOp>,
    /// The TTL that each gives, if that is a span.
    spans: Vec<Option<Duration>>,
    keys: Vec<KeyWrites>,
    places: HashMap<Bytes, usize, foldhash::fast::RandomState>,
}

struct KeyWrites {
    key: RoutedKey,
    writes: SmallVec<[Write; 1]>,
    /// The request of each.
    requests: SmallVec<[usize; 2]>,
    needs_no_redis: bool,
}

/// The replies to one request's writes.
type Parts = SmallVec<[Value; 1]>;

/// Why a key's writes were not made.
enum Obstacle {
    Outage,
    /// The client must send them itself, and Redis will say whether it may.
    Unproven,
}

impl<'a> FillBatch<'a> {
    pub fn new(
        worker: &'a Worker,
        routes: &'a RouteTable,
        profile: &'a Profile,
        access: &'a ReadAccess,
    ) -> Self {
        let (commands, spans, keys, places) = Default::default();
        Self { worker, routes, profile, access, commands, spans, keys, places }
    }

    /// How the request is a fill, if it is one and all of its keys are guarded.
    pub fn command(
        worker: &Worker,
        routes: &RouteTable,
        db: u32,
        command: Command,
        request: &Request,
    ) -> Option<WriteOp> {
        let Command::Write(op) = command else { return None };
        // An older Redis must be left to refuse a command that it does not have.
        if !op.is_fill(request) || op.is_new() && worker.commands().find(request).is_none() {
            return None;
        }
        let is_guarded = |key| {
            routes
                .find(db, key)
                .is_some_and(|route| route.config.kind.is_guarded() && route.owns(key))
        };
        op.keys(request).all(is_guarded).then_some(op)
    }

    /// Whether its script can take its place among the client's other commands, with no waiting.
    pub fn can_use_clients_connection(
        worker: &Worker,
        upstream: &Upstream,
        op: WriteOp,
        request: &Request,
    ) -> bool {
        worker.worker_cache.write_checker.is_own(&upstream.profile().credentials)
            && upstream.cluster.is_none()
            && upstream.can_read_through()
            && op.keys(request).nth(1).is_none()
            && request.frame().len() < LARGEST_SHARED / 2
            && worker.topology.check().is_ok()
    }

    pub fn add(&mut self, command: WriteOp, mut request: Request) {
        let find = |key: &[u8]| self.routes.find(self.profile.db, key);
        let jitter = command
            .keys(&request)
            .next()
            .and_then(|key| find(key)?.config.kind.serving().jitter_writes);
        jitter.inspect(|jitter| command.add_jitter(&mut request, *jitter));
        self.spans.push(command.span(&request));
        for write in command.writes(&request) {
            let Some(route) = find(&write.words[1]) else { continue };
            let place = *self.places.entry(write.words[1].clone()).or_insert(self.keys.len());
            if place == self.keys.len() {
                let key = Bytes::copy_from_slice(&write.words[1]);
                let key = RoutedKey { route: route.clone(), key };
                let (writes, requests) = Default::default();
                self.keys.push(KeyWrites { key, writes, requests, needs_no_redis: true });
            }
            let of_key = &mut self.keys[place];
            of_key.writes.push(write);
            of_key.requests.push(self.commands.len());
            of_key.needs_no_redis &= command.needs_no_redis(&request);
        }
        self.commands.push(command);
    }

    /// Gives each request's reply. None for one that the client must send itself.
    pub async fn run(self, builds: &OwedBuilds) -> Vec<Option<Bytes>> {
        let mut permissions = Vec::with_capacity(self.keys.len());
        for together in self.keys.chunks(CALLS_AT_ONCE) {
            permissions.extend(join_all(together.iter().map(|it| self.check(it))).await);
        }
        let is_barred = |(key, permission): (&KeyWrites, &Result<(), Obstacle>)| match permission {
            Ok(()) => false,
            Err(Obstacle::Outage) => !self.may_do_without_redis(key),
            Err(Obstacle::Unproven) => true,
        };
        if self.keys.iter().zip(&permissions).any(is_barred) {
            return vec![None; self.commands.len()];
        }
        let mut parts = vec![Some(Parts::new()); self.commands.len()];
        let all: Vec<_> = self.keys.iter().zip(permissions).collect();
        for together in all.chunks(CALLS_AT_ONCE) {
            let stores =
                together.iter().map(|(key, checked)| self.store(key, checked.is_ok(), builds));
            for ((of_key, _), replies) in together.iter().zip(join_all(stores).await) {
                for (at, (write, request)) in of_key.writes.iter().zip(&of_key.requests).enumerate()
                {
                    match (&mut parts[*request], replies.as_ref().and_then(|all| all.get(at))) {
                        (Some(parts), Some(reply)) => parts.push(reply.clone()),
                        (parts, _) => *parts = None,
                    }
                    builds.note_write(&of_key.key.key, write.effect, Instant::now());
                }
            }
        }
        let reply = |(command, parts): (&WriteOp, Option<Parts>)| {
            Some(command.reply(&parts?, self.profile.protocol))
        };
        self.commands.iter().zip(parts).map(reply).collect()
    }

    async fn check(&self, of_key: &KeyWrites) -> Result<(), Obstacle> {
        let checker = &self.worker.worker_cache.write_checker;
        if checker.is_own(&self.profile.credentials) {
            return Ok(());
        }
        let allows = |(write, request): (&Write, &usize)| {
            let request = self.commands[*request].without_value(write);
            checker.allows(self.profile, &of_key.key.key, request)
        };
        let answers = join_all(of_key.writes.iter().zip(&of_key.requests).map(allows)).await;
        answers.into_iter().try_for_each(|answer| match answer {
            Ok(true) => Ok(()),
            Err(failure) if failure.is_unavailable() => Err(Obstacle::Outage),
            Ok(false) | Err(_) => {
                self.access.proof(of_key.key.route.id).may_write.store(false, SeqCst);
                Err(Obstacle::Unproven)
            }
        })
    }

    async fn store(
        &self,
        of_key: &KeyWrites,
        is_checked: bool,
        builds: &OwedBuilds,
    ) -> Option<Vec<Value>> {
        if !is_checked {
            return self.store_in_memory(of_key);
        }
        let (Worker { worker_cache, cache, .. }, routed) = (self.worker, &of_key.key);
        let stored = worker_cache.fill_guard.store(
            routed,
            &of_key.writes,
            builds.owes(&routed.key, Instant::now()),
        );
        let replies = match stored.await {
            Ok(replies) => replies,
            Err(failure) if failure.is_unavailable() => {
                let may_have_run = failure.is_outage() && !matches!(failure, Failure::Down(_));
                let failed =
                    || vec![error(&Failure::Lost(failure.to_string().into())); of_key.writes.len()];
                let kept = self.may_do_without_redis(of_key).then(|| self.store_in_memory(of_key));
                return kept.flatten().or_else(|| may_have_run.then(failed));
            }
            Err(failure) => {
                cache.report_refusal(&failure);
                Box::pin(self.store_as_client(of_key)).await
            }
        };
        self.worker.note_written(&routed.route, &routed.key);
        Some(replies)
    }

    /// Redis has refused snowshed's script, and other keys' writes may have been made.
    async fn store_as_client(&self, of_key: &KeyWrites) -> Vec<Value> {
        let profile = Profile { protocol: Protocol::default(), ..self.profile.clone() };
        let (redis, mut replies, mut made) =
            (self.worker.redis.with_profile(profile), Vec::new(), Vec::new());
        for write in &of_key.writes {
            let reply =
                redis.call(&write.words.iter().map(|word| &word[..]).collect::<Vec<_>>()).await;
            if !matches!(reply, Err(Failure::Error(_))) {
                made.push((of_key.key.clone(), write.effect));
            }
            replies.push(reply.unwrap_or_else(|failure| error(&failure)));
        }
        self.worker.worker_cache.fill_guard.follow_up(&made).await;
        replies
    }

    fn may_do_without_redis(&self, of_key: &KeyWrites) -> bool {
        let proof = self.access.proof(of_key.key.route.id);
        let is_own = self.worker.worker_cache.write_checker.is_own(&self.profile.credentials);
        of_key.needs_no_redis && proof.was_allowed() && (is_own || proof.may_write.load(SeqCst))
    }

    fn store_in_memory(&self, of_key: &KeyWrites) -> Option<Vec<Value>> {
        let (RoutedKey { route, key }, now) = (&of_key.key, Instant::now());
        let (cache, mut replies) = (&self.worker.cache, Vec::new());
        let mut has_value =
            matches!(cache.local.fresh(route, key, now), Some(LocalValue::Unfilled(_)));
        let mut fills = of_key.writes.iter().filter(|write| write.effect.is_fill());
        let answers_misses = of_key.writes[0].effect.is_fill()
            && fills.all(|_| route.builds.note_fill(key, now).is_some());
        // Redis may hold an older value, which the reader was not given.
        let replaces = of_key.writes.iter().any(|write| write.effect == Effect::Set);
        if !answers_misses || replaces && !cache.owed_deletes.add(&of_key.key) {
            return None;
        }
        for (write, request) in of_key.writes.iter().zip(&of_key.requests) {
            let command = self.commands[*request];
            replies.push(command.reply_without_redis(has_value));
            if write.effect == Effect::Expire || write.effect == Effect::Add && has_value {
                continue;
            }
            cache.local.forget(route, key);
            has_value = true;
            if let Some(value) =
                command.value(write).filter(|_| !route.config.kind.serving().strict)
            {
                let life =
                    self.spans[*request].map_or(UNVOUCHED_LIFE, |ttl| ttl.min(UNVOUCHED_LIFE));
                let (reservation, value) = (cache.local.reserve(route, key, now), value[..].into());
                cache.local.store(route, key, reservation, LocalValue::Unfilled(value), life, now);
            }
        }
        Some(replies)
    }
}

fn error(failure: &Failure) -> Value {
    Value::Error(resp::error_text(&failure.reply()))
}
