//! `snowshed warm`. Invariant: it fills only while the feed would invalidate what it fills, so
//! with no sidecar running it leads the feed itself.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use bytes::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::{Semaphore, watch};

use super::terminal::{complain, say};
use crate::app::Parts;
use crate::cache::{Coverage, Route, Warmed};
use crate::config::Config;
use crate::feed::{ChangeStream, end_trial, start_feed};
use crate::postgres::{Connection, Purpose};

const FEED_TIMEOUT: Duration = Duration::from_secs(30);
const MOST_AT_ONCE: usize = 1024;
const TRIES: u32 = 3;

#[derive(Default)]
struct Counts {
    filled: Cell<u64>,
    skipped: Cell<u64>,
    failed: Cell<u64>,
    last_failure: RefCell<Arc<str>>,
}

pub async fn warm(config: &Config, name: Option<&str>) -> Result<()> {
    let parts = Parts::connected(config, |_| true).await?;
    parts.share_budget().await;
    let stream = ChangeStream::new(&parts.context.cache, &parts.redis);

    let can_list_keys = |route: &&Arc<Route>| {
        route.config.key.placeholders().is_empty()
            || route.with_plan(|plan| plan.keys.is_some()).unwrap_or(route.config.can_list_keys())
    };
    let (routes, unlisted): (Vec<_>, Vec<_>) =
        parts.routes(name)?.into_iter().partition(can_list_keys);
    for route in unlisted {
        complain(format_args!(
            "{}: skipped, as it has no `keys`: a query that lists every key's columns",
            route.name
        ));
    }
    for route in parts.table.iter().filter(|it| name.is_none() && !it.config.kind.is_sql()) {
        complain(format_args!(
            "{}: skipped, as only the application can build its values",
            route.name
        ));
    }
    if routes.is_empty() {
        bail!("no route can be warmed");
    }
    let (stop, stopped) = watch::channel(false);
    start_feed(&parts.context.feed, &parts.redis).await;
    let election = parts.plan_and_stand(stopped);
    let mut outcome = Ok(());
    for route in routes {
        outcome = outcome.and(warm_route(&parts, route).await);
    }
    let status = parts.context.feed.status();
    if status.is_leader && status.durable == Some(false) {
        complain(
            "warning: with no sidecar running and no durable slot, the next to start will purge these keys; run `snowshed setup` first",
        );
    }
    stop.send_replace(true);
    if let Some(election) = election {
        tokio::time::timeout(Duration::from_secs(3), election).await.ok();
        end_trial(parts.database()?, &stream, true).await;
    }
    outcome
}

async fn warm_route(parts: &Parts, route: &Arc<Route>) -> Result<()> {
    let (database, began) = (parts.database()?, Instant::now());
    let name = &route.name;
    while route.coverage() == Coverage::Uncovered {
        if began.elapsed() > FEED_TIMEOUT {
            bail!(
                "the feed does not cover {name}, so its keys would last a second; do the sidecars run this same config?"
            );
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let plan = route.plan().map_err(|why| anyhow!("{name}: {why}"))?;
    let has_one_key = route.config.key.placeholders().is_empty();
    let listing = async |connection: &mut Connection| match has_one_key {
        true => Ok(1),
        false => {
            let keys = connection.count_keys(&plan).await?;
            connection.open_keys(&plan).await.map(|()| keys)
        }
    };
    let (keys, mut connection) =
        database.giving_way(None, database.connect(Purpose::Scan).await?, listing).await?;
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len} keys, {eta} left")?;
    let bar = ProgressBar::new(keys).with_style(style).with_message(name.clone());

    // No more at once than the budget can serve well inside the timeout.
    let queries = f64::from(database.settings.limits.max_queries_per_second)
        * database.settings.timeout.as_secs_f64()
        / 4.0;
    let at_once = (queries as usize).clamp(1, database.settings.limits.max_connections * 4)
        * if plan.batches() { 64 } else { 1 };
    let at_once = at_once.min(MOST_AT_ONCE);
    let (turns, counts) = (Arc::new(Semaphore::new(at_once)), Rc::new(Counts::default()));
    let visit = async |key: Bytes| {
        let turn = turns.clone().acquire_owned().await;
        let (filler, route, counts, bar) =
            (parts.worker_cache.filler.clone(), route.clone(), counts.clone(), bar.clone());
        tokio::task::spawn_local(async move {
            let mut outcome = filler.warm(&route, &key).await;
            for _ in 1..TRIES {
                // Once keys have failed for good, the cause is not a passing one.
                if matches!(outcome, Warmed::Failed(_)) && counts.failed.get() == 0 {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    outcome = filler.warm(&route, &key).await;
                }
            }
            counts.record(outcome);
            bar.inc(1);
            drop(turn);
        });
    };
    if has_one_key {
        visit(route.config.key.sample("").into()).await;
    } else {
        while let Some(keys) = connection.next_keys(&plan).await? {
            for key in keys {
                route.note_row(&key);
                visit(key.into()).await;
            }
        }
    }
    connection.close().await;
    drop(turns.acquire_many(at_once as u32).await);
    bar.finish_and_clear();
    let (filled, skipped, seconds) =
        (counts.filled.get(), counts.skipped.get(), began.elapsed().as_secs_f64());
    say(format_args!(
        "{name}: filled {filled} keys in {seconds:.1} s; {skipped} were there already or have no value"
    ));
    match counts.failed.get() {
        0 => Ok(()),
        failed => {
            bail!("{name}: {failed} keys failed, the last because {}", counts.last_failure.borrow())
        }
    }
}

impl Counts {
    fn record(&self, outcome: Warmed) {
        let count = match outcome {
            Warmed::Filled => &self.filled,
            Warmed::Skipped => &self.skipped,
            Warmed::Failed(why) => {
                self.last_failure.replace(why);
                &self.failed
            }
        };
        count.update(|count| count + 1);
    }
}
