//! Records the routes that this sidecar serves, and clears up after those that no leader will:
//! a route that has left every config, and one that has lost its feed.
//!
//! Invariant: one sidecar at a time clears up, and only after a route that every member has been
//! seen to lack, or that has been without a feed, for a while.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::members::{Members, Routes};
use super::served_routes::{Records, ServedRoute, ServedRoutes};
use crate::cache::{Invalidator, KeyScanner, Route, RouteTable, Standing, ensure_keys_are_known};
use crate::context::Context;
use crate::feed::LeaderError;
use crate::postgres::{Database, Error, Purpose, unpublish_table};
use crate::redis::{Client, Failure};
use crate::resp::Value;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The others take the turn if its holder has not renewed it by then.
const TURN_MS: &[u8] = b"2500";
const LATELY_MS: &[u8] = b"3600000";
/// Longer than a sidecar takes to join the list of members, or to find that the feed is gone.
const GRACE: Duration = Duration::from_secs(3);

struct RouteUpkeep {
    context: Arc<Context>,
    database: Arc<Database>,
    redis: Client,
    served: ServedRoutes,
    members: Members,
    /// The records that this sidecar has stored, or found stored.
    stored: BTreeSet<String>,
    /// Since when each record has seemed to need clearing up.
    due: BTreeMap<String, Instant>,
    /// The members' routes, and the standing of its own, at the last look.
    seen: Option<(Vec<Routes>, BTreeMap<String, Standing>)>,
}

