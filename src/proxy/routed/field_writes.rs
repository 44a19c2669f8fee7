//! A client's write to a field of a row that is stored as a hash.
//!
//! Invariant: it lands on a whole row, or leaves nothing. It is made in snowshed's name only once
//! Redis has shown that the client may make it.

use bytes::Bytes;

use super::pending_read::ClientContext;
use super::preloads::Preloads;
use super::write_plan::{is_row, stored_key};
use crate::cache::Behind;
use crate::cache::{Miss, MissedRequest, ReadReply, RouteTable, RoutedKey};
use crate::proxy::command::FieldWrite;
use crate::proxy::transaction::Queued;
use crate::redis::{Profile, Reply, is_unavailable};
use crate::resp::{self, Request};

const SCRIPT: &str = include_str!("lua/field_write.lua");
/// Lua passes only some thousands of arguments.
const MOST_WORDS: usize = 4000;
const MOST_LOADS: usize = 8;

pub struct RowWrite {
    pub row: RoutedKey,
    kind: FieldWrite,
    request: Request,
}

impl RowWrite {
    pub fn of(routes: &RouteTable, Queued { command, db, request, .. }: &Queued) -> Option<Self> {
        let (kind, name) = (command.write(request)?.field_write()?, request.word(1));
        let route =
            routes.find(*db, name).filter(|_| (3..=MOST_WORDS).contains(&request.word_count()))?;
        let row = Some(stored_key(routes, route, name)).filter(is_row)?;
        let mut words: Vec<_> = request.words().collect();
        words[1] = &row.key;
        Some(Self { request: Request::new(&words), row, kind })
    }

    /// Stands for the write. If the row is missing it leaves nothing, and if that `expects_row` it
    /// gives nil.
    pub fn script(&self, expects_row: bool) -> Request {
        let when = if expects_row { "if there" } else { "even if missing" };
        let kind = match self.kind {
            FieldWrite::Plain => "plain",
            FieldWrite::Sum => "sum",
            FieldWrite::Expiring => "expiring",
        };
        let opening = [
            b"EVAL",
            SCRIPT.as_bytes(),
            b"1",
            &self.row.key,
            when.as_bytes(),
            kind.as_bytes(),
            self.request.word(0),
        ];
        Request::new(&opening.into_iter().chain(self.request.words().skip(2)).collect::<Vec<_>>())
    }

    /// The write's reply, from the script's. None if nothing was written.
    pub fn reply(&self, to_script: &Bytes) -> Option<Bytes> {
        let reply = resp::elements(to_script)?.next()?;
        let sum =
            resp::bulk_body(reply).and_then(resp::integer).filter(|_| self.kind == FieldWrite::Sum);
        Some(sum.map_or_else(|| to_script.slice_ref(reply), resp::number))
    }

    /// Whether Redis lets the client make this request about the row.
    pub async fn is_allowed(&self, client: &ClientContext, request: Request) -> bool {
        let (checker, profile) =
            (&client.worker.worker_cache.write_checker, client.redis.profile());
        checker.is_own(&profile.credentials)
            || checker.allows(profile, &self.row.key, request).await.unwrap_or(false)
    }

    /// Loads the row if need be, and writes to it. None if the client must send it itself.
    pub async fn run(&self, client: &ClientContext) -> Option<Reply> {
        self.is_allowed(client, self.request.clone()).await.then_some(())?;
        let (own, mut expects_row) = (&client.worker.redis, true);
        let (db, protocol) = (self.row.route.config.db, client.redis.profile().protocol);
        let redis = own.with_profile(Profile { db, protocol, ..own.profile().clone() });
        for _ in 0..=MOST_LOADS {
            match redis.raw(Some(&self.row.key), self.script(expects_row)).await {
                Ok(frame) if resp::is_nil(&frame) => {}
                // After an error nothing was written, and Redis has its own words for why.
                Ok(frame) if !is_unavailable(&frame) => return self.reply(&frame).map(Ok),
                outage => return Some(outage),
            }
            let request = MissedRequest::new(&client.in_flight.builds, &|| Behind::Nothing);
            match Preloads::default().read_through(client, &self.row, Miss::Fill, &request).await {
                ReadReply::TryAgain(refusal) => return Some(Ok(resp::error("TRYAGAIN", refusal))),
                // It may have come from memory, and the next load must store it.
                ReadReply::Value(_) => {
                    client.worker.cache.local.forget(&self.row.route, &self.row.key)
                }
                _ => expects_row = false,
            }
        }
        Some(Ok(resp::error(
            "TRYAGAIN",
            "its row changes faster than it loads, or Redis will not store it",
        )))
    }

    /// For a write whose script has found no row, or has failed.
    pub async fn repeat(&self, client: &ClientContext) -> Bytes {
        let reply = match self.run(client).await {
            Some(reply) => reply,
            None => {
                let reply = client
                    .redis
                    .in_db(self.row.route.config.db)
                    .raw(Some(&self.row.key), self.request.clone())
                    .await;
                if !reply.as_ref().is_ok_and(|frame| resp::is_error(frame)) {
                    client
                        .worker
                        .worker_cache
                        .invalidator
                        .invalidate(std::slice::from_ref(&self.row))
                        .await
                        .ok();
                }
                reply
            }
        };
        reply.unwrap_or_else(|failure| failure.reply())
    }
}
