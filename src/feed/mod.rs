//! Following changes. One sidecar leads: it reads Postgres, invalidates Redis and writes the
//! journal. Every sidecar follows the journal, and trusts only what it vouches for.

mod announce;
mod barrier;
mod curator;
mod election;
mod follower;
mod history;
mod journal;
mod leader;
mod ledger;
mod marks;
mod planner;
mod purge;
mod shared;

pub use announce::Announcer;
pub use barrier::Passage;
pub use journal::Journal;
pub use planner::inspect;
pub use shared::{Feed, State};
