//! Keeps this process on the fleet's list, and gives the queue of loads its share of the budget.
//!
//! Invariant: while Redis cannot be asked, it takes an equal share of the fleet as last known.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::members::{Member, Members, Routes};
use super::rollout_watch::watch_rollouts;
use super::share::{Share, ShareClaim, Totals};
use crate::context::Context;
use crate::redis::Client;

const WHILE_IDLE: Duration = Duration::from_secs(1);
const WHILE_BUSY: Duration = Duration::from_millis(250);
const SHORTEST_REST: Duration = Duration::from_millis(100);
/// Neither `/status`, a start nor an exit waits longer for Redis.
const PATIENCE: Duration = Duration::from_millis(300);

pub struct Membership {
    context: Arc<Context>,
    members: Rc<Members>,
    id: String,
    name: String,
    share: RefCell<Share>,
    announced_at: Cell<Instant>,
    /// The digest of the routes that Redis is known to have.
    listed_routes: RefCell<String>,
    has_left: Cell<bool>,
    last_list: RefCell<Vec<MemberStatus>>,
    /// In queries a second, if there is a fleet budget.
    pub granted: Cell<Option<f64>>,
    pub size: Cell<usize>,
    /// Whether this process serves no clients.
    pub is_command: Cell<bool>,
}

/// One entry of `fleet` in `/status`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MemberStatus {
    pub name: String,
    pub version: String,
    pub is_this_sidecar: bool,
    pub leader: bool,
    pub fleet_queries_per_second: Option<u32>,
    pub share: Option<f64>,
    /// The routes that it has and this sidecar has not, the reverse, and those with other SQL.
    pub extra_routes: BTreeSet<String>,
    pub missing_routes: BTreeSet<String>,
    pub changed_routes: BTreeSet<String>,
}

impl Membership {
    pub fn new(context: &Arc<Context>, redis: &Client) -> Rc<Self> {
        let host = gethostname::gethostname();
        Rc::new(Self {
            context: context.clone(),
            members: Rc::new(Members::new(&context.cache.keyspace, redis)),
            id: format!("{:016x}", fastrand::u64(..)),
            name: format!("{}/{}", host.display(), std::process::id()),
            share: RefCell::default(),
            announced_at: Cell::new(Instant::now()),
            listed_routes: RefCell::default(),
            has_left: Cell::new(false),
            last_list: RefCell::default(),
            granted: Cell::new(None),
            size: Cell::new(0),
            is_command: Cell::new(false),
        })
    }

    pub async fn join(self: &Rc<Self>) {
        self.take_equal_share();
        // The first answer tells the fleet's size, and the second claim goes by it.
        let joining = async {
            self.announce().await;
            self.announce().await;
        };
        timeout(PATIENCE, joining).await.ok();
        let this = self.clone();
        tokio::task::spawn_local(async move {
            loop {
                let is_busy = this.budget().is_some_and(|it| this.share.borrow().is_busy(it));
                let pause = if is_busy { WHILE_BUSY } else { WHILE_IDLE };
                sleep(SHORTEST_REST).await;
                // With no fleet budget, a shortage is nothing to tell.
                match this.budget() {
                    Some(_) => drop(
                        timeout(
                            pause - SHORTEST_REST,
                            this.context.cache.loads.shortage.notified(),
                        )
                        .await,
                    ),
                    None => sleep(pause - SHORTEST_REST).await,
                }
                if this.has_left.get() {
                    return;
                }
                this.announce().await;
            }
        });
        tokio::task::spawn_local(watch_rollouts(
            self.context.clone(),
            self.members.clone(),
            self.id.clone(),
        ));
    }

    pub async fn leave(&self) {
        if !self.has_left.replace(true) && self.size.get() > 0 {
            let (nobody, nothing) = (Member::default(), ShareClaim::default());
            timeout(PATIENCE, self.members.announce(&self.id, &nobody, &nothing, None)).await.ok();
        }
    }

