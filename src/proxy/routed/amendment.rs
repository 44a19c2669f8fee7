//! Turns what Redis has said to a request into the reply that its client is owed.
//!
//! Invariant: a write that did not happen in its turn is made again, in order with any others.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;

use super::batched_read::BatchedRead;
use super::field_writes::RowWrite;
use super::fill_batch::FillBatch;
use super::pending_read::ClientContext;
use super::preloads::Preloads;
use super::ttl_read::TtlRead;
use crate::cache::{ReadAccess, RouteTable, RoutedKey, SentFill};
use crate::proxy::command::{Command, WriteOp};
use crate::proxy::transaction::Queued;
use crate::redis::{Reply, decoded};
use crate::resp::{self, Request, Value};

pub enum Amendment {
    Read(BatchedRead),
    /// Redis was sent a script in its place.
    Field(RowWrite),
    Ttl(TtlRead),
    /// Redis may have been sent a script in its place, when the key had yet to settle.
    SettledTtl,
}

#[derive(Default)]
pub enum Amendments {
    #[default]
    None,
    One(Amendment, Rc<Preloads>),
    /// For `EXEC`, each with its command's place.
    Several(Vec<(usize, Amendment)>, Rc<Preloads>),
    /// Redis was sent the script that guards it.
    Fill(Box<SentFill>, WriteOp, Request, Arc<ReadAccess>),
}

impl Amendments {
    pub fn of_transaction(
        routes: &RouteTable,
        commands: &[Queued],
        reads: Vec<(usize, BatchedRead)>,
        preloads: Rc<Preloads>,
    ) -> Self {
        let scripted = commands.iter().filter(|it| it.is_scripted);
        let fields =
            scripted.filter_map(|it| Some((it.place, Amendment::Field(RowWrite::of(routes, it)?))));
        let ttl = |it: &Queued| {
            (it.place, TtlRead::of(routes, it).map_or(Amendment::SettledTtl, Amendment::Ttl))
        };
        let mut all: Vec<_> = reads
            .into_iter()
            .map(|(place, read)| (place, Amendment::Read(read)))
            .chain(fields)
            .chain(commands.iter().filter(|it| matches!(it.command, Command::Ttl(_))).map(ttl))
            .collect();
        all.sort_by_key(|(place, _)| *place);
        if all.is_empty() { Self::None } else { Self::Several(all, preloads) }
    }

    pub async fn apply(self, client: &ClientContext, reply: Reply) -> Reply {
        let mut made = Vec::new();
        let amended = match self {
            Self::None => return reply,
            Self::Fill(sent, op, request, access) => {
                let answer = reply.clone().and_then(|frame| match resp::is_error(&frame) {
                    true => decoded(Ok(frame)),
                    false => Ok(Value::of_script(&frame)),
                });
                return match client.worker.worker_cache.fill_guard.finish(*sent, answer) {
                    Ok(replies) => Ok(op.reply(&replies, client.redis.profile().protocol)),
                    Err(failure) if failure.is_unavailable() => reply,
                    Err(failure) => repeat_fill(client, op, request, &access).await.ok_or(failure),
                };
            }
            Self::One(amendment, preloads) => {
                amendment.apply(client, &preloads, reply?, &mut made).await
            }
            Self::Several(amendments, preloads) => {
                let reply = reply?;
                let parts = resp::elements(&reply)
                    .map(|parts| parts.map(|it| reply.slice_ref(it)).collect::<Vec<_>>());
                let Some(mut parts) = parts.filter(|parts| !parts.is_empty()) else {
                    return Ok(reply);
                };
                for (place, amendment) in amendments {
                    if let Some(part) = parts.get_mut(place) {
                        *part = amendment.apply(client, &preloads, part.clone(), &mut made).await;
                    }
                }
                resp::array(&parts)
            }
        };
        Ok(client.with_invalidation(amended, made))
    }
}

impl Amendment {
    async fn apply(
        &self,
        client: &ClientContext,
        preloads: &Preloads,
        reply: Bytes,
        made: &mut Vec<RoutedKey>,
    ) -> Bytes {
        match self {
            Self::Read(read) => read.amend(client, preloads, reply, made).await,
            Self::Ttl(ttl) => ttl.amend(&client.worker, reply).await,
            Self::SettledTtl => TtlRead::unwrapped(reply),
            Self::Field(write) if let Some(reply) = write.reply(&reply) => reply,
            Self::Field(write) => {
                preloads.has_repeat.set(true);
                let _turn = client.in_flight.repeats.lock().await;
                write.repeat(client).await
            }
        }
    }
}

async fn repeat_fill(
    client: &ClientContext,
    op: WriteOp,
    request: Request,
    access: &ReadAccess,
) -> Option<Bytes> {
    let (routes, _turn) = (client.worker.cache.routes(), client.in_flight.repeats.lock().await);
    let mut batch = FillBatch::new(&client.worker, &routes, client.redis.profile(), access);
    batch.add(op, request);
    batch.run(&client.in_flight.builds).await.pop().flatten()
}
