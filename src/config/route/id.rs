//! A route's identity in this process. Invariant: it is no position, so nothing is indexed by it.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteId(u32);

impl RouteId {
    /// Ids that are each given out once.
    pub fn sequence() -> impl Iterator<Item = Self> {
        (0..).map(Self)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}
