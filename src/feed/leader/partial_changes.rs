//! Finds in the index the keys of a batch's partial keys.
//!
//! Invariant: a partial key stays in the batch only together with all its keys, and only if every
//! member would read it. Otherwise its route is purged.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::purges::running::RunningPurges;
use crate::cache::{Coverage, RouteTable};
use crate::feed::feed::Feed;
use crate::key::PartialKey;
use crate::postgres::Change;

/// A new leader may have a backlog before it has an index.
const LONGEST_START: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(5);

pub struct PartialChanges {
    began: Instant,
    /// Whether any has been sent since every member was last seen to read them.
    has_sent: bool,
}

impl PartialChanges {
    pub fn new() -> Self {
        Self { began: Instant::now(), has_sent: false }
    }

    pub async fn resolve(
        &mut self,
        changes: &mut HashSet<Change>,
        routes: &RouteTable,
        purges: &RunningPurges,
        feed: &Feed,
    ) {
        let (index, is_read) = (purges.index(), || feed.view.lock().reads_partial_keys);
        // A member that reads none may have a filter of `keys` that this leader does not follow.
        let purge = |id| match routes.get(id).and_then(|it| it.config.source.keys()) {
            Some(_) if is_read() == Some(false) => Change::Everything(id),
            _ => Change::EveryValue(id),
        };
        // A member that has just joined has missed them.
        if self.has_sent && is_read() == Some(false) {
            self.has_sent = false;
            changes
                .extend(routes.iter().filter(|it| index.is_wanted(it.id)).map(|it| purge(it.id)));
        }
        let mut by_route = BTreeMap::<_, Vec<_>>::new();
        for change in changes.extract_if(|it| matches!(it, Change::Partial(..))) {
            if let Change::Partial(route, partial) = change {
                by_route.entry(route).or_default().push(partial);
            }
        }
        let find = async |(id, partials): (_, &Vec<_>)| {
            let route = routes.get(id).filter(|_| index.is_wanted(id))?;
            while (is_read().is_none()
                || !index.is_ready(id) && route.coverage() != Coverage::Uncovered)
                && self.began.elapsed() < LONGEST_START
            {
                tokio::time::sleep(LOOK_EVERY).await;
            }
            is_read().filter(|it| *it)?;
            purges.keys_with(route, partials).await
        };
        let found = join_all(by_route.iter().map(|(id, partials)| find((*id, partials)))).await;
        for ((id, partials), keys) in by_route.into_iter().zip(found) {
            let Some(keys) = keys else {
                changes.insert(purge(id));
                continue;
            };
            self.has_sent = true;
            if let Some(route) =
                routes.get(id).filter(|_| partials.contains(&PartialKey::EVERY_KEY))
            {
                route.metrics.purges.add(1);
            }
            changes.extend(keys.into_iter().map(|it| Change::Key(id, it.key)));
            changes.extend(partials.into_iter().map(|it| Change::Partial(id, it)));
        }
    }
}
