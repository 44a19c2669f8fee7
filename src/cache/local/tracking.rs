//! Hears from Redis of every write to a local route's keys, whoever made it.
//!
//! Invariant: local values count only within one unbroken period in which every primary reports.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use tokio::sync::Notify;

use super::local_cache::LocalValue;
use crate::cache::cache::Cache;
use crate::problems::Problem;
use crate::redis::{Failure, Link, Observer, Profile, Sender, Ticket, Topology};
use crate::resp::{self, Protocol, Request};

const PING_EVERY: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(100);

pub async fn keep_tracking(cache: Arc<Cache>, topology: Arc<Topology>) {
    let Some(subscribe) = subscription(&cache) else { return };
    loop {
        let outcome = track(&cache, &topology, &subscribe).await;
        cache.local.restart_tracking(false);
        if let Err(failure) = outcome
            && !failure.is_outage()
        {
            let text = format!(
                "no key is served locally, because {failure}; allow CLIENT TRACKING for snowshed's user"
            );
            cache.metrics.problems.raise_briefly(Problem::Redis, "tracking", text);
        }
        tokio::time::sleep(RETRY).await;
    }
}

fn subscription(cache: &Cache) -> Option<Request> {
    let local = cache.routes.iter().filter(|route| route.config.local);
    let mut prefixes: Vec<_> = local.map(|route| route.config.key.prefix()).collect();
    // Redis refuses prefixes that overlap.
    prefixes.sort();
    prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
    prefixes.first()?;
    let head = ["CLIENT", "TRACKING", "ON", "BCAST"].map(str::as_bytes);
    let tail = prefixes.into_iter().flat_map(|prefix| [b"PREFIX", prefix]);
    Some(Request::new(&head.into_iter().chain(tail).collect::<Vec<_>>()))
}

/// Returns when the period ends.
async fn track(
    cache: &Arc<Cache>,
    topology: &Topology,
    subscribe: &Request,
) -> Result<(), Failure> {
    topology.check()?;
    let map = topology.map();
    let listener = Rc::new(InvalidationListener { cache: cache.clone(), closed: Notify::new() });
    let profile = Profile { credentials: topology.credentials(), db: 0, protocol: Protocol::Resp3 };
    let links: Vec<_> = map
        .nodes
        .iter()
        .map(|node| Link::open(node.clone(), Sender::Snowshed, &profile, Some(listener.clone())))
        .collect();
    let replies = try_join_all(links.iter().map(|link| link.call(subscribe.clone()))).await?;
    if let Some(refusal) = replies.iter().find(|reply| resp::is_error(reply)) {
        return Err(Failure::Error(resp::error_text(refusal).into()));
    }
    cache.local.restart_tracking(true);
    let same_nodes =
        || topology.map().nodes.iter().map(Arc::as_ptr).eq(map.nodes.iter().map(Arc::as_ptr));
    while same_nodes()
        && tokio::time::timeout(PING_EVERY, listener.closed.notified()).await.is_err()
    {
        try_join_all(links.iter().map(|link| link.call(Request::new(&["PING"])))).await?;
    }
    Ok(())
}

struct InvalidationListener {
    cache: Arc<Cache>,
    closed: Notify,
}

impl Observer for InvalidationListener {
    fn claim(&self, frame: &Bytes, _: Option<&Ticket>) -> bool {
        let Some(mut parts) = resp::elements(frame).filter(|_| frame.starts_with(b">")) else {
            return false;
        };
        let Some(keys) = parts.nth(1).and_then(resp::elements) else {
            // A flush names no keys.
            self.cache.local.restart_tracking(self.cache.local.tracking().is_some());
            return true;
        };
        let now = Instant::now();
        for key in keys.filter_map(resp::bulk_body) {
            // Redis does not say which database a key is in.
            for route in
                self.cache.routes.iter().filter(|it| it.config.local && it.config.key.matches(key))
            {
                // An expiry or our own fill is reported too, and is no reason to lose a last known
                // value.
                self.cache.local.forget_if(route, key, |entry| {
                    now < entry.fresh_until && !matches!(entry.value, LocalValue::LastKnown(_))
                });
            }
        }
        true
    }

    fn closed(&self, _: &Failure) {
        self.cache.local.restart_tracking(false);
        self.closed.notify_one();
    }
}
