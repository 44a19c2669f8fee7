//! One client's socket: what it has sent, and what it is owed.
//!
//! Invariant: each request takes its place among the replies as it is dispatched.

use std::rc::Rc;

use super::in_flight_keys::InFlightKeys;
use super::replies::Replies;
use super::requests::Requests;
use crate::redis::Failure;

/// The session is over.
pub struct Closed;

pub type Step = Result<(), Closed>;

/// Why a request cannot go to Redis.
pub enum Halt {
    Closed,
    /// The client is to be told, and may go on.
    Failed(Failure),
}

impl From<Closed> for Halt {
    fn from(_: Closed) -> Self {
        Self::Closed
    }
}

pub struct ClientConnection {
    pub requests: Requests,
    pub replies: Rc<Replies>,
    pub in_flight: Rc<InFlightKeys>,
    /// Whether the client has finished, and its last request has been sent on.
    pub has_dispatched_all: bool,
}
