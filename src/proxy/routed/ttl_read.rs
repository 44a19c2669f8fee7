//! `TTL` and its kin on a guarded key. A library that saw a cap would take the value for one about
//! to expire, and build it again on every read.
//!
//! Invariant: a script takes the command's place only on snowshed's own login, which may read the
//! build record. For any other, the record is read just after the command.

use std::time::Instant;

use bytes::Bytes;

use super::write_plan::stored_key;
use crate::cache::{Recency, RouteTable, RoutedKey};
use crate::proxy::command::Command;
use crate::proxy::transaction::Queued;
use crate::proxy::upstream::upstream::Upstream;
use crate::proxy::worker::Worker;
use crate::resp::{self, Value};

pub struct TtlRead {
    routed: RoutedKey,
    name: &'static str,
}

impl TtlRead {
    /// None unless the key may be capped.
    pub fn of(routes: &RouteTable, Queued { command, db, request, .. }: &Queued) -> Option<Self> {
        let Command::Ttl(name) = *command else { return None };
        let route = routes.find(*db, request.word(1)).filter(|it| it.config.kind.is_guarded())?;
        let routed = stored_key(routes, route, request.word(1));
        (route.recency(&routed.key, Instant::now()) != Recency::Settled)
            .then_some(Self { routed, name: name.into() })
    }

    /// Puts the script in the command's place, where that can be done.
    pub fn script(
        self,
        Worker { worker_cache, topology, .. }: &Worker,
        upstream: &Upstream,
        queued: &mut Queued,
    ) -> Self {
        if worker_cache.write_checker.is_own(&upstream.profile().credentials)
            && !topology.has_slots()
        {
            queued.sent = worker_cache.fill_guard.own_ttl_request(&self.routed, self.name);
        }
        self
    }

    pub async fn amend(&self, worker: &Worker, reply: Bytes) -> Bytes {
        match Value::decode(&reply) {
            Value::Integer(0..) => worker
                .worker_cache
                .fill_guard
                .own_ttl(&self.routed, self.name)
                .await
                .map_or(reply, resp::number),
            _ => Self::unwrapped(reply),
        }
    }

    /// The script's answer, or else the reply as it is.
    pub fn unwrapped(reply: Bytes) -> Bytes {
        let answer = resp::elements(&reply).and_then(|mut all| all.next());
        answer.map_or_else(|| reply.clone(), |it| reply.slice_ref(it))
    }
}
