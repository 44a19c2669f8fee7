//! Which routes the leader vouches for, and the purges that stand between the others and that.
//!
//! Invariant: a route is covered only after a purge that began after the last reason for one.
//! An owed purge is simply a missing cover, so it survives the leader.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::watch;

use super::election::Candidate;
use super::journal::{Cover, Inheritance};
use super::purge::{Purge, Start};
use crate::postgres::Survey;
use crate::route::RouteId;

const LONGEST_REST: Duration = Duration::from_secs(1);

enum Account {
    Unfollowed,
    /// With no `catalog`, the route has just stopped being followed. `again` is set when a new
    /// reason comes up while the purge runs.
    Purging {
        catalog: Option<String>,
        purge: Purge,
        again: bool,
    },
    Covered {
        catalog: String,
        epoch: u32,
    },
}

pub struct Accounts<'a> {
    candidate: &'a Candidate,
    accounts: Vec<Account>,
    /// Routes that may be covered with no purge, as snowshed has never stored a lasting value.
    untouched: Vec<bool>,
    pub heartbeats: watch::Sender<()>,
}

impl<'a> Accounts<'a> {
    /// Keeps the inherited covers whose settings are ours.
    pub fn new(candidate: &'a Candidate, Inheritance { ledger, unfollowed }: &Inheritance) -> Self {
        let identities = &candidate.feed.identities;
        let account = |(name, fingerprint): &(String, String)| match ledger
            .as_ref()
            .and_then(|ledger| ledger.covers.get(name))
        {
            Some(cover) if cover.route == *fingerprint => {
                Account::Covered { catalog: cover.catalog.clone(), epoch: cover.epoch }
            }
            _ => Account::Unfollowed,
        };
        let untouched = identities
            .iter()
            .map(|(name, _)| ledger.is_none() && !unfollowed.contains(name))
            .collect();
        Self {
            candidate,
            accounts: identities.iter().map(account).collect(),
            untouched,
            heartbeats: watch::Sender::new(()),
        }
    }

    pub fn reconcile(&mut self, survey: &Survey) {
        for (route, footing) in survey.routes.iter().enumerate() {
            let catalog = survey.is_following(route).then(|| footing.fingerprint.clone());
            self.untouched[route] &= survey.can_follow(route);
            self.accounts[route] = match (&self.accounts[route], catalog) {
                (Account::Unfollowed, None) => continue,
                (Account::Covered { catalog: known, .. }, Some(catalog)) if *known == catalog => {
                    continue;
                }
                (Account::Purging { catalog: known, .. }, catalog) if *known == catalog => continue,
                (_, Some(catalog)) if std::mem::take(&mut self.untouched[route]) => {
                    Account::Covered { catalog, epoch: fastrand::u32(..) }
                }
                (_, catalog) => {
                    let tables =
                        footing.families.iter().flatten().map(|table| table.name.clone()).collect();
                    let (heartbeats, database) =
                        (self.heartbeats.subscribe(), self.candidate.database.clone());
                    self.purge(route, catalog, Start::OnceSettled { heartbeats, database, tables })
                }
            };
        }
    }

    pub fn owe(&mut self, route: RouteId) {
        match &mut self.accounts[route] {
            Account::Unfollowed => self.untouched[route] = false,
            Account::Purging { again, .. } => *again = true,
            Account::Covered { catalog, .. } => {
                let catalog = Some(std::mem::take(catalog));
                self.accounts[route] = self.purge(route, catalog, Start::After(Duration::ZERO));
            }
        }
    }

    pub fn owe_everything(&mut self, why: &str) {
        tracing::warn!("purging every followed route, because {why}");
        (0..self.accounts.len()).for_each(|route| self.owe(route));
    }

    /// Starts each purge that is running over again.
    pub fn doubt_purges(&mut self) {
        for account in &mut self.accounts {
            if let Account::Purging { again, .. } = account {
                *again = true;
            }
        }
    }

    pub fn is_covered(&self, route: RouteId) -> bool {
        matches!(self.accounts[route], Account::Covered { .. })
    }

    /// Covers the routes whose purges are done, and gives them.
    pub fn collect(&mut self) -> Vec<RouteId> {
        let mut purged = Vec::new();
        for route in 0..self.accounts.len() {
            let Account::Purging { catalog, purge, again } = &self.accounts[route] else {
                continue;
            };
            self.accounts[route] = match catalog.clone() {
                _ if !purge.is_done() => continue,
                // A route that changes all the time must not keep Redis scanning all the time.
                catalog if *again => self.purge(
                    route,
                    catalog,
                    Start::After(purge.began.elapsed().min(LONGEST_REST)),
                ),
                None => Account::Unfollowed,
                Some(catalog) => {
                    purged.push(route);
                    Account::Covered { catalog, epoch: fastrand::u32(..) }
                }
            };
        }
        purged
    }

    pub fn covers(&self) -> BTreeMap<String, Cover> {
        let cover = |((name, route), account): (&(String, String), &Account)| match account {
            Account::Covered { catalog, epoch } => Some((
                name.clone(),
                Cover { route: route.clone(), catalog: catalog.clone(), epoch: *epoch },
            )),
            _ => None,
        };
        self.candidate.feed.identities.iter().zip(&self.accounts).filter_map(cover).collect()
    }

    fn purge(&self, route: RouteId, catalog: Option<String>, start: Start) -> Account {
        Account::Purging {
            catalog,
            purge: Purge::spawn(self.candidate.reader.clone(), route, start),
            again: false,
        }
    }
}
