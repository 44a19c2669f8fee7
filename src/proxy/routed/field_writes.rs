//! A client's write to a field of a row that is stored as a hash.
//!
//! Invariant: it lands on a whole row, or leaves nothing. It is made in snowshed's name only once
//! Redis has shown that the client may make it.

use std::rc::Rc;

use bytes::Bytes;

use crate::cache::{Detour, Miss, MissedRequest, OwedBuilds, ReadReply, RoutedKey, Waits};
use crate::proxy::verb::{NameBuffer, lowered};
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Profile, Reply, Script};
use crate::resp::{self, Request, Value};

/// Lua passes only some thousands of arguments.
const MOST_WORDS: usize = 4000;
const MOST_LOADS: usize = 8;

pub struct FieldWrites {
    worker: Rc<Worker>,
    script: Script,
}

/// Whether it makes a hash where there is none.
pub fn is_field_write(request: &Request) -> bool {
    matches!(
        lowered(request.word(0), &mut NameBuffer::default()),
        b"hset" | b"hmset" | b"hsetnx" | b"hsetex" | b"hincrby" | b"hincrbyfloat"
    )
}

impl FieldWrites {
    pub fn new(worker: &Rc<Worker>) -> Self {
        Self { worker: worker.clone(), script: Script::new(include_str!("lua/field_write.lua")) }
    }

    /// Loads the row if need be, and writes to it. None if the client must send it itself.
    pub async fn run(
        &self,
        routed: &RoutedKey,
        request: &Request,
        profile: &Profile,
    ) -> Option<Reply> {
        let (RoutedKey { route, key }, own) = (routed, &self.worker.own);
        let is_allowed = own.write_checker.is_own(&profile.credentials)
            || own.write_checker.allows(profile, key, request.clone()).await.unwrap_or(false);
        if !is_allowed || request.word_count() > MOST_WORDS {
            return None;
        }
        let (mut outcome, mut barrier) = (self.write(routed, request, b"if there").await, None);
        let Worker { feed, probe_waiter, .. } = &*self.worker;
        for attempt in 0.. {
            let Ok(Value::Nil) = outcome else { break };
            let builds = Rc::<OwedBuilds>::default();
            let missed = MissedRequest::new(&builds, &|| true, 1);
            let when: &[u8] = match own
                .read_through
                .read(
                    route,
                    key,
                    Miss::Fill,
                    || feed.heard(route, barrier),
                    &missed,
                    &mut Waits::default(),
                )
                .await
            {
                Ok(ReadReply::TryAgain(refusal)) => {
                    return Some(Ok(resp::error("TRYAGAIN", refusal)));
                }
                Ok(ReadReply::Value(_)) if attempt >= MOST_LOADS => {
                    let why = "its row changes faster than it loads, or Redis will not store it";
                    return Some(Ok(resp::error("TRYAGAIN", why)));
                }
                Ok(ReadReply::Value(_)) => b"if there",
                Err(Detour::Barrier) => {
                    barrier = Some(probe_waiter.pass(&feed.strict_reads).await);
                    continue;
                }
                _ => b"even if missing",
            };
            outcome = self.write(routed, request, when).await;
        }
        let is_sum = request.word(0).eq_ignore_ascii_case(b"hincrby");
        Some(match outcome.as_ref().map(Value::items) {
            Ok([Value::Integer(number)]) => Ok(resp::number(*number)),
            Ok([Value::Text(sum)]) if is_sum => Ok(resp::number(resp::integer(sum).unwrap_or(0))),
            Ok(_) if request.word(0).eq_ignore_ascii_case(b"hmset") => {
                Ok(Bytes::from_static(b"+OK\r\n"))
            }
            Ok(reply) => Ok(resp::bulk(reply.first().map_or(&[], Value::text))),
            // Nothing was written, and Redis has its own words for why.
            Err(Failure::Error(_)) => return None,
            Err(failure) => Err(failure.clone()),
        })
    }

    async fn write(
        &self,
        routed: &RoutedKey,
        request: &Request,
        when: &[u8],
    ) -> Result<Value, Failure> {
        let command = [when, request.word(0)].into_iter().chain(request.words().skip(2));
        let redis = self.worker.redis.in_db(routed.route.config.db);
        redis.eval(&self.script, &[&routed.key], &command.collect::<Vec<_>>()).await
    }
}
