//! Transactions on Cluster. Their node is not known at `MULTI`, so they are kept until `EXEC`.
//!
//! Invariant: a transaction runs whole on one node or not at all. It is sent again only after a
//! redirect, which means that it did not run; a `WATCH` that cannot follow counts as broken.

use std::rc::Rc;

use bytes::Bytes;

use super::relay::Relay;
use super::routing::{refusal, slots, spans_nodes};
use crate::proxy::session::{Closed, Session, Step};
use crate::proxy::verb::Verb;
use crate::redis::{Failure, Link, Recipient, Redirect, Reply, Spec, Ticket};
use crate::resp::{self, Protocol, Request};

const OK: &[u8] = b"+OK\r\n";
pub(super) const CROSSSLOT: &[u8] = b"-CROSSSLOT Keys in request don't hash to the same slot\r\n";
const ABORTED: &[u8] = b"-EXECABORT Transaction discarded because of previous errors.\r\n";

#[derive(Default)]
pub struct Transaction {
    queued: Vec<Request>,
    bytes: usize,
    slot: Option<u16>,
    is_spoilt: bool,
}

impl Session {
    pub fn spoil_transaction(&mut self, error: Bytes) -> Step {
        if let Some(transaction) = &mut self.cluster.as_mut().ok_or(Closed)?.transaction {
            *transaction = Transaction { is_spoilt: true, ..Transaction::default() };
        }
        self.replies.say(error);
        Ok(())
    }

    pub(super) async fn transact(
        &mut self,
        verb: Verb,
        spec: Option<&Spec>,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let is_open = self.is_in_transaction();
        if is_open && !matches!(verb, Verb::Multi | Verb::Exec | Verb::Discard | Verb::Watch) {
            return self.queue(verb, spec, request).await;
        }
        self.drain().await?;
        let (cluster, protocol) = (self.cluster.as_mut().ok_or(Closed)?, self.profile.protocol);
        let say = |frame: &'static [u8]| Ok(Bytes::from_static(frame));
        let reply = match (verb, is_open) {
            (Verb::Multi, true) => say(b"-ERR MULTI calls can not be nested\r\n"),
            (Verb::Watch, true) => say(b"-ERR WATCH inside MULTI is not allowed\r\n"),
            (Verb::Exec, _) if request.word_count() > 1 => {
                cluster.reset();
                say(b"-EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command\r\n")
            }
            (Verb::Exec, false) => say(b"-ERR EXEC without MULTI\r\n"),
            (Verb::Discard, false) => say(b"-ERR DISCARD without MULTI\r\n"),
            (Verb::Multi, false) => {
                cluster.transaction = Some(Transaction {
                    slot: cluster.watch.as_ref().map(|(_, slot)| *slot),
                    ..Transaction::default()
                });
                say(OK)
            }
            (Verb::Watch, false) => {
                match (slots(verb, spec, &request).first().copied(), &cluster.watch) {
                    (Some(slot), Some((link, watched))) if slot == *watched => {
                        link.call(request.clone()).await.map(super::without_redirect)
                    }
                    (Some(slot), None) => {
                        run(&cluster.relay, Some(slot), std::slice::from_ref(&request)).await.map(
                            |(link, reply)| {
                                cluster.watch = (reply == OK).then_some((link, slot));
                                reply
                            },
                        )
                    }
                    _ => say(CROSSSLOT),
                }
            }
            _ => {
                let (transaction, watch) =
                    (cluster.transaction.take(), cluster.watch.take().map(|(link, _)| link));
                let reply = match transaction.filter(|_| verb == Verb::Exec) {
                    Some(transaction) if transaction.is_spoilt => say(ABORTED),
                    Some(transaction) => {
                        execute(&cluster.relay, transaction, watch.as_deref(), protocol).await
                    }
                    None => say(OK),
                };
                let has_run =
                    reply.as_ref().is_ok_and(|frame| matches!(frame[..], [b'*', b'0'..=b'9', ..]));
                // Closing the connection ends the watch of a user who may not `UNWATCH`.
                if let Some(link) = watch.filter(|_| !has_run)
                    && !link.call(Request::new(&["UNWATCH"])).await.is_ok_and(|frame| frame == OK)
                {
                    cluster.reset();
                }
                reply
            }
        };
        Ticket { to, tag: self.replies.reserve(0), request, patient: false }.answer(reply);
        Ok(())
    }

