//! What a route's value depends on besides the rows of its tables: functions, views, types,
//! policies, settings and other tables.
//!
//! Invariant: a digest errs towards changing too often, which costs only a purge.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::config::RouteConfig;
use crate::postgres::change::Method;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::connect::session::{IS_IN_UTC, VALUE_SETTINGS};
use crate::postgres::error::Error;

/// Each number is a hash, or a sum of hashes.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Definitions {
    others: i128,
    outbox: i64,
    /// By oid: each relation with all its columns, and each column by itself.
    relations: BTreeMap<u32, (i128, BTreeMap<String, i128>)>,
    /// `others` and `relations` again, by the way in which the SQL reaches them.
    branches: Vec<Branch>,
    /// What decides the route's dependencies and none of its values, such as indexes and privileges.
    traits: i128,
}

#[derive(Clone, Deserialize, PartialEq)]
struct Branch {
    /// The table and the column whose type leads to it, if one does.
    table: u32,
    column: Option<String>,
    others: i128,
    /// Those of enums. A new one changes no value.
    labels: BTreeSet<i64>,
    relations: BTreeSet<u32>,
}

/// By oid, the columns that a route reads of each table that it does not read whole.
pub type ColumnsRead = BTreeMap<u32, BTreeSet<String>>;

impl Definitions {
    /// Of what can change a value: first for all columns, and then for those that are read. They are stored.
    pub fn digests(&self, read: &ColumnsRead, method: Method) -> [String; 2] {
        let whole = self.others
            + self.outbox(method)
            + self.relations.values().map(|(whole, _)| whole).sum::<i128>();
        let (rest, labels) = self.of_columns(read, method);
        [whole, rest + labels.into_iter().map(i128::from).sum::<i128>()].map(|it| it.to_string())
    }

    /// Whether every value that was made under these is still right under the `later` ones.
    pub fn hold_in(&self, later: &Self, read: &ColumnsRead, method: Method) -> bool {
        let [(ours, our_labels), (theirs, their_labels)] =
            [self, later].map(|it| it.of_columns(read, method));
        ours == theirs && our_labels.is_subset(&their_labels)
    }

    pub fn relations(&self) -> impl Iterator<Item = u32> {
        self.relations.keys().copied()
    }

    fn outbox(&self, method: Method) -> i128 {
        if method == Method::Outbox { self.outbox.into() } else { 0 }
    }

    fn of_columns(&self, read: &ColumnsRead, method: Method) -> (i128, BTreeSet<i64>) {
        let is_read = |it: &&Branch| {
            read.get(&it.table)
                .zip(it.column.as_ref())
                .is_none_or(|(read, column)| read.contains(column))
        };
        let branches = || self.branches.iter().filter(is_read);
        let of_relation = |oid: &u32| {
            let (_, columns) = self.relations.get(oid)?;
            let is_read = |name| read.get(oid).is_none_or(|read| read.contains(name));
            Some(columns.iter().filter(|(name, _)| is_read(*name)).map(|(_, it)| it).sum::<i128>())
        };
        let relations: i128 = BTreeSet::from_iter(branches().flat_map(|it| &it.relations))
            .into_iter()
            .filter_map(of_relation)
            .sum();
        let sum = self.outbox(method) + relations + branches().map(|it| it.others).sum::<i128>();
        (sum, branches().flat_map(|it| &it.labels).copied().collect())
    }
}

impl Connection {
    /// One for each route. It waits for no lock on a table, and fails only if Postgres does not answer.
    pub async fn definitions(
        &mut self,
        routes: &[&RouteConfig],
        names: &Names,
    ) -> Result<Vec<Result<Definitions, Error>>, Error> {
        let subject = |route: &&RouteConfig| {
            let tables: Vec<_> = route.declared().into_iter().map(|it| it.table).collect();
            let keys =
                route.source.keys().filter(|_| route.filter != Some(false)).unwrap_or_default();
            serde_json::json!([format!("{}\n{keys}", route.source.own_sql()), tables])
        };
        let query = concat!(include_str!("sql/used.sql"), include_str!("sql/definitions.sql"))
            .replace("IS_IN_UTC", IS_IN_UTC)
            .replace("VALUE_SETTINGS", VALUE_SETTINGS)
            .replace("$2", "(subject -> 1)")
            .replace("$1", "(subject ->> 0)")
            .replace("$3", "$2");
        let found = self
            .rows_for_each(&query, &Vec::from_iter(routes.iter().map(subject)), &[&names.outbox])
            .await?;
        let only = |rows: Result<Vec<_>, _>| {
            rows?.pop().ok_or_else(|| Error::unfit("Postgres gave no row where one was due"))
        };
        Ok(found.into_iter().map(only).collect())
    }
}
