//! What a command needs of its connection. Invariant: an unknown command is taken to block.

use std::rc::Rc;

use crate::proxy::client::replies::Replies;
use crate::proxy::verb::{NameBuffer, Verb, option};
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
    pub fn of(verb: Verb, spec: Option<&Spec>, request: &Request) -> Self {
        let is = |word: &[u8], name: &[u8]| option(word, &mut NameBuffer::default()) == name;
        let mut options = request.words().take_while(|word| !is(word, b"streams")).skip(1);
        match (verb, spec) {
            // A group or consumer may be named "streams" too.
            (Verb::StreamRead, Some(_))
                if request.word(0).len() == 5 && !options.any(|word| is(word, b"block")) =>
            {
                Self::Nothing
            }
            (Verb::Wait | Verb::Unshared | Verb::Interrupt, _) | (_, None) => Self::Blocking,
            (_, Some(spec)) if spec.blocking => Self::Blocking,
            (Verb::Multi | Verb::Exec | Verb::Discard | Verb::Watch | Verb::Stateful, _) => {
                Self::Dedicated
            }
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
