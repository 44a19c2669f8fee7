//! Which routes the leader vouches for, and the purges that stand between the others and that.
//!
//! Invariant: a route is covered only after a purge that began after the last reason for one.
//! An owed purge is simply a missing cover, so it survives the leader.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinHandle;

use super::Feed;
use super::journal::Cover;
use crate::cache::Reader;
use crate::postgres::Survey;
use crate::route::RouteId;

const RETRY: Duration = Duration::from_millis(500);

enum Account {
    Unfollowed,
    /// `again` is set when a new reason comes up while the purge runs.
    Purging {
        catalog: String,
        purge: Purge,
        again: bool,
    },
    Covered {
        catalog: String,
        epoch: u32,
    },
}

struct Purge(JoinHandle<()>);

impl Drop for Purge {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub struct Accounts {
    reader: Rc<Reader>,
    accounts: Vec<Account>,
    /// Routes that may be covered with no purge, as snowshed has never stored a lasting value.
    untouched: Vec<bool>,
}

impl Accounts {
    /// Keeps those of `inherited` whose settings are ours. With none, this is the very first run.
    pub fn new(
        feed: &Feed,
        reader: Rc<Reader>,
        inherited: Option<&BTreeMap<String, Cover>>,
    ) -> Self {
        let account = |(name, fingerprint): &(String, String)| match inherited
            .and_then(|covers| covers.get(name))
        {
            Some(cover) if cover.route == *fingerprint => {
                Account::Covered { catalog: cover.catalog.clone(), epoch: cover.epoch }
            }
            _ => Account::Unfollowed,
        };
        Self {
            reader,
            accounts: feed.identities.iter().map(account).collect(),
            untouched: vec![inherited.is_none(); feed.identities.len()],
        }
    }

    pub fn reconcile(&mut self, survey: &Survey) {
        for route in 0..self.accounts.len() {
            let catalog = survey.routes[route].fingerprint.clone();
            self.accounts[route] = match &self.accounts[route] {
                _ if !survey.is_following(route) => Account::Unfollowed,
                Account::Purging { catalog: known, .. }
                | Account::Covered { catalog: known, .. }
                    if *known == catalog =>
                {
                    continue;
                }
                _ if std::mem::take(&mut self.untouched[route]) => {
                    Account::Covered { catalog, epoch: fastrand::u32(..) }
                }
                _ => self.purge(route, catalog),
            };
        }
    }

    pub fn owe(&mut self, route: RouteId) {
        match &mut self.accounts[route] {
            Account::Unfollowed => self.untouched[route] = false,
            Account::Purging { again, .. } => *again = true,
            Account::Covered { catalog, .. } => {
                let catalog = std::mem::take(catalog);
                self.accounts[route] = self.purge(route, catalog);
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
            self.accounts[route] = match (purge.0.is_finished(), again) {
                (false, _) => continue,
                (true, true) => self.purge(route, catalog.clone()),
                (true, false) => {
                    purged.push(route);
                    Account::Covered { catalog: catalog.clone(), epoch: fastrand::u32(..) }
                }
            };
        }
        purged
    }

    pub fn covers(&self, feed: &Feed) -> BTreeMap<String, Cover> {
        let cover = |((name, route), account): (&(String, String), &Account)| match account {
            Account::Covered { catalog, epoch } => Some((
                name.clone(),
                Cover { route: route.clone(), catalog: catalog.clone(), epoch: *epoch },
            )),
            _ => None,
        };
        feed.identities.iter().zip(&self.accounts).filter_map(cover).collect()
    }

    fn purge(&self, route: RouteId, catalog: String) -> Account {
        let reader = self.reader.clone();
        let purge = tokio::task::spawn_local(async move {
            let (name, mut has_complained) = (reader.cache.routes[route].config.name(), false);
            while let Err(failure) = reader.purge(route).await {
                if !std::mem::replace(&mut has_complained, true) {
                    tracing::warn!(
                        route = name,
                        "a purge failed, and will be tried until it succeeds: {failure}"
                    );
                }
                tokio::time::sleep(RETRY).await;
            }
            tracing::debug!(route = name, "purged");
        });
        Account::Purging { catalog, purge: Purge(purge), again: false }
    }
}
