//! Keeps a script that runs away from silencing other clients, and lets it be stopped. Redis
//! answers `BUSY` meanwhile, but not on the script's own connection.
//!
//! Invariant: a client changes pool only with nothing in flight, so its commands stay in order.

use std::rc::Rc;

use super::forward::Needs;
use super::private::Private;
use super::session::{Session, Step};
use super::verb::Verb;
use crate::redis::{Link, Pool, Profile, Recipient, Sender};
use crate::resp::Request;

impl Session {
    #[inline]
    pub fn choose_pool(&mut self, verb: Verb) {
        let is_script = verb == Verb::Script;
        if is_script != self.is_scripting && self.replies.is_answered() {
            (self.is_scripting, self.shared) = (is_script, None);
        }
    }

    pub fn pool(&self) -> &Pool {
        if self.is_scripting { &self.worker.script_pool } else { &self.worker.pool }
    }

    /// A busy Redis counts as down and refuses `SELECT`, so this takes neither into account.
    pub async fn send_rescue(&mut self, to: Rc<dyn Recipient>, request: Request) -> Step {
        if self.private.as_ref().is_some_and(Private::is_connected) {
            return self.send(Needs::Patience, to, request).await;
        }
        self.drain().await?;
        let profile = Profile { db: 0, ..self.profile.clone() };
        let link = match self.worker.topology.map().node(None) {
            Ok(node) => Link::open(node.clone(), Sender::Clients, &profile, None),
            Err(failure) => return self.refuse(Verb::Rescue, &failure),
        };
        link.send(self.ticket(Needs::Patience, to, request));
        self.drain().await
    }
}
