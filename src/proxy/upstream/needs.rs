//! What a command needs of its connection. Invariant: an unknown command is taken to block.

use std::rc::Rc;

use crate::proxy::client::replies::Replies;
use crate::proxy::command::Command;
use crate::redis::{Recipient, Spec, Ticket};
use crate::resp::Request;

#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    Nothing,
    Dedicated,
    /// A dedicated connection, and no timeout.
    Blocking,
}

impl Needs {
    pub fn of(command: Command, spec: Option<&Spec>) -> Self {
        match (command, spec) {
            (Command::StreamRead { blocks: false }, Some(_)) => Self::Nothing,
            (Command::Wait | Command::Unshared | Command::Interrupt, _) | (_, None) => {
                Self::Blocking
            }
            (_, Some(spec)) if spec.blocking => Self::Blocking,
            (
                Command::Multi
                | Command::Exec
                | Command::Discard
                | Command::Watch
                | Command::Stateful
                | Command::Track(_),
                _,
            ) => Self::Dedicated,
            _ => Self::Nothing,
        }
    }

    /// Also takes the request's place among the replies.
    #[inline]
    pub fn ticket(self, replies: &Replies, to: Rc<dyn Recipient>, request: Request) -> Ticket {
        Ticket {
            to,
            tag: replies.reserve(request.frame().len()),
            request,
            may_block: self == Self::Blocking,
        }
    }
}
