//! What a new leader finds in Redis and Postgres, and whether it can go on from there.
//!
//! Invariant: the last leader's epochs are kept only if no change can have been missed since.

use crate::feed::stream::format::{Inheritance, Mark};
use crate::postgres::SourceStart;
use crate::redis::Outage;

pub struct Takeover {
    pub term: String,
    /// The era of Redis before the term was claimed.
    pub era: u64,
    pub inheritance: Inheritance,
    /// The marks that the inheritance lists outside `outage`, unless one is missing.
    pub marks: Option<Vec<Mark>>,
    pub outage: Outage,
    /// Whether this sidecar has ever read a heartbeat.
    pub has_heard_a_leader: bool,
    pub start: SourceStart,
    /// The id of the Postgres server, and when it last recovered from a crash.
    pub server: String,
    pub recovery: Option<String>,
}

impl Takeover {
    /// Why every route must be purged, if it must.
    pub fn doubt(&self) -> Option<&'static str> {
        const MISSED: &str = "changes may have been missed since the last leader";
        let Some(state) = &self.inheritance.state else {
            return self.has_heard_a_leader.then_some(MISSED);
        };
        let is_in_reach =
            |mark: &Mark| (self.start.confirmed..=self.start.end).contains(&mark.position);
        let nothing_missed = self.marks.as_ref().is_some_and(|marks| marks.iter().all(is_in_reach));
        if !nothing_missed || state.lineage != self.start.lineage {
            return Some(MISSED);
        }
        let has_crashed = state.recovery.is_some() && state.recovery != self.recovery;
        has_crashed.then_some("Postgres has crashed, which can undo commits that were loaded")
    }

    /// The slots whose marks could not be read, and must be when their shards are back.
    pub fn unread_marks(&self) -> Vec<u16> {
        let slots = self.inheritance.state.iter().flat_map(|state| &state.marks);
        slots.copied().filter(|slot| self.outage.has_slot(*slot)).collect()
    }
}
