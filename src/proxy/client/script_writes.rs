//! A client's scripts may write keys that they do not declare, of which only Redis's reports tell.
//!
//! Invariant: they count as heard of only after a catch-up that began after their replies.

use std::cell::Cell;

use super::replies::Replies;
use crate::cache::{CatchUp, CatchUps};

#[derive(Default)]
pub struct ScriptWrites(Cell<Stage>);

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Heard,
    /// It may be queued in a transaction, so its tag says nothing yet.
    Sent,
    AwaitingReply {
        tag: u64,
    },
    AwaitingReports(CatchUp),
}

impl ScriptWrites {
    pub fn note_script(&self) {
        self.0.set(Stage::Sent);
    }

    /// For a read outside a transaction. It asks for what is missing, and does not wait.
    #[inline]
    pub fn are_heard_of(&self, replies: &Replies, catch_ups: &CatchUps) -> bool {
        loop {
            self.0.set(match self.0.get() {
                Stage::Heard => return true,
                Stage::Sent => Stage::AwaitingReply { tag: replies.last_tag() },
                Stage::AwaitingReply { tag } if replies.is_answered_through(tag) => {
                    Stage::AwaitingReports(catch_ups.ask())
                }
                Stage::AwaitingReports(catch_up) if catch_ups.has_ended(catch_up) => Stage::Heard,
                Stage::AwaitingReply { .. } | Stage::AwaitingReports(_) => return false,
            });
        }
    }
}