    /// The last that Redis gave, if it gives none now.
    pub async fn list(&self) -> Vec<MemberStatus> {
        if self.size.get() > 0
            && let Ok(Ok(members)) = timeout(PATIENCE, self.members.list()).await
        {
            let ours = self.routes();
            let status = |(id, member, routes): (String, Member, Option<Routes>)| {
                MemberStatus::new(member, id == self.id, routes.as_ref().unwrap_or(&ours), &ours)
            };
            let mut list: Vec<_> = members.into_iter().map(status).collect();
            list.sort_by(|a, b| a.name.cmp(&b.name));
            self.last_list.replace(list);
        }
        self.last_list.borrow().clone()
    }

    fn budget(&self) -> Option<f64> {
        self.context.cache.loads.limits().fleet_queries_per_second.map(f64::from)
    }

    fn routes(&self) -> Routes {
        self.context
            .cache
            .routes()
            .iter()
            .map(|it| (it.name.clone(), it.fingerprint().into()))
            .collect()
    }

    async fn announce(&self) {
        let (Context { cache, feed, .. }, now) = (&*self.context, Instant::now());
        self.share
            .borrow_mut()
            .note_usage(cache.loads.take_usage(), now - self.announced_at.replace(now));
        let (budget, routes) = (self.budget(), self.routes());
        let claim = budget.map(|it| self.share.borrow().claim(it)).unwrap_or_default();
        let is_probing = feed.strict_reads.has_probed_lately(now);
        let member = Member {
            name: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            leader: self.context.feed.view.lock().is_leader,
            command: self.is_command.get(),
            reads_abridged: true,
            reads_partial_keys: true,
            routes: sha1_smol::Sha1::from(serde_json::json!(routes).to_string()).hexdigest(),
            budget: budget.unwrap_or(0.0) as u32,
            totals: Totals {
                count: 1.0,
                sharing: budget.is_some().into(),
                probing: is_probing.into(),
                base: claim.base,
                excess: claim.excess,
                share: claim.wanted,
            },
        };
        let routes = Some(&routes).filter(|_| *self.listed_routes.borrow() != member.routes);
        match self.members.announce(&self.id, &member, &claim, routes).await {
            Ok(grant) => {
                let is_known = grant.was_listed || routes.is_some();
                self.listed_routes.replace(if is_known { member.routes } else { String::new() });
                self.share.borrow_mut().note_others(grant.others, Instant::now());
                self.size.set((grant.others.count as usize).saturating_add(1));
                cache.lease_waiters.other_sidecars.store(grant.others.count as usize, Relaxed);
                feed.strict_reads.set_other_probers(Some(grant.others.probing as usize));
                self.take(budget.and(self.budget()).map(|budget| budget * grant.share));
            }
            Err(failure) => {
                self.share.borrow_mut().note_outage();
                feed.strict_reads.set_other_probers(None);
                self.take_equal_share();
                if budget.is_some() {
                    cache.report_refusal(&failure);
                }
            }
        }
    }

    fn take_equal_share(&self) {
        self.take(self.budget().map(|budget| budget * self.share.borrow().equal()));
    }

    fn take(&self, share: Option<f64>) {
        self.granted.set(share);
        share.inspect(|share| self.context.cache.loads.set_rate(*share));
    }
}

impl MemberStatus {
    fn new(member: Member, is_this_sidecar: bool, theirs: &Routes, ours: &Routes) -> Self {
        let only_in = |one: &Routes, other: &Routes| {
            one.keys().filter(|name| !other.contains_key(*name)).cloned().collect()
        };
        let differs = |name: &&String| ours.get(*name).is_some_and(|it| *it != theirs[*name]);
        let budget = Some(member.budget).filter(|it| *it > 0);
        Self {
            name: member.name,
            version: member.version,
            is_this_sidecar,
            leader: member.leader,
            fleet_queries_per_second: budget,
            share: budget.map(|it| (member.totals.share * f64::from(it) * 10.0).round() / 10.0),
            extra_routes: only_in(theirs, ours),
            missing_routes: only_in(ours, theirs),
            changed_routes: theirs.keys().filter(differs).cloned().collect(),
        }
    }
}
