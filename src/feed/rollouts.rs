//! The guarded routes that some member of the fleet does not guard, as the leader sees them. It
//! does no I/O and reads no clock.
//!
//! Invariant: a late fill may have stayed by way of such a member, so the route is owed a purge
//! once there is none.

use std::collections::BTreeSet;

use crate::config::RouteId;

#[derive(Default)]
pub struct Rollouts {
    under_way: BTreeSet<RouteId>,
    ended: BTreeSet<RouteId>,
}

impl Rollouts {
    /// From a whole list of the members.
    pub fn note_unguarded(&mut self, routes: BTreeSet<RouteId>) {
        self.ended.extend(self.under_way.difference(&routes));
        self.under_way = routes;
    }

    pub fn is_under_way(&self, route: RouteId) -> bool {
        self.under_way.contains(&route)
    }

    /// The routes to purge.
    pub fn take_ended(&mut self) -> BTreeSet<RouteId> {
        std::mem::take(&mut self.ended)
    }
}