pub async fn keep_served_routes(context: Arc<Context>, database: Arc<Database>, redis: Client) {
    let keyspace = &context.cache.keyspace;
    let (served, members) = (ServedRoutes::new(keyspace, &redis), Members::new(keyspace, &redis));
    let (turn, own_id) = (keyspace.feed("upkeep"), format!("{:x}", fastrand::u64(..)));
    let (stored, due, seen) = Default::default();
    let mut upkeep =
        RouteUpkeep { context, database, redis: redis.clone(), served, members, stored, due, seen };
    let take_turn = async || {
        let holder =
            redis.call(&[b"SET", &turn, own_id.as_bytes(), b"NX", b"GET", b"PX", TURN_MS]).await?;
        let is_ours = holder == Value::Nil || holder.text() == own_id.as_bytes();
        if is_ours {
            redis.call(&[b"SET", &turn, own_id.as_bytes(), b"PX", TURN_MS]).await?;
        }
        Ok::<_, Failure>(is_ours)
    };
    let keep_turn = async || loop {
        tokio::time::sleep(LOOK_EVERY).await;
        take_turn().await.ok();
    };
    for round in 0_u64.. {
        // Redis may have lost them, and the holder of the turn may have other routes.
        if round.is_multiple_of(30) {
            (upkeep.stored, upkeep.seen) = Default::default();
        }
        let outcome = match upkeep.record_routes().await.and(take_turn().await) {
            Ok(true) => {
                tokio::select! { outcome = upkeep.clear_up() => outcome, never = keep_turn() => never }
            }
            other => {
                (upkeep.due, upkeep.seen) = Default::default();
                other.map(drop).map_err(From::from)
            }
        };
        if let Err(error) = outcome {
            tracing::debug!("cannot keep the list of routes: {error}");
            upkeep.seen = None;
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

impl RouteUpkeep {
    async fn record_routes(&mut self) -> Result<(), Failure> {
        let table = self.context.cache.routes();
        let admitted = table.iter().filter(|it| it.is_admitted.load(SeqCst));
        let mut lacking: BTreeMap<_, _> = admitted.map(|it| (ServedRoute::field(it), it)).collect();
        self.stored.retain(|field| lacking.remove(field).is_some());
        if lacking.is_empty() {
            return Ok(());
        }
        let Records(records) = self.served.list().await?;
        for (field, route) in lacking {
            if let Some(record) = ServedRoute::of(route).filter(|_| !records.contains_key(&field)) {
                self.served.store(&field, &record).await?;
            }
            self.stored.insert(field);
        }
        Ok(())
    }

    async fn clear_up(&mut self) -> Result<(), LeaderError> {
        let earlier = std::mem::take(&mut self.due);
        let ran = self.context.cache.keyspace.feed("ran");
        let last_run = [&b"SET"[..], &ran, b"", b"GET", b"PX", LATELY_MS];
        let has_run_lately = self.redis.call(&last_run).await? != Value::Nil;
        let members = self.members.list().await?;
        // A member whose routes Redis has lost will soon send them again.
        let Some(configs) = members.into_iter().map(|(.., it)| it).collect::<Option<Vec<Routes>>>()
        else {
            return Ok(());
        };
        let table = self.context.cache.routes();
        let own: BTreeMap<_, _> = table.iter().map(|it| (ServedRoute::field(it), it)).collect();
        // The records are long, so they are read only when something may have come due.
        let seen = (
            configs.clone(),
            own.iter().map(|(field, it)| (field.clone(), it.standing())).collect(),
        );
        let is_sound = own.values().all(|it| it.standing() == Standing::Sound);
        if self.seen.replace(seen) == self.seen && has_run_lately && is_sound && earlier.is_empty()
        {
            return Ok(());
        }
        let Records(records) = self.served.list().await?;
        self.stored.retain(|field| records.contains_key(field));
        let is_in_use = |field: &String, it: &ServedRoute| {
            own.contains_key(field)
                || configs.iter().any(|routes| routes.get(&it.name) == Some(&it.fingerprint))
        };
        let has_leader = self.context.feed.view.lock().is_beating(Instant::now());
        for (field, record) in &records {
            let lost = own.get(field).filter(|it| {
                it.expects_feed()
                    && it.standing() != Standing::Sound
                    && !it.config.kind.is_observed()
            });
            if own.contains_key(field) && lost.is_none() && record.is_purged {
                self.served.store(field, &record.with_purged(false)).await?;
            }
            let lost = lost.filter(|_| !has_leader && !record.is_purged);
            if lost.is_none() && is_in_use(field, record) {
                continue;
            }
            let since = earlier.get(field).copied().unwrap_or_else(Instant::now);
            self.due.insert(field.clone(), since);
            match lost {
                // By now its keys may mean something else to the application.
                None if !has_run_lately => {
                    self.served.store(field, &record.with_purged(true)).await?
                }
                _ if since.elapsed() < GRACE => {}
                Some(route) => {
                    self.purge(route, table.clone(), "it has lost its feed").await?;
                    self.served.store(field, &record.with_purged(true)).await?;
                }
                // There is no telling yet which tables the other routes need.
                None if table.iter().any(|it| {
                    it.expects_feed() && it.standing() == Standing::Sound && it.plan().is_err()
                }) => {}
                None => {
                    self.purge_removed(record, &table).await?;
                    let kept = records.iter().filter(|(field, it)| is_in_use(field, it));
                    let own_tables = table.iter().flat_map(|it| it.tables());
                    let kept: BTreeSet<_> =
                        kept.flat_map(|(_, it)| it.tables.clone()).chain(own_tables).collect();
                    self.unpublish(&record.tables, &kept).await?;
                    self.served.remove(field).await?;
                }
            }
        }
        Ok(())
    }

    /// The leader purges a followed route that takes its place, and nobody a client-loaded one.
    async fn purge_removed(&self, record: &ServedRoute, table: &RouteTable) -> Result<(), Failure> {
        let Some(mut removed) = record.stand_in().filter(|_| !record.is_purged) else {
            return Ok(());
        };
        let is_successor = |it: &&Arc<Route>| it.name == record.name;
        if let Some(successor) = table.iter().find(is_successor) {
            if successor.expects_feed() || successor.config.kind.is_observed() {
                return Ok(());
            }
            // The user may have changed these to say that some keys are not the route's.
            removed.rules.clone_from(&successor.config.rules);
            removed.rules.iter_mut().for_each(|rule| rule.ignores_case = false);
            removed.except.clone_from(&successor.config.except);
        }
        let others = table.iter().filter(|it| !is_successor(it)).map(|it| it.config.clone());
        let table = Arc::new(table.followed_by(&others.chain([removed]).collect::<Vec<_>>(), None));
        let Some(route) = table.iter().last() else { return Ok(()) };
        route.evidence.remember_kinds(&route.config, &record.kinds);
        self.purge(route, table.clone(), "it has been removed, or has other SQL").await
    }

    async fn purge(
        &self,
        route: &Arc<Route>,
        table: Arc<RouteTable>,
        cause: &str,
    ) -> Result<(), Failure> {
        ensure_keys_are_known(route)?;
        tracing::info!(route = route.name, "purging the route, because {cause}");
        let invalidator = Invalidator::new(&self.context.cache, &self.redis);
        KeyScanner { invalidator, table }.purge_by_scan(std::slice::from_ref(route)).await?;
        route.metrics.purges.add(1);
        Ok(())
    }

    /// A published table refuses updates once it has lost its primary key.
    async fn unpublish(
        &self,
        tables: &[String],
        kept: &BTreeSet<String>,
    ) -> Result<(), LeaderError> {
        if tables.iter().all(|it| kept.contains(it)) {
            return Ok(());
        }
        let (mut connection, names) =
            (self.database.connect(Purpose::Control).await?, &self.database.names);
        if connection.server(names).await?.publication.is_some_and(|it| it.owned) {
            let mut published = BTreeSet::new();
            for table in tables.iter().chain(kept) {
                let family = match connection.family(table, names).await {
                    Err(error) if error.is_permanent() => Arc::default(),
                    family => family?,
                };
                for member in family.iter().filter(|it| !it.memberships.is_empty()) {
                    if kept.contains(table) {
                        published.remove(&member.name)
                    } else {
                        published.insert(member.name.clone())
                    };
                }
            }
            for table in published {
                match connection.change(&unpublish_table(names, &table)).await {
                    Ok(()) => tracing::info!(
                        table,
                        "removed a table that no route follows from the publication"
                    ),
                    Err(error @ Error::Said { .. }) => {
                        tracing::warn!(table, "cannot unpublish a table: {error}")
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
        connection.close().await;
        Ok(())
    }
}
