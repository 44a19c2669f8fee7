//! Sends a command on its way: over a shared connection if it can, else over the client's own.
//!
//! Invariant: a client changes connection only with nothing in flight on the old one, so its
//! commands reach Redis in order.

use std::rc::Rc;

use super::session::{Session, Step};
use super::verb::{NameBuffer, Verb, option};
use crate::redis::{Failure, LARGEST_SHARED, Recipient, Sender, Spec, Ticket};
use crate::resp::Request;

/// What a command needs of its connection.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    Privacy,
    /// Privacy, and all the time it likes.
    Patience,
}

impl Needs {
    fn of(verb: Verb, spec: Option<&Spec>, request: &Request) -> Self {
        let is = |word: &[u8], name: &[u8]| option(word, &mut NameBuffer::default()) == name;
        let mut options = request.words().take_while(|word| !is(word, b"streams")).skip(1);
        match (verb, spec) {
            // A group or consumer may be named "streams" too.
            (Verb::StreamRead, Some(_))
                if request.word(0).len() == 5 && !options.any(|word| is(word, b"block")) =>
            {
                Self::Nothing
            }
            (Verb::Wait | Verb::Solitary | Verb::Rescue, _) | (_, None) => Self::Patience,
            (_, Some(spec)) if spec.blocking => Self::Patience,
            (Verb::Multi | Verb::Exec | Verb::Discard | Verb::Watch | Verb::Sticky, _) => {
                Self::Privacy
            }
            _ => Self::Nothing,
        }
    }
}

impl Session {
    /// Any command that is not read through and does not change the client's profile or mode.
    pub async fn command(&mut self, verb: Verb, mut request: Request) -> Step {
        let mut commands = self.worker.commands();
        // On the client's own connection, with no routes, an unknown command needs no looking up.
        let matters = self.private.is_none() || !self.worker.cache.router.is_empty();
        if commands.is_empty() || matters && commands.find(&request).is_none() {
            match Box::pin(
                self.worker
                    .topology
                    .outlasting_stalls(async || self.worker.learn_commands(&self.profile).await),
            )
            .await
            {
                Err(failure)
                    if commands.is_empty() && !matches!(verb, Verb::Solitary | Verb::Rescue) =>
                {
                    return self.refuse(verb, &failure);
                }
                _ => commands = self.worker.commands(),
            }
        }
        let spec = commands.find(&request);
        let mut to: Rc<dyn Recipient> = self.replies.clone();
        if !self.worker.cache.router.is_empty()
            && verb != Verb::Ping
            && self.touches_routes(verb, spec, &request)
        {
            match Box::pin(self.prepare_routed(verb, spec, &mut request)).await? {
                Ok(recipient) => to = recipient,
                Err(failure) => return self.refuse(verb, &failure),
            }
        }
        match verb {
            Verb::Watch => request.words().skip(1).for_each(|key| self.hazards.watch(key)),
            Verb::Exec | Verb::Discard if self.is_in_transaction() => self.hazards.unwatch(),
            Verb::Unwatch => self.hazards.unwatch(),
            _ => {}
        }
        let needs = Needs::of(verb, spec, &request);
        // Redis answers a nested MULTI or WATCH with an error, and does not queue it.
        let is_queued = !matches!(verb, Verb::Multi | Verb::Watch);
        self.writing.queued =
            if self.is_in_transaction() { self.writing.queued + usize::from(is_queued) } else { 0 };
        if self.cluster.is_some() && !self.is_subscriber() {
            return Box::pin(self.route_in_cluster(verb, spec, needs, to, request)).await;
        }
        match verb {
            Verb::Other | Verb::Ping | Verb::Script => self.send(needs, to, request).await,
            Verb::Rescue => Box::pin(self.send_rescue(to, request)).await,
            _ => Box::pin(self.send_stateful(verb, needs, to, request)).await,
        }
    }

    /// Fails a command without sending it. Part of a transaction must not fail alone.
    pub fn refuse(&mut self, verb: Verb, failure: &Failure) -> Step {
        self.replies.settle(self.replies.reserve(0), Err(failure.clone()));
        if matches!(verb, Verb::Multi | Verb::Watch) || self.is_in_transaction() {
            self.replies.close();
        }
        Ok(())
    }

    #[inline]
    pub async fn send(&mut self, needs: Needs, to: Rc<dyn Recipient>, request: Request) -> Step {
        let is_shareable = needs == Needs::Nothing && request.frame().len() <= LARGEST_SHARED;
        if !is_shareable || self.private.is_some() {
            let Some(private) = self.private.as_ref().filter(|private| private.is_connected())
            else {
                return Box::pin(self.connect_and_send(needs, to, request)).await;
            };
            private.send(self.ticket(needs, to, request));
            return Ok(());
        }
        let ticket = self.ticket(needs, to, request);
        match self.shared_link() {
            Ok(link) => link.send(ticket),
            Err(failure) => ticket.answer(Err(failure)),
        }
        Ok(())
    }

    #[inline]
    pub fn ticket(&self, needs: Needs, to: Rc<dyn Recipient>, request: Request) -> Ticket {
        Ticket {
            to,
            tag: self.replies.reserve(request.frame().len()),
            request,
            patient: needs == Needs::Patience,
        }
    }

    #[inline]
    fn shared_link(&mut self) -> Result<&crate::redis::Link, Failure> {
        let link = match self.shared.take().filter(|link| !link.is_closed()) {
            Some(link) => link,
            None => self.pool().link(self.worker.topology.map().node(None)?, &self.profile)?,
        };
        let link = self.shared.insert(link);
        link.node().check_for(Sender::Clients).map(|()| &**link)
    }

    async fn connect_and_send(
        &mut self,
        needs: Needs,
        to: Rc<dyn Recipient>,
        request: Request,
    ) -> Step {
        let connected = self.connect_privately(None).await?;
        let ticket = self.ticket(needs, to, request);
        match (connected, &self.private) {
            (Ok(()), Some(private)) => private.send(ticket),
            (outcome, _) => ticket.answer(Err(outcome
                .err()
                .unwrap_or_else(|| Failure::Lost("it was closed".into())))),
        }
        Ok(())
    }
}
