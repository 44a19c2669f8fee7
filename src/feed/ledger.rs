//! Which routes the leader vouches for, and the purges that stand between the others and that.
//!
//! Invariant: a route is covered only after a purge that began after the last reason for one.
//! An owed purge is simply a missing cover, so it survives the leader.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::election::Candidate;
use super::journal::{Basis, Cover, Inheritance};
use super::purge::{Purge, Start, Writers};
use crate::postgres::Survey;
use crate::route::RouteId;

const LONGEST_REST: Duration = Duration::from_secs(1);
/// A route that is purged again and again for one cause is logged this often.
const LOG_EVERY: Duration = Duration::from_secs(60);

enum Account {
    Unfollowed,
    /// With no `basis`, the route has just stopped being followed. `again` is set when a new
    /// reason comes up while the purge runs.
    Purging {
        basis: Option<Basis>,
        purge: Purge,
        again: bool,
    },
    Covered {
        basis: Basis,
        epoch: u32,
    },
}

pub struct Accounts<'a> {
    candidate: &'a Candidate,
    accounts: Vec<Account>,
    /// Routes that may be covered with no purge, as snowshed has never stored a lasting value.
    untouched: Vec<bool>,
    /// Why each route was last purged, and when that was logged.
    causes: Vec<Option<(&'static str, Instant)>>,
    /// Why each route is not followed, if it is not.
    obstacles: Vec<Option<String>>,
    /// Why a route has no cover to inherit.
    first_cause: &'static str,
    writers: Weak<Writers>,
    pub heartbeats: watch::Sender<()>,
}

impl<'a> Accounts<'a> {
    /// Keeps the inherited covers whose settings are ours, unless there is a `doubt` of them all.
    pub fn new(
        candidate: &'a Candidate,
        Inheritance { ledger, unfollowed }: &Inheritance,
        doubt: Option<&'static str>,
    ) -> Self {
        let identities = &candidate.feed.identities;
        let covers = ledger.as_ref().filter(|_| doubt.is_none()).map(|ledger| &ledger.covers);
        let account =
            |(name, fingerprint): &(String, String)| match covers.and_then(|all| all.get(name)) {
                Some(cover) if cover.route == *fingerprint => {
                    Account::Covered { basis: cover.basis.clone(), epoch: cover.epoch }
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
            causes: vec![None; identities.len()],
            obstacles: vec![None; identities.len()],
            first_cause: doubt.unwrap_or("it is new, has other SQL, or was not followed"),
            writers: Weak::new(),
            heartbeats: watch::Sender::new(()),
        }
    }

    pub fn reconcile(&mut self, survey: &Survey) {
        for (route, footing) in survey.routes.iter().enumerate() {
            let basis = survey.is_following(route).then(|| Basis {
                catalog: footing.fingerprint.clone(),
                definitions: footing.definitions.clone(),
            });
            self.untouched[route] &= survey.can_follow(route);
            self.obstacles[route] = footing.own_obstacles().into_iter().next().or_else(|| {
                let table = footing.unpublished.first()?;
                Some(format!(
                    "{table} cannot be published until the transactions that have written to it end"
                ))
            });
            let cause = match (&mut self.accounts[route], &basis) {
                (Account::Unfollowed | Account::Purging { basis: None, .. }, None) => continue,
                (_, None) => "its changes can no longer be followed",
                (
                    Account::Covered { basis: known, .. }
                    | Account::Purging { basis: Some(known), .. },
                    Some(basis),
                ) => {
                    if !known.differs_from(basis) {
                        known.definitions = basis.definitions.clone().or(known.definitions.take());
                        continue;
                    }
                    if known.catalog == basis.catalog {
                        "a function, view, type or setting that it uses has changed"
                    } else {
                        "one of its tables was altered, rewritten or truncated"
                    }
                }
                (account, Some(basis)) if std::mem::take(&mut self.untouched[route]) => {
                    *account = Account::Covered { basis: basis.clone(), epoch: fastrand::u32(..) };
                    continue;
                }
                _ => self.first_cause,
            };
            let tables =
                footing.families.iter().flatten().map(|table| table.name.clone()).collect();
            let start = Start::OnceSettled {
                heartbeats: self.heartbeats.subscribe(),
                writers: self.writers(),
                tables,
            };
            self.note_cause(route, cause);
            self.accounts[route] = self.purge(route, basis, start);
        }
        self.first_cause = "its changes can be followed again";
    }

    pub fn owe(&mut self, route: RouteId, cause: &'static str) {
        match &mut self.accounts[route] {
            Account::Unfollowed => return self.untouched[route] = false,
            Account::Purging { again, .. } => *again = true,
            Account::Covered { basis, .. } => {
                let basis = Some(basis.clone());
                self.accounts[route] = self.purge(route, basis, Start::After(Duration::ZERO));
            }
        }
        self.note_cause(route, cause);
    }

    pub fn owe_everything(&mut self, cause: &'static str) {
        (0..self.accounts.len()).for_each(|route| self.owe(route, cause));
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
            let Account::Purging { basis, purge, again } = &self.accounts[route] else {
                continue;
            };
            self.accounts[route] = match basis.clone() {
                _ if !purge.is_done() => continue,
                // A route that changes all the time must not keep Redis scanning all the time.
                basis if *again => {
                    self.purge(route, basis, Start::After(purge.began.elapsed().min(LONGEST_REST)))
                }
                None => Account::Unfollowed,
                Some(basis) => {
                    purged.push(route);
                    Account::Covered { basis, epoch: fastrand::u32(..) }
                }
            };
        }
        purged
    }

    pub fn covers(&self) -> BTreeMap<String, Cover> {
        let cover = |((name, route), account): (&(String, String), &Account)| match account {
            Account::Covered { basis, epoch } => Some((
                name.clone(),
                Cover { route: route.clone(), basis: basis.clone(), epoch: *epoch },
            )),
            _ => None,
        };
        self.candidate.feed.identities.iter().zip(&self.accounts).filter_map(cover).collect()
    }

    /// Why each route that could have a cover has none.
    pub fn uncovered(&self) -> BTreeMap<String, String> {
        let reason = |route: RouteId| match (
            &self.accounts[route],
            &self.obstacles[route],
            self.causes[route],
        ) {
            (Account::Covered { .. }, ..) => None,
            (_, Some(obstacle), _) => Some(obstacle.clone()),
            (_, None, cause) => Some(format!(
                "it is being purged, once the transactions open on its tables have ended: {}",
                cause?.0
            )),
        };
        let names = self.candidate.feed.identities.iter().map(|(name, _)| name.clone());
        names.enumerate().filter_map(|(route, name)| Some((name, reason(route)?))).collect()
    }

    fn note_cause(&mut self, route: RouteId, cause: &'static str) {
        if self.causes[route].is_none_or(|(last, at)| last != cause || at.elapsed() > LOG_EVERY) {
            tracing::info!(
                route = self.candidate.feed.identities[route].0,
                "purging the route, because {cause}"
            );
            self.causes[route] = Some((cause, Instant::now()));
        }
    }

    /// It lasts while any purge is waiting on it.
    fn writers(&mut self) -> Rc<Writers> {
        let writers =
            self.writers.upgrade().unwrap_or_else(|| Writers::new(&self.candidate.database));
        self.writers = Rc::downgrade(&writers);
        writers
    }

    fn purge(&self, route: RouteId, basis: Option<Basis>, start: Start) -> Account {
        Account::Purging {
            basis,
            purge: Purge::spawn(self.candidate.reader.clone(), route, start),
            again: false,
        }
    }
}
