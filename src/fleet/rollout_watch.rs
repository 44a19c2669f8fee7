//! Tells the feed which guarded routes some member does not guard, and what all members can read.
//!
//! Invariant: only the leader reads the list for this, so it costs Redis the same as one member.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::members::Members;
use crate::cache::Route;
use crate::context::Context;
use crate::feed::{FEW_ROUTES, HEARTBEAT_SPREAD};

const LOOK_EVERY: Duration = Duration::from_secs(1);

pub async fn watch_rollouts(context: Arc<Context>, members: Rc<Members>, own_id: String) {
    loop {
        // A new leader looks before its first purge can have ended.
        let has_looked = context.feed.view.lock().unguarded.is_some();
        tokio::time::sleep(if has_looked { LOOK_EVERY } else { HEARTBEAT_SPREAD / 2 }).await;
        let table = context.cache.routes();
        let has_key_index = context.feed.view.lock().has_key_index;
        if !(has_key_index || table.has_guarded_routes() || table.iter().len() > FEW_ROUTES)
            || !context.feed.view.lock().is_leader
        {
            continue;
        }
        let Ok(list) = members.list().await else { continue };
        context.feed.view.lock().reads_abridged =
            list.iter().all(|(_, member, _)| member.reads_abridged);
        context.feed.view.lock().reads_partial_keys =
            Some(list.iter().all(|(_, member, _)| member.reads_partial_keys));
        // A member whose routes Redis has lost will soon send them again.
        let sidecars = list.into_iter().filter(|(id, member, _)| *id != own_id && !member.command);
        let Some(theirs) = sidecars.map(|(.., routes)| routes).collect::<Option<Vec<_>>>() else {
            continue;
        };
        let is_unguarded = |route: &&Arc<Route>| {
            route.config.kind.is_guarded()
                && theirs
                    .iter()
                    .any(|it| it.get(&route.name).is_none_or(|it| it != route.fingerprint()))
        };
        let names = table.iter().filter(is_unguarded).map(|route| route.name.clone()).collect();
        let mut view = context.feed.view.lock();
        view.unguarded = view.is_leader.then_some(names);
    }
}
