//! Decides when a position is listed with no keys. It does no I/O and reads no clock.
//!
//! Invariant: while a sidecar probes, each position is listed at once. Otherwise a few are, so
//! that commits which touch no route do not fill the stream.

use std::time::Instant;

use crate::feed::strict::strict_reads::UNPROBED_PACE;

#[derive(Default)]
pub struct PositionPace {
    pub is_unprobed: bool,
    is_owed: bool,
    not_before: Option<Instant>,
}

impl PositionPace {
    /// Whether to append now. An entry that has keys gives the position too.
    pub fn is_due(&mut self, has_advanced: bool, has_keys: bool, now: Instant) -> bool {
        self.is_owed |= has_advanced;
        let may_list = !self.is_unprobed || self.not_before.is_none_or(|at| now >= at);
        let is_due = has_keys || self.is_owed && may_list;
        if is_due {
            (self.is_owed, self.not_before) = (false, Some(now + UNPROBED_PACE));
        }
        is_due
    }

    /// When the leader must stop waiting for changes.
    pub fn deadline(&self, checkpoint_at: Instant) -> Instant {
        self.not_before.filter(|_| self.is_owed).map_or(checkpoint_at, |at| at.min(checkpoint_at))
    }
}
