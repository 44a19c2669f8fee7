//! Moves the lead to a sidecar with more routes, so that a canary's new one is followed.
//!
//! Invariant: the lead moves only to one who has every route of the leader's with the same
//! settings, so no two can take it from each other. One that cannot lead asks ever less often.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::{Route, RouteTable};
use crate::feed::view::FeedView;

/// How long the others leave the lead to one who has asked for it.
const HEAD_START: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// After this long with no need to ask, earlier failures no longer count.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Bidder {
    /// When it may ask next, and the pause before that.
    next: Option<(Instant, Duration)>,
}

impl Bidder {
    /// What to ask with, if it should ask now.
    pub fn bid(
        &mut self,
        view: &FeedView,
        table: &RouteTable,
        now: Instant,
    ) -> Option<BTreeMap<String, String>> {
        let (beat, ours) =
            (view.beat.as_ref().filter(|_| view.is_beating(now))?, followable(table));
        let (covered, uncovered) = (&beat.state.epochs, beat.uncovered.as_ref()?);
        let has_more =
            ours.keys().any(|name| !covered.contains_key(name) && !uncovered.contains_key(name));
        // With a new route that takes keys from another, it would not vouch for the others' route.
        let has_all = covered.iter().all(|(name, theirs)| {
            let is_same =
                |it: &Arc<Route>| it.name == *name && it.shadowed_by == theirs.shadowed_by;
            table.iter().any(is_same) && ours.get(name) == Some(&theirs.fingerprint)
        });
        if !has_more || !has_all || self.next.is_some_and(|(at, _)| now < at) {
            return None;
        }
        let last = self.next.filter(|(at, _)| now < *at + FORGET_AFTER);
        let pause = last.map_or(HEAD_START, |(_, pause)| LONGEST_PAUSE.min(pause * 2));
        self.next = Some((now + pause, pause));
        Some(ours)
    }
}

/// Whether a sidecar with all of these routes, and more, has just asked for the lead.
pub fn is_outbid(view: &FeedView, table: &RouteTable, now: Instant) -> bool {
    view.bid.as_ref().filter(|(_, at)| now - *at < HEAD_START).is_some_and(|(theirs, _)| {
        let ours = followable(table);
        theirs.len() > ours.len() && ours.iter().all(|(name, it)| theirs.get(name) == Some(it))
    })
}

fn followable(table: &RouteTable) -> BTreeMap<String, String> {
    let routes = table.iter().filter(|route| route.is_followable());
    routes.map(|route| (route.name.clone(), route.fingerprint().into())).collect()
}
