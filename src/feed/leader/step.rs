//! Where `Leader` is in its round of actions.

use std::rc::Rc;

use crate::cache::RoutedKey;
use crate::feed::stream::format::StoredMark;
use crate::postgres::Health;

/// The steps that are started over if Redis fails.
#[derive(Clone, Copy)]
pub enum Phase {
    Invalidate { position: u64 },
    Append,
    Checkpoint(Health),
}

/// The action that is under way.
pub enum Step {
    Confirming,
    Reading,
    Invalidating {
        position: u64,
    },
    Appending,
    CheckingHealth,
    CheckingTerm,
    CheckingMarks(Check),
    /// Deletes that Redis may have lost are being repeated, and then listed.
    Repeating(Check, Rc<[RoutedKey]>),
    ListingRepeats(Check),
    WritingMarks {
        slots: Vec<u16>,
    },
    Beating,
    Reclaiming,
    Resting,
}

/// One checkpoint's look at Redis.
pub struct Check {
    /// The era of Redis before it began.
    pub era: u64,
    /// One slot on each primary, where the new marks go.
    pub slots: Vec<u16>,
    pub marks: Vec<StoredMark>,
}
