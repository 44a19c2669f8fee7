//! Following changes. One sidecar leads: it reads Postgres, invalidates Redis and writes the
//! stream. Every sidecar follows the stream, and trusts only what it vouches for.

mod coverage_tracker;
mod feed;
mod follower;

mod leader;
mod namespace;

mod server_watch;
mod status;
mod stream;
mod strict;
mod tasks;
mod trial;
mod view;

pub use feed::Feed;
pub use follower::follower::{Follower, FollowerAction, FollowerEvent};
pub use leader::action::{LeaderAction, LeaderEvent};
pub use leader::error::LeaderError;
pub use leader::leader::Leader;
pub use leader::marks::Marks;
pub use leader::purges::running::HEARTBEAT_SPREAD;
pub use leader::purges::tracker::{PurgeStart, RouteFacts};
pub use leader::replicas::repeats::Repeats;
pub use leader::takeover::Takeover;
pub use namespace::ensure_no_stranger;
pub use status::FeedState;
pub use stream::abridger::FEW_ROUTES;
pub use stream::announcer::Announcer;
pub use stream::change_stream::ChangeStream;
pub use stream::format::{
    Appended, Author, Basis, EntryId, Head, Heartbeat, KeysEpoch, LeaderState, Mark, Page,
    RouteEpoch, Schema, StoredMark, StreamEntry,
};
pub use strict::barrier::{BarrierResult, LONGEST_BARRIER_WAIT};
pub use strict::probe_waiter::ProbeWaiter;
pub use tasks::{follow_feed, stand_for_lead, start_feed};
pub use trial::end_trial;
