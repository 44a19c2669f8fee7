//! Tells the feed which guarded routes some member does not guard.
//!
//! Invariant: only the leader reads the list for this, so it costs Redis the same as one member.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::members::Members;
use crate::cache::Route;
use crate::feed::Feed;

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn watch_rollouts(feed: Arc<Feed>, members: Rc<Members>, own_id: String) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        if !feed.cache.routes().has_guarded_routes() || !feed.view.lock().is_leader {
            continue;
        }
        let Ok(list) = members.list().await else { continue };
        // A member whose routes Redis has lost will soon send them again.
        let sidecars = list.into_iter().filter(|(id, member, _)| *id != own_id && !member.command);
        let Some(theirs) = sidecars.map(|(.., routes)| routes).collect::<Option<Vec<_>>>() else {
            continue;
        };
        let is_unguarded = |route: &&Arc<Route>| {
            route.config.guards_fills()
                && theirs.iter().any(|it| it.get(&route.name) != Some(&route.fingerprint))
        };
        let table = feed.cache.routes();
        let names = table.iter().filter(is_unguarded).map(|route| route.name.clone()).collect();
        let mut view = feed.view.lock();
        view.unguarded = view.is_leader.then_some(names);
    }
}