    async fn queue(&mut self, verb: Verb, spec: Option<&Spec>, request: Request) -> Step {
        if let Some(refusal) = refusal(verb, &request) {
            return self.spoil_transaction(refusal);
        }
        if spans_nodes(spec, &request) {
            return self.spoil_transaction(resp::error("ERR", "this command spans the cluster, and a transaction runs on one node; send it by itself"));
        }
        if !spec.map_or(self.worker.commands().is_empty(), |spec| spec.accepts(&request)) {
            let name = request.word(0).escape_ascii().take(64).map(char::from).collect::<String>();
            return self.spoil_transaction(resp::error(
                "ERR",
                format_args!("unknown command, or wrong number of arguments, for '{name}'"),
            ));
        }
        let most = self.worker.config.limits.max_request_size;
        let transaction =
            self.cluster.as_mut().and_then(|cluster| cluster.transaction.as_mut()).ok_or(Closed)?;
        if slots(verb, spec, &request)
            .into_iter()
            .any(|slot| *transaction.slot.get_or_insert(slot) != slot)
        {
            return self.spoil_transaction(Bytes::from_static(CROSSSLOT));
        }
        transaction.bytes += request.frame().len() + size_of::<Request>();
        if transaction.bytes > most {
            return self.spoil_transaction(resp::error(
                "ERR",
                "the transaction is larger than max_request_size",
            ));
        }
        transaction.queued.push(request);
        self.replies.say(Bytes::from_static(b"+QUEUED\r\n"));
        Ok(())
    }
}

async fn execute(
    relay: &Relay,
    Transaction { queued, slot, .. }: Transaction,
    watch: Option<&Link>,
    protocol: Protocol,
) -> Reply {
    let [multi, exec] = ["MULTI", "EXEC"].map(|name| [Request::new(&[name])]);
    let requests = [&multi[..], &queued, &exec].concat();
    let Some(link) = watch else {
        return run(relay, slot, &requests).await.map(|(_, reply)| reply);
    };
    let broken =
        Bytes::from_static(if protocol == Protocol::Resp3 { b"_\r\n" } else { b"*-1\r\n" });
    // After another login, the watching connection would run it as the wrong user.
    if link.is_closed() || *link.profile() != *relay.profile.borrow() {
        return Ok(broken);
    }
    Ok(attempt(relay, link, &requests).await?.unwrap_or(broken))
}

/// Sends `requests` together on the client's own connection to `slot`, wherever that has gone.
async fn run(
    relay: &Relay,
    slot: Option<u16>,
    requests: &[Request],
) -> Result<(Rc<Link>, Bytes), Failure> {
    let mut redirect = None;
    for _ in 0..Redirect::LIMIT {
        let link = match redirect.take() {
            Some(Redirect::To { node, asking }) => {
                let link = relay.link(&node, true)?;
                drop(asking.then(|| link.call(Request::new(&["ASKING"]))));
                link
            }
            later => {
                if later.is_some() {
                    tokio::time::sleep(Redirect::PAUSE).await;
                }
                relay.link(relay.topology.map().node(slot)?, true)?
            }
        };
        match attempt(relay, &link, requests).await? {
            Ok(reply) => return Ok((link, reply)),
            Err(next) => redirect = Some(next),
        }
    }
    Err(Redirect::exhausted())
}

/// The last reply, or the first redirect.
async fn attempt(
    relay: &Relay,
    link: &Link,
    requests: &[Request],
) -> Result<Result<Bytes, Redirect>, Failure> {
    let mut requests = requests.iter().cloned().peekable();
    // Behind a refused MULTI, each command would run by itself.
    if let Some(multi) = requests.next_if(|request| Verb::of(request) == Verb::Multi) {
        let reply = link.call(multi).await?;
        if resp::is_error(&reply) {
            let why = format!("the transaction was discarded: {}", resp::error_text(&reply));
            return Ok(Ok(resp::error("EXECABORT", why)));
        }
    }
    let calls: Vec<_> = requests.map(|request| link.call(request)).collect();
    let mut replies = Vec::with_capacity(calls.len());
    for call in calls {
        replies.push(call.await?);
    }
    Ok(match replies.iter().find_map(|reply| Redirect::parse(reply, &relay.topology)) {
        Some(redirect) => Err(redirect),
        None => Ok(replies.pop().unwrap_or_default()),
    })
}
