//! One client's transactions on Cluster. Their node is not known at `MULTI`, so they are kept until
//! `EXEC`.
//!
//! Invariant: a transaction runs whole on one node or not at all. It is sent again only after a
//! redirect, which means that it did not run; a `WATCH` that cannot follow counts as broken.

use std::rc::Rc;

use bytes::Bytes;

use super::dispatcher::Dispatcher;
use super::routing::{cluster_refusal, request_slots, spans_nodes};
use super::standalone::without_redirect;
use crate::proxy::verb::Verb;
use crate::proxy::worker::Worker;
use crate::redis::{Failure, Link, Profile, Redirect, Reply, Spec};
use crate::resp::{self, Protocol, Request};

const OK: &[u8] = b"+OK\r\n";
pub const CROSSSLOT: &[u8] = b"-CROSSSLOT Keys in request don't hash to the same slot\r\n";
const ABORTED: &[u8] = b"-EXECABORT Transaction discarded because of previous errors.\r\n";

#[derive(Default)]
pub struct Transaction {
    queued: Vec<Request>,
    bytes: usize,
    slot: Option<u16>,
    is_aborted: bool,
}

/// One client's state on Cluster.
pub struct ClusterSession {
    pub dispatcher: Rc<Dispatcher>,
    transaction: Option<Transaction>,
    pub most_bytes: usize,
    /// The connection that holds the client's `WATCH`, and its slot.
    watch: Option<(Rc<Link>, u16)>,
}

impl ClusterSession {
    pub fn new(worker: &Worker) -> Self {
        Self {
            dispatcher: Dispatcher::new(&worker.topology, &worker.pool),
            transaction: None,
            most_bytes: worker.config.limits.max_request_size,
            watch: None,
        }
    }

    pub fn queued_bytes(&self) -> usize {
        self.transaction.as_ref().map_or(0, |transaction| transaction.bytes)
    }

    pub fn is_in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    pub fn is_aborted(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| transaction.is_aborted)
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn set_profile(&self, profile: &Profile) {
        self.dispatcher.profile.replace(profile.clone());
    }

    pub fn reset(&mut self) {
        (self.transaction, self.watch) = (None, None);
        self.dispatcher.own.clear();
    }
}

impl Drop for ClusterSession {
    fn drop(&mut self) {
        self.reset();
    }
}

impl ClusterSession {
    /// The error for a command that cannot be in a transaction, if one is open. It aborts it.
    pub fn refuse_in_transaction(&mut self) -> Option<Bytes> {
        self.is_in_transaction().then(|| {
            self.abort(resp::error("ERR", "this command cannot be in a transaction on Cluster"))
        })
    }

    fn abort(&mut self, error: Bytes) -> Bytes {
        self.transaction = Some(Transaction { is_aborted: true, ..Transaction::default() });
        error
    }

    /// `MULTI`, `EXEC`, `DISCARD`, `WATCH` or `UNWATCH`. Nothing may be in flight.
    pub async fn transact(&mut self, verb: Verb, spec: Option<&Spec>, request: &Request) -> Reply {
        let (is_open, protocol) =
            (self.is_in_transaction(), self.dispatcher.profile.borrow().protocol);
        let say = |frame: &'static [u8]| Ok(Bytes::from_static(frame));
        match (verb, is_open) {
            (Verb::Multi, true) => say(b"-ERR MULTI calls can not be nested\r\n"),
            (Verb::Watch, true) => say(b"-ERR WATCH inside MULTI is not allowed\r\n"),
            (Verb::Exec, _) if request.word_count() > 1 => {
                self.reset();
                say(b"-EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command\r\n")
            }
            (Verb::Exec, false) => say(b"-ERR EXEC without MULTI\r\n"),
            (Verb::Discard, false) => say(b"-ERR DISCARD without MULTI\r\n"),
            (Verb::Multi, false) => {
                self.transaction = Some(Transaction {
                    slot: self.watch.as_ref().map(|(_, slot)| *slot),
                    ..Transaction::default()
                });
                say(OK)
            }
            (Verb::Watch, false) => {
                match (request_slots(verb, spec, request).first().copied(), &self.watch) {
                    (Some(slot), Some((link, watched))) if slot == *watched => {
                        link.call(request.clone()).await.map(without_redirect)
                    }
                    (Some(slot), None) => {
                        run(&self.dispatcher, Some(slot), std::slice::from_ref(request)).await.map(
                            |(link, reply)| {
                                self.watch = (reply == OK).then_some((link, slot));
                                reply
                            },
                        )
                    }
                    _ => say(CROSSSLOT),
                }
            }
            _ => {
                let (transaction, watch) =
                    (self.transaction.take(), self.watch.take().map(|(link, _)| link));
                let reply = match transaction.filter(|_| verb == Verb::Exec) {
                    Some(transaction) if transaction.is_aborted => say(ABORTED),
                    Some(transaction) => {
                        execute(&self.dispatcher, transaction, watch.as_deref(), protocol).await
                    }
                    None => say(OK),
                };
                let has_run =
                    reply.as_ref().is_ok_and(|frame| matches!(frame[..], [b'*', b'0'..=b'9', ..]));
                // Closing the connection ends the watch of a user who may not `UNWATCH`.
                if let Some(link) = watch.filter(|_| !has_run)
                    && !link.call(Request::new(&["UNWATCH"])).await.is_ok_and(|frame| frame == OK)
                {
                    self.reset();
                }
                reply
            }
        }
    }

