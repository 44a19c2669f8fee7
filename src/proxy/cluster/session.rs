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
use crate::proxy::command::{ClusterRule, Command};
use crate::proxy::transaction::{Keeper, Queued, Transaction};
use crate::proxy::worker::Worker;
use crate::redis::{Attempt, Failure, Link, Profile, Redirect, Reply, Spec};
use crate::resp::{self, Protocol, Request};

const OK: &[u8] = b"+OK\r\n";
pub const CROSSSLOT: &[u8] = b"-CROSSSLOT Keys in request don't hash to the same slot\r\n";
const ABORTED: &[u8] = b"-EXECABORT Transaction discarded because of previous errors.\r\n";

/// One client's state on Cluster.
pub struct ClusterSession {
    pub dispatcher: Rc<Dispatcher>,

    /// The connection that holds the client's `WATCH`, and its slot.
    watch: Option<(Rc<Link>, u16)>,
}

impl ClusterSession {
    pub fn new(worker: &Worker) -> Self {
        Self { dispatcher: Dispatcher::new(&worker.topology, &worker.pool), watch: None }
    }

    pub fn is_watching(&self) -> bool {
        self.watch.is_some()
    }

    pub fn set_profile(&self, profile: &Profile) {
        self.dispatcher.profile.replace(profile.clone());
    }

    pub fn reset(&mut self) {
        self.watch = None;
        self.dispatcher.own.clear();
    }
}

impl Drop for ClusterSession {
    fn drop(&mut self) {
        self.reset();
    }
}

impl ClusterSession {
    /// `MULTI`, `EXEC`, `DISCARD`, `WATCH` or `UNWATCH`. Nothing may be in flight.
    pub async fn transact(
        &mut self,
        open: &mut Option<Transaction>,
        command: Command,
        spec: Option<&Spec>,
        request: &Request,
    ) -> Reply {
        let (is_open, protocol) = (open.is_some(), self.dispatcher.profile.borrow().protocol);
        let say = |frame: &'static [u8]| Ok(Bytes::from_static(frame));
        match (command, is_open) {
            (Command::Multi, true) => say(b"-ERR MULTI calls can not be nested\r\n"),
            (Command::Watch, true) => say(b"-ERR WATCH inside MULTI is not allowed\r\n"),
            (Command::Exec, _) if request.word_count() > 1 => {
                *open = None;
                self.reset();
                say(b"-EXECABORT Transaction discarded because of: wrong number of arguments for 'exec' command\r\n")
            }
            (Command::Exec, false) => say(b"-ERR EXEC without MULTI\r\n"),
            (Command::Discard, false) => say(b"-ERR DISCARD without MULTI\r\n"),
            (Command::Multi, false) => {
                *open = Some(Transaction::new(Keeper::Cluster {
                    slot: self.watch.as_ref().map(|(_, slot)| *slot),
                }));
                say(OK)
            }
            (Command::Watch, false) => {
                match (request_slots(command, spec, request).first().copied(), &self.watch) {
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
                let (transaction, watch) = (open.take(), self.watch.take().map(|(link, _)| link));
                let reply = match transaction.filter(|_| command == Command::Exec) {
                    Some(Transaction { keeper: Keeper::Cluster { slot }, queued, .. }) => {
                        execute(&self.dispatcher, queued, slot, watch.as_deref(), protocol).await
                    }
                    Some(_) => say(ABORTED),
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

    /// Fails as Redis would when it queued the command. Its keys decide the transaction's slot.
    pub fn admit(
        slot: &mut Option<u16>,
        worker: &Worker,
        command: Command,
        spec: Option<&Spec>,
        request: &Request,
    ) -> Result<(), Bytes> {
        let rule = ClusterRule::of(command, request);
        cluster_refusal(rule).map_or(Ok(()), Err)?;
        if spans_nodes(rule, spec) {
            return Err(resp::error(
                "ERR",
                "this command spans the cluster, and a transaction runs on one node; send it by itself",
            ));
        }
        if !spec.map_or(worker.commands().is_empty(), |spec| spec.accepts(request)) {
            let name = request.word(0).escape_ascii().take(64).map(char::from).collect::<String>();
            return Err(resp::error(
                "ERR",
                format_args!("unknown command, or wrong number of arguments, for '{name}'"),
            ));
        }
        let mut slots = request_slots(command, spec, request).into_iter();
        slots
            .all(|it| *slot.get_or_insert(it) == it)
            .then_some(())
            .ok_or(Bytes::from_static(CROSSSLOT))
    }
}

async fn execute(
    dispatcher: &Dispatcher,
    queued: Vec<Queued>,
    slot: Option<u16>,
    watch: Option<&Link>,
    protocol: Protocol,
) -> Reply {
    let [multi, exec] = ["MULTI", "EXEC"].map(|name| [Request::new(&[name])]);
    let requests: Vec<_> =
        multi.into_iter().chain(queued.into_iter().map(|it| it.sent)).chain(exec).collect();
    let Some(link) = watch else {
        return run(dispatcher, slot, &requests).await.map(|(_, reply)| reply);
    };
    let broken =
        Bytes::from_static(if protocol == Protocol::Resp3 { b"_\r\n" } else { b"*-1\r\n" });
    // After another login, the watching connection would run it as the wrong user.
    if link.is_closed() || *link.profile() != *dispatcher.profile.borrow() {
        return Ok(broken);
    }
    Ok(if let Attempt::Answered(reply) = attempt(dispatcher, link, &requests).await? {
        reply
    } else {
        broken
    })
}

/// Sends `requests` together on the client's own connection to `slot`, wherever that has gone.
async fn run(
    dispatcher: &Dispatcher,
    slot: Option<u16>,
    requests: &[Request],
) -> Result<(Rc<Link>, Bytes), Failure> {
    let on_link = async |link: Rc<Link>| {
        Ok(match attempt(dispatcher, &link, requests).await? {
            Attempt::Answered(reply) => Attempt::Answered((link, reply)),
            Attempt::Redirected(redirect) => Attempt::Redirected(redirect),
        })
    };
    Redirect::follow(&dispatcher.topology, slot, |node| dispatcher.link(node, true), on_link).await
}

/// The last reply, or the first redirect.
async fn attempt(
    dispatcher: &Dispatcher,
    link: &Link,
    requests: &[Request],
) -> Result<Attempt<Bytes>, Failure> {
    let mut requests = requests.iter().cloned().peekable();
    // Behind a refused MULTI, each command would run by itself.
    if let Some(multi) = requests.next_if(|request| Command::parse(request) == Command::Multi) {
        let reply = link.call(multi).await?;
        if resp::is_error(&reply) {
            let why = format!("the transaction was discarded: {}", resp::error_text(&reply));
            return Ok(Attempt::Answered(resp::error("EXECABORT", why)));
        }
    }
    let calls: Vec<_> = requests.map(|request| link.call(request)).collect();
    let mut replies = Vec::with_capacity(calls.len());
    for call in calls {
        replies.push(call.await?);
    }
    Ok(match replies.iter().find_map(|reply| Redirect::parse(reply, &dispatcher.topology)) {
        Some(redirect) => Attempt::Redirected(redirect),
        None => Attempt::Answered(replies.pop().unwrap_or_default()),
    })
}
