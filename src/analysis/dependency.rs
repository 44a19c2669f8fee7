//! A table behind a route, and how a changed row of it leads to keys.
//!
//! Invariant: merging dependencies never loses a key that one of them would reach.

use crate::key::Rule;
use std::collections::BTreeSet;

#[derive(Clone, Debug, PartialEq)]
pub struct Dependency {
    pub table: String,
    /// Those of a changed row that lead to its keys.
    pub columns: Vec<String>,
    pub reach: Reach,
    /// An update matters only if it changes one of these. None if every update does.
    pub read: Option<BTreeSet<String>>,
    /// If not, it is followed only for the filter's sake.
    pub shapes_values: bool,
    pub listing: Listing,
}

/// The keys that a changed row touches. A placeholder that is not given may be anything.
#[derive(Clone, Debug, PartialEq)]
pub enum Reach {
    EveryKey(Gap),
    /// The position of the placeholder that each column holds, ascending.
    Placeholders(Vec<usize>),
    /// Those that the query finds, with the columns for its parameters. It gives these placeholders,
    /// or if the user wrote it, those that its number of columns implies.
    Lookup {
        sql: String,
        gives: Option<Vec<usize>>,
    },
}

/// Which rows of the table can bring a key into the route's list of keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listing {
    Never,
    NewRows,
    /// The loss of a row can too.
    AnyRows,
}

/// Why a change cannot be tied to some of the keys.
#[derive(Clone, Debug, PartialEq)]
pub struct Gap {
    pub cause: String,
    pub remedy: String,
}

impl Gap {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { cause: cause.into(), remedy: remedy.into() }
    }
}

impl Dependency {
    /// One for which every column is read.
    pub fn new(table: &str, columns: Vec<String>, reach: Reach) -> Self {
        Self {
            table: table.into(),
            columns,
            reach,
            read: None,
            shapes_values: true,
            listing: Listing::Never,
        }
    }

    /// A route with no placeholder has one key, which is then reached exactly.
    pub fn on_every_key(table: &str, placeholders: usize, gap: Gap) -> Self {
        let reach =
            if placeholders == 0 { Reach::Placeholders(Vec::new()) } else { Reach::EveryKey(gap) };
        Self::new(table, Vec::new(), reach)
    }

    /// On a table that has a row for each key, in which `columns` hold all the placeholders.
    pub fn listing_keys(table: &str, columns: Vec<String>, read: Option<BTreeSet<String>>) -> Self {
        let reach = Reach::Placeholders((0..columns.len()).collect());
        Self {
            read,
            shapes_values: false,
            listing: Listing::NewRows,
            ..Self::new(table, columns, reach)
        }
    }

    /// The column that holds the placeholder at this position.
    pub fn column_for(&self, placeholder: usize) -> Option<&str> {
        let Reach::Placeholders(held) = &self.reach else { return None };
        held.iter().position(|at| *at == placeholder).map(|at| &*self.columns[at])
    }

    pub fn lookup(&self) -> Option<&str> {
        if let Reach::Lookup { sql, .. } = &self.reach { Some(sql) } else { None }
    }

    /// The placeholders that a row leads to. None for a lookup of the user's.
    pub fn given(&self) -> Option<&[usize]> {
        match &self.reach {
            Reach::EveryKey(_) => Some(&[]),
            Reach::Placeholders(held) => Some(held),
            Reach::Lookup { gives, .. } => gives.as_deref(),
        }
    }

    /// Whether each key that a row leads to can be named: any placeholder that is not given has few values.
    pub fn names_keys(&self, rules: &[Rule]) -> bool {
        self.given().is_none_or(|given| Rule::can_list_others(rules, given))
    }

    /// Whether it reaches every key that `other` does, for a row that both act on.
    fn reaches_all_of(&self, other: &Self) -> bool {
        match &self.reach {
            _ if self.table != other.table => false,
            Reach::EveryKey(_) => true,
            Reach::Placeholders(held) => {
                held.iter().all(|at| self.column_for(*at) == other.column_for(*at))
            }
            lookup => *lookup == other.reach && self.columns == other.columns,
        }
    }

    fn makes_needless(&self, other: &Self) -> bool {
        let reads_all = match (&self.read, &other.read) {
            (Some(ours), Some(theirs)) => ours.is_superset(theirs),
            (ours, _) => ours.is_none(),
        };
        reads_all
            && self.shapes_values
            && other.listing == Listing::Never
            && self.reaches_all_of(other)
    }
}

/// Joins those that reach the same keys, and drops those that a wider one covers.
pub fn merge(dependencies: impl IntoIterator<Item = Dependency>) -> Vec<Dependency> {
    let mut merged = Vec::<Dependency>::new();
    for next in dependencies {
        match merged.iter_mut().find(|it| it.reaches_all_of(&next) && next.reaches_all_of(it)) {
            Some(same) => {
                same.read = same.read.as_ref().zip(next.read).map(|(one, other)| one | &other);
                same.shapes_values |= next.shapes_values;
                same.listing = same.listing.max(next.listing);
            }
            None => merged.push(next),
        }
    }
    let is_needed = |it: &&Dependency| {
        !merged.iter().any(|wider| !std::ptr::eq(wider, *it) && wider.makes_needless(it))
    };
    merged.iter().filter(is_needed).cloned().collect()
}