    /// Gives the reply.
    pub fn queue(
        &mut self,
        worker: &Worker,
        verb: Verb,
        spec: Option<&Spec>,
        request: Request,
    ) -> Bytes {
        if let Some(refusal) = cluster_refusal(verb, &request) {
            return self.abort(refusal);
        }
        if spans_nodes(spec, &request) {
            return self.abort(resp::error("ERR", "this command spans the cluster, and a transaction runs on one node; send it by itself"));
        }
        if !spec.map_or(worker.commands().is_empty(), |spec| spec.accepts(&request)) {
            let name = request.word(0).escape_ascii().take(64).map(char::from).collect::<String>();
            return self.abort(resp::error(
                "ERR",
                format_args!("unknown command, or wrong number of arguments, for '{name}'"),
            ));
        }
        let most = self.most_bytes;
        let transaction = self.transaction.get_or_insert_default();
        if request_slots(verb, spec, &request)
            .into_iter()
            .any(|slot| *transaction.slot.get_or_insert(slot) != slot)
        {
            return self.abort(Bytes::from_static(CROSSSLOT));
        }
        transaction.bytes += request.frame().len() + size_of::<Request>();
        if transaction.bytes > most {
            return self
                .abort(resp::error("ERR", "the transaction is larger than max_request_size"));
        }
        transaction.queued.push(request);
        Bytes::from_static(b"+QUEUED\r\n")
    }
}

async fn execute(
    dispatcher: &Dispatcher,
    Transaction { queued, slot, .. }: Transaction,
    watch: Option<&Link>,
    protocol: Protocol,
) -> Reply {
    let [multi, exec] = ["MULTI", "EXEC"].map(|name| [Request::new(&[name])]);
    let requests = [&multi[..], &queued, &exec].concat();
    let Some(link) = watch else {
        return run(dispatcher, slot, &requests).await.map(|(_, reply)| reply);
    };
    let broken =
        Bytes::from_static(if protocol == Protocol::Resp3 { b"_\r\n" } else { b"*-1\r\n" });
    // After another login, the watching connection would run it as the wrong user.
    if link.is_closed() || *link.profile() != *dispatcher.profile.borrow() {
        return Ok(broken);
    }
    Ok(attempt(dispatcher, link, &requests).await?.unwrap_or(broken))
}

/// Sends `requests` together on the client's own connection to `slot`, wherever that has gone.
async fn run(
    dispatcher: &Dispatcher,
    slot: Option<u16>,
    requests: &[Request],
) -> Result<(Rc<Link>, Bytes), Failure> {
    let mut redirect = None;
    for _ in 0..Redirect::LIMIT {
        let link = match redirect.take() {
            Some(Redirect::To { node, asking }) => {
                let link = dispatcher.link(&node, true)?;
                drop(asking.then(|| link.call(Request::new(&["ASKING"]))));
                link
            }
            later => {
                if later.is_some() {
                    tokio::time::sleep(Redirect::PAUSE).await;
                }
                dispatcher.link(dispatcher.topology.map().node(slot)?, true)?
            }
        };
        match attempt(dispatcher, &link, requests).await? {
            Ok(reply) => return Ok((link, reply)),
            Err(next) => redirect = Some(next),
        }
    }
    Err(Redirect::exhausted())
}

/// The last reply, or the first redirect.
async fn attempt(
    dispatcher: &Dispatcher,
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
    Ok(match replies.iter().find_map(|reply| Redirect::parse(reply, &dispatcher.topology)) {
        Some(redirect) => Err(redirect),
        None => Ok(replies.pop().unwrap_or_default()),
    })
}
