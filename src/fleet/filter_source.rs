//! Gets a filter at the least cost to Postgres: from a peer, or else by the fleet's one scan.
//!
//! Invariant: whoever scans or stores a copy holds the filter's lock in Redis. If Redis fails,
//! the table is scanned all the same.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::filter_copy::{FilterCopy, Unusable};
use super::filter_scan::scan_for_filter;
use super::membership::Membership;
use crate::cache::{Coverage, Route};
use crate::context::Context;
use crate::feed::{ChangeStream, Head};
use crate::postgres::{Database, Error, Plan};
use crate::redis::{Client, Failure};
use crate::resp::Value;

/// How long peers have to take up a request.
const ANSWER_TIME: Duration = Duration::from_millis(400);
const LOCK_LIFE_MS: &[u8] = b"3000";
/// After a copy, so that the peers who heard the same request do not each store another.
const LOCK_AFTER_COPY_MS: &[u8] = b"500";
const RENEW_EVERY: Duration = Duration::from_secs(1);

pub struct FilterSource {
    context: Arc<Context>,
    database: Arc<Database>,
    membership: Rc<Membership>,
    redis: Client,
    stream: ChangeStream,
}

/// One route's search for a filter, over several attempts.
#[derive(Default)]
pub struct Search {
    /// Since when it has waited for a peer to take up a request.
    asked_at: Option<Instant>,
    refused_copy: Option<u64>,
    refusals: u32,
}

pub enum Obtained {
    NotYet,
    Copied,
    Scanned(Result<u64, Error>),
}

impl FilterSource {
    pub fn new(
        context: &Arc<Context>,
        database: &Arc<Database>,
        membership: &Rc<Membership>,
    ) -> Self {
        // A client of its own, so that large parts hold up no other command.
        let redis = Client::new(context.topology.clone());
        let stream = ChangeStream::new(&context.cache, &redis);
        Self {
            context: context.clone(),
            database: database.clone(),
            membership: membership.clone(),
            redis,
            stream,
        }
    }

    pub async fn obtain(&self, route: &Route, plan: &Plan, search: &mut Search) -> Obtained {
        // With no feed, a peer's filter may be as old as our own. And a peer of another build
        // may go on storing copies that are of no use.
        if route.coverage() != Coverage::Unfollowed && search.refusals < 3 {
            match self.obtain_in_turn(&self.copy(route, plan), plan, search).await {
                Ok(obtained) => return obtained,
                Err(failure) => tracing::debug!("no filter can be shared: {failure}"),
            }
        }
        Obtained::Scanned(
            scan_for_filter(route, plan, &self.database, &self.context.cache.metrics).await,
        )
    }

    async fn obtain_in_turn(
        &self,
        copy: &FilterCopy<'_>,
        plan: &Plan,
        search: &mut Search,
    ) -> Result<Obtained, Failure> {
        // The lock first: a copy that is stored between the two looks is then seen.
        let lock_life = self.redis.call(&[b"PTTL", &copy.key("lock")]).await?.integer();
        if lock_life == Some(-1) {
            // No sidecar made it, so none would ever remove it.
            self.extend_lock(copy, LOCK_AFTER_COPY_MS).await;
        }
        if let Some(header) = copy.header().await?.filter(|it| Some(it.id) != search.refused_copy) {
            match copy.adopt(&header).await {
                Ok(()) if copy.route.filter.is_overfull() => {}
                Ok(()) => {
                    self.context.cache.metrics.filter_copies.add(1);
                    return Ok(Obtained::Copied);
                }
                Err(Unusable::Redis(failure)) => return Err(failure),
                Err(why) => tracing::info!(
                    route = copy.route.name,
                    "discarded a copy of the filter, because {why}"
                ),
            }
            (search.refused_copy, search.refusals) = (Some(header.id), search.refusals + 1);
        }
        if lock_life != Some(-2) {
            search.asked_at = None;
            return Ok(Obtained::NotYet);
        }
        let has_peers = || self.membership.size.get() > 1;
        if has_peers() && search.asked_at.is_none() {
            self.ask(copy).await?;
            search.asked_at = Some(Instant::now());
        }
        if search.asked_at.is_some_and(|at| at.elapsed() < ANSWER_TIME) || !self.lock(copy).await? {
            return Ok(Obtained::NotYet);
        }
        let outcome = self
            .renewing(
                copy,
                scan_for_filter(copy.route, plan, &self.database, &self.context.cache.metrics),
            )
            .await;
        if has_peers() && copy.can_be_stored() {
            self.store(copy).await;
        } else {
            self.redis.call(&[b"DEL", &copy.key("lock")]).await.ok();
        }
        Ok(Obtained::Scanned(outcome))
    }

    async fn ask(&self, copy: &FilterCopy<'_>) -> Result<(), Failure> {
        let heard_at = self.context.feed.view.lock().wanted_filters.get(&copy.name).copied();
        if heard_at.is_none_or(|at| at.elapsed() > ANSWER_TIME) {
            let head = Head { wants_filter: Some(copy.name.clone()), ..Head::default() };
            self.stream.append(None, &[], &head).await?;
        }
        Ok(())
    }

    /// Stores a copy for each request that has been heard since `answered` says.
    pub async fn answer_requests(&self, answered: &mut BTreeMap<String, Instant>) {
        let wanted = self.context.feed.view.lock().wanted_filters.clone();
        if wanted == *answered {
            return;
        }
        for route in self.context.cache.routes().iter() {
            let Ok(plan) = route.plan() else { continue };
            let copy = self.copy(route, &plan);
            let is_new =
                wanted.get(&copy.name).is_some_and(|at| answered.get(&copy.name) != Some(at));
            if is_new && copy.can_be_stored() && self.lock(&copy).await.unwrap_or(false) {
                self.store(&copy).await;
            }
        }
        *answered = wanted;
    }

    async fn store(&self, copy: &FilterCopy<'_>) {
        if let Err(failure) = self.renewing(copy, copy.store()).await {
            tracing::info!(
                route = copy.route.name,
                "cannot store a copy of the filter, so peers will scan the table: {failure}"
            );
        }
        self.extend_lock(copy, LOCK_AFTER_COPY_MS).await;
    }

    async fn lock(&self, copy: &FilterCopy<'_>) -> Result<bool, Failure> {
        let words = [b"SET", &copy.key("lock")[..], b"", b"NX", b"PX", LOCK_LIFE_MS];
        Ok(self.redis.call(&words).await? != Value::Nil)
    }

    async fn extend_lock(&self, copy: &FilterCopy<'_>, life: &[u8]) {
        self.redis.call(&[b"SET", &copy.key("lock"), b"", b"PX", life]).await.ok();
    }

    async fn renewing<T>(&self, copy: &FilterCopy<'_>, work: impl Future<Output = T>) -> T {
        let renewing = async {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                self.extend_lock(copy, LOCK_LIFE_MS).await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = renewing => never,
        }
    }

    fn copy<'a>(&'a self, route: &'a Route, plan: &Plan) -> FilterCopy<'a> {
        let config = &route.config;
        let identity = serde_json::json!([
            route.name,
            route.fingerprint(),
            route.shadowed_by,
            plan.keys.as_ref().map(|keys| &keys.sql),
            format!("{:?} {:?}", config.rules, plan.codec.kinds().collect::<Vec<_>>()),
            config.false_positive_rate,
        ]);
        let name = sha1_smol::Sha1::from(identity.to_string()).hexdigest();
        FilterCopy { context: &self.context, redis: &self.redis, stream: &self.stream, route, name }
    }
}
