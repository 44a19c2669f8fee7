//! A read that later commands do not wait for: one in a transaction, or ahead of a write in a pipeline.
//!
//! Invariant: its reply shows the commands before it, and none of those after it.

use bytes::Bytes;

use super::pending_read::ClientContext;
use super::preloads::{Preload, Preloads};
use crate::cache::{Behind, Miss, MissedRequest, RoutedKey};
use crate::config::ValueType;
use crate::proxy::command::ReadOp;
use crate::resp::{self, Request, Value};

pub struct BatchedRead {
    pub op: ReadOp,
    pub request: Request,
    pub keys: Vec<ReadKey>,
}

pub struct ReadKey {
    /// Among the command's keys.
    pub place: usize,
    pub routed: RoutedKey,
    pub earlier: Earlier,
}

/// What the commands ahead of a read, in its transaction or pipeline, do to its key.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Earlier {
    #[default]
    Nothing,
    Write,
    Delete,
}

impl BatchedRead {
    /// After a write, a string is either there or has to be loaded afresh.
    pub fn needs_preload(&self, ReadKey { routed, earlier, .. }: &ReadKey) -> bool {
        *earlier == Earlier::Nothing
            || self.op == ReadOp::Exists
            || *earlier == Earlier::Write
                && routed.route.config.kind.loading().value_type == ValueType::Hash
    }

    /// Puts snowshed's answers in place of Redis's misses, and adds their keys to `made`.
    pub async fn amend(
        &self,
        client: &ClientContext,
        preloads: &Preloads,
        reply: Bytes,
        made: &mut Vec<RoutedKey>,
    ) -> Bytes {
        let names: Vec<_> = self.op.keys(&self.request).collect();
        let count = names.len();
        // Redis tracks the stored spelling, which the client would not know for its own.
        let as_named = |it: &ReadKey| RoutedKey {
            route: it.routed.route.clone(),
            key: self.request.frame().slice_ref(names[it.place]),
        };
        made.extend(self.keys.iter().filter(|it| it.routed.key != names[it.place]).map(as_named));
        if self.op == ReadOp::Exists && count > 1 {
            return self.amend_sum(client, preloads, reply, made);
        }
        let mut parts: Vec<_> = match self.op.split(&reply) {
            Some(parts) => parts.map(|part| reply.slice_ref(part)).collect(),
            None if reply.starts_with(b":") => vec![reply.clone()],
            None => return reply.clone(),
        };
        let request = MissedRequest::new(&client.in_flight.builds, &|| Behind::OtherWork);
        for ReadKey { place, routed, earlier } in &self.keys {
            let (Some(part), RoutedKey { route, key }) = (parts.get_mut(*place), routed) else {
                continue;
            };
            let (is_hit, is_trusted) =
                (self.op.is_hit(part), preloads.trusts_redis(client, routed));
            // Its reply can look like a miss though the row is there.
            let is_written_row = route.config.kind.loading().value_type == ValueType::Hash
                && *earlier == Earlier::Write
                && preloads.get(routed).is_some_and(|it| it.is_in_redis);
            let is_repeated = is_written_row && preloads.has_repeat.get();
            if is_hit && !route.owns(key)
                || is_trusted && (is_hit || is_written_row && !is_repeated)
            {
                continue;
            }
            // A string that has gone since was removed on purpose. A hash may only lack the field.
            let still_holds = |it: &Preload| match is_trusted {
                true => {
                    !it.is_in_redis || route.config.kind.loading().value_type == ValueType::Hash
                }
                false => !it.was_trusted,
            };
            let found = match preloads.get(routed) {
                _ if is_trusted && is_repeated => {
                    let _turn = client.in_flight.repeats.lock().await;
                    preloads.read_through(client, routed, Miss::Fill, &request).await
                }
                Some(it @ Preload { reply: Some(reply), .. })
                    if *earlier == Earlier::Nothing && still_holds(it) =>
                {
                    reply.clone()
                }
                _ => preloads.read_through(client, routed, Miss::Bypass, &request).await,
            };
            *part = self.op.encode(&self.request, found, client.redis.profile().protocol);
            made.push(routed.clone());
        }
        self.op.join(&parts)
    }

    /// `EXISTS` does not say which keys it found, so the preloads must.
    fn amend_sum(
        &self,
        client: &ClientContext,
        preloads: &Preloads,
        reply: Bytes,
        made: &mut Vec<RoutedKey>,
    ) -> Bytes {
        let Value::Integer(mut sum) = Value::decode(&reply) else { return reply };
        let (mut least, mut most) = (0, self.op.keys(&self.request).count() as i64);
        for ReadKey { routed, earlier, .. } in &self.keys {
            let Some(it) = preloads.get(routed) else { continue };
            let was_counted = it.is_in_redis && *earlier != Earlier::Delete;
            let is_known = *earlier != Earlier::Write || !preloads.trusts_redis(client, routed);
            least += i64::from(it.has_value);
            if is_known {
                sum += i64::from(it.has_value) - i64::from(was_counted);
                most -= i64::from(!it.has_value && !it.was_trusted);
            }
            made.extend((!was_counted).then(|| routed.clone()));
        }
        resp::number(sum.max(least).min(most))
    }
}
