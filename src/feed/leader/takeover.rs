//! What a new leader finds in Redis and Postgres, and whether it can go on from there.
//!
//! Invariant: the last leader's epochs are kept only if no change can have been missed since.

use crate::feed::stream::format::{LeaderState, Mark, StoredMark};
use crate::postgres::{DatabaseId, SourceStart};
use crate::redis::Outage;

pub struct Takeover {
    pub term: String,
    /// The era of Redis before the term was claimed.
    pub era: u64,
    /// The most that one route has.
    pub lookups: usize,
    /// What the last leader left, if Redis has it.
    pub inherited: Option<LeaderState>,
    /// Those in `Takeover::marked_slots`.
    pub marks: Vec<StoredMark>,
    pub outage: Outage,
    pub start: SourceStart,
    /// The id of the Postgres server, and when it last recovered from a crash.
    pub server: String,
    pub recovery: Option<String>,
    pub database: Option<DatabaseId>,
}

impl Takeover {
    /// Where the last leader's marks are.
    pub fn marked_slots(inherited: Option<&LeaderState>, outage: &Outage) -> Vec<u16> {
        inherited.map(|state| outage.reachable(&state.marks)).unwrap_or_default()
    }

    /// Why every route must be purged, if it must.
    pub fn doubt(&self) -> Option<&'static str> {
        const MISSED: &str = "changes may have been missed since the last leader";
        let Some(state) = &self.inherited else {
            return Some("Redis has no record of an earlier leader");
        };
        // A shard can lose a purge, or a repeated delete, with no change of position.
        let is_recent = |mark: &Mark| {
            state
                .checkpoint
                .as_ref()
                .is_none_or(|(term, last)| mark.term == *term && mark.checkpoint >= *last)
        };
        let is_in_reach = |mark: Mark| {
            (self.start.confirmed..=self.start.end).contains(&mark.position) && is_recent(&mark)
        };
        let nothing_missed = self.marks.iter().all(|it| it.parse().is_some_and(is_in_reach));
        if !nothing_missed || state.lineage != self.start.lineage {
            return Some(MISSED);
        }
        let has_crashed = state.recovery.is_some() && state.recovery != self.recovery;
        has_crashed.then_some("Postgres has crashed, which can undo commits that were loaded")
    }

    /// The slots that the first checkpoint must look at again, with those that could not be read.
    pub fn slots_to_check(&self) -> Vec<u16> {
        let listed = self.inherited.iter().flat_map(|state| &state.marks);
        let unread = listed.copied().filter(|slot| self.outage.has_slot(*slot));
        self.marks.iter().map(|it| it.slot).chain(unread).collect()
    }
}
