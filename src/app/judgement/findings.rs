//! What a look at the catalog has found. Invariant: each fault says what to do about it.

use crate::cache::{Route, Standing};
use crate::config::RouteId;
use crate::postgres::Survey;
use crate::problems::Problem;

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Fault>,
    /// What costs something, and makes no value wrong.
    pub warnings: Vec<String>,
    /// The same, where it may well be meant, so that it is no problem of a running sidecar's.
    pub advice: Vec<String>,
    pub survey: Option<Survey>,
    /// Whether some route could not be judged just now.
    pub is_incomplete: bool,
}

/// It stops a route that is new to the fleet. One that the fleet has served fails safe.
pub struct Fault {
    /// None if it is of every route that wants a feed.
    pub route: Option<RouteId>,
    /// The setting whose line is to be changed.
    pub setting: &'static str,
    pub kind: FaultKind,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FaultKind {
    /// Postgres refuses its SQL.
    Broken,
    NoFeed,
    /// Its value can change with no word in the feed.
    Unfollowed,
    /// Its values leave out a column that looks secret.
    SecretLeftOut,
    /// Its values would hold one, so it loads none.
    SecretExposed,
}

impl FaultKind {
    pub fn standing(self) -> Standing {
        match self {
            Self::SecretLeftOut => Standing::Sound,
            Self::NoFeed => Standing::NoFeed,
            Self::Broken | Self::Unfollowed | Self::SecretExposed => Standing::Unsound,
        }
    }

    pub fn problem(self) -> Problem {
        if matches!(self, Self::NoFeed | Self::Unfollowed) {
            Problem::Unfollowed
        } else {
            Problem::Postgres
        }
    }
}

impl Fault {
    pub fn new(
        route: &Route,
        setting: &'static str,
        kind: FaultKind,
        text: impl std::fmt::Display,
    ) -> Self {
        Self {
            route: Some(route.id),
            setting,
            kind,
            text: format!("route {:?}: {text}", route.name),
        }
    }

    pub fn is_of(&self, route: &Route) -> bool {
        self.route
            .map_or(route.expects_feed() && !route.config.kind.is_observed(), |id| id == route.id)
    }
}
