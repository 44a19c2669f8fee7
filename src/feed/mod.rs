//! Following changes. One sidecar leads: it reads Postgres, invalidates Redis and writes the
//! journal. Every sidecar follows the journal, and trusts only what it vouches for.

mod announce;
mod barrier;
mod coverage;
mod curator;
mod election;
mod follower;
mod history;
mod interim;
mod journal;
mod leader;
mod ledger;
mod locator;
mod marks;
mod planner;
mod purge;
mod shared;

pub use announce::Announcer;
pub use barrier::Passage;
pub use journal::Journal;
pub use planner::{Findings, inspect, left_out};
pub use shared::{Feed, State};
