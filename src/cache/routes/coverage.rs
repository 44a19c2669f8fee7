//! How far the feed vouches for a route, and how far it could.

use std::time::Duration;

/// How long anything is kept while the feed does not vouch for it.
pub const UNVOUCHED_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    /// No feed is expected. The route lives on TTLs and deletes.
    Unfollowed,
    /// Changes may never be seen.
    Uncovered,
    /// Changes will be seen, but late.
    Lagging,
    Live,
}

impl Coverage {
    pub const ALL: [Self; 4] = [Self::Unfollowed, Self::Uncovered, Self::Lagging, Self::Live];

    pub fn is_doubtful(self) -> bool {
        matches!(self, Self::Uncovered | Self::Lagging)
    }

    pub fn name(self) -> &'static str {
        ["unfollowed", "uncovered", "lagging", "live"][self as usize]
    }
}

/// What the last look at the catalog made of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Sound,
    /// This sidecar could not follow its changes. Another may.
    NoFeed,
    /// No feed would keep it right.
    Unsound,
}

impl Standing {
    pub const ALL: [Self; 3] = [Self::Sound, Self::NoFeed, Self::Unsound];
}
