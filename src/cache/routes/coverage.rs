//! How far the feed vouches for a route, and how far it could.

use std::time::Duration;

/// How long anything is kept while the feed does not vouch for it.
pub const UNVOUCHED_LIFE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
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
    pub fn is_doubtful(self) -> bool {
        matches!(self, Self::Uncovered | Self::Lagging)
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// What the last look at the catalog made of a route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::VariantArray)]
pub enum Standing {
    Sound,
    /// This sidecar could not follow its changes. Another may.
    NoFeed,
    /// No feed would keep it right.
    Unsound,
}
