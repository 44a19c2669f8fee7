//! `snowshed audit`. Invariant: a key counts as stale only if it held the same wrong value each
//! time, with the feed given time to catch up in between.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};

use super::terminal::{preview, say};
use crate::app::{FaultKind, Parts};
use crate::cache::{Coverage, KeyScanner, Priority, Route, RoutedKey, cached_value, is_same_value};
use crate::config::Config;
use crate::feed::{Announcer, follow_feed};
use crate::postgres::Purpose;
use crate::redis::Outage;

const SECOND_LOOKS: usize = 2;
const MOST_SUSPECTS: usize = 10_000;
/// Time for an application's own delete, or a fill that nobody vouches for, to pass.
const SETTLE: Duration = Duration::from_millis(1100);
const FEED_TIMEOUT: Duration = Duration::from_secs(60);

/// A key, and a digest of the value that it held.
type Suspect = (Bytes, [u8; 20]);

struct Audit<'a> {
    parts: &'a Parts,
    route: &'a Arc<Route>,
    repair: bool,
    checked: usize,
    stale: usize,
}

pub async fn audit(config: &Config, name: Option<&str>, repair: bool) -> Result<ExitCode> {
    let parts = Parts::connected(config, |kind| {
        matches!(kind, FaultKind::Broken | FaultKind::SecretExposed)
    })
    .await?;
    parts.share_budget().await;
    follow_feed(&parts.context.feed).await;
    let mut remaining = 0;
    for route in parts.routes(name)? {
        let (mut audit, mut suspects) =
            (Audit { parts: &parts, route, repair, checked: 0, stale: 0 }, Vec::new());
        let visit = async |page: Vec<RoutedKey>| {
            audit.checked += page.len();
            suspects.extend(audit.differing(page.into_iter().map(|it| it.key).collect()).await?);
            if suspects.len() >= MOST_SUSPECTS {
                audit.judge(std::mem::take(&mut suspects)).await
            } else {
                Ok(())
            }
        };
        KeyScanner {
            invalidator: parts.worker_cache.invalidator.clone(),
            table: parts.table.clone(),
        }
        .scan_values(std::slice::from_ref(route), &Outage::default(), visit)
        .await?;
        audit.judge(suspects).await?;
        let fate = if repair && audit.stale > 0 { ", now deleted" } else { "" };
        say(format_args!(
            "{}: {} keys checked, {} stale{fate}",
            route.name, audit.checked, audit.stale
        ));
        remaining += if repair { 0 } else { audit.stale };
    }
    Ok(if remaining == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Audit<'_> {
    async fn judge(&mut self, mut suspects: Vec<Suspect>) -> Result<()> {
        for _ in 0..SECOND_LOOKS {
            if !suspects.is_empty() {
                self.let_changes_land().await?;
                let earlier: std::collections::HashSet<_> = suspects.into_iter().collect();
                suspects =
                    self.differing(earlier.iter().map(|(key, _)| key.clone()).collect()).await?;
                suspects.retain(|suspect| earlier.contains(suspect));
            }
        }
        let stale: Vec<_> = suspects
            .into_iter()
            .map(|(key, _)| RoutedKey { route: self.route.clone(), key })
            .collect();
        stale.iter().for_each(|it| say(format_args!("stale: {}", preview(&it.key))));
        self.stale += stale.len();
        if self.repair {
            self.parts.worker_cache.invalidator.invalidate(&stale).await?;
            Announcer::new(&self.parts.context.cache, &self.parts.redis).announce(&stale).await?;
        }
        Ok(())
    }

    async fn let_changes_land(&self) -> Result<()> {
        let began = Instant::now();
        tokio::time::sleep(
            SETTLE + self.route.config.kind.serving().delete_again_after.unwrap_or_default(),
        )
        .await;
        while self.is_being_followed().await? && !self.has_feed_caught_up().await {
            tokio::time::sleep(SETTLE / 10).await;
            anyhow::ensure!(
                began.elapsed() < FEED_TIMEOUT,
                "the feed is too far behind to tell stale keys from changes in flight; try again later"
            );
        }
        Ok(())
    }

    /// Whether, after a short wait, everything committed before the call has been invalidated.
    async fn has_feed_caught_up(&self) -> bool {
        self.parts.context.feed.strict_reads.pass().await.era.is_some()
    }

    /// A leader that has frozen sends no heartbeat, but still holds the slot.
    async fn is_being_followed(&self) -> Result<bool> {
        let (context, database) = (&self.parts.context, self.parts.database()?);
        Ok(match self.route.coverage() {
            Coverage::Live | Coverage::Lagging => true,
            Coverage::Uncovered if context.feed.status().lag.is_none() => {
                let mut connection = database.connect(Purpose::Control).await?;
                let slots = connection.slots(&database.names).await?;
                connection.close().await;
                slots.iter().any(|slot| slot.holder.is_some())
            }
            Coverage::Uncovered | Coverage::Unfollowed => false,
        })
    }

    async fn differing(&self, keys: Vec<Bytes>) -> Result<Vec<Suspect>> {
        let batches = self.route.plan().is_ok_and(|plan| plan.batches());
        let at_once =
            if batches { 128 } else { self.parts.database()?.settings.limits.max_connections };
        let compared =
            futures_util::stream::iter(keys).map(|key| self.compare(key)).buffer_unordered(at_once);
        compared.try_filter_map(async |suspect| Ok(suspect)).try_collect().await
    }

    async fn compare(&self, key: Bytes) -> Result<Option<Suspect>> {
        let cache = &self.parts.context.cache;
        if !cache.routes().is_loadable(self.route, &key) {
            return Ok(None);
        }
        let (value_type, redis) = (
            self.route.config.kind.loading().value_type,
            self.parts.redis.in_db(self.route.config.db),
        );
        let cached = match cached_value(&redis, value_type, &key).await {
            Ok(Some(cached)) => cached,
            Err(failure) if failure.has_code("WRONGTYPE") => return Ok(None),
            other => return Ok(other.map(|_| None)?),
        };
        let deadline = Instant::now() + self.parts.database()?.settings.timeout;
        let current = cache
            .loads
            .load(self.route, &key, Priority::Normal, deadline)
            .await
            .with_context(|| format!("cannot load {}", preview(&key)))?;
        Ok((!current.is_some_and(|current| is_same_value(value_type, &current, &cached)))
            .then(|| (key, sha1_smol::Sha1::from(&cached).digest().bytes())))
    }
}
