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
use crate::postgres::connect::session::IS_IN_UTC;
use crate::postgres::error::Error;

/// Each is a hash, or a sum of hashes.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Definitions {
    others: i128,
    outbox: i64,
    /// By oid: each relation with all its columns, and each column by itself.
    relations: BTreeMap<u32, (i128, BTreeMap<String, i128>)>,
    /// What decides the route's dependencies and none of its values, such as indexes and privileges.
    traits: i128,
}

/// By oid, the columns that a route reads of each table that it does not read whole.
pub type ColumnsRead = BTreeMap<u32, BTreeSet<String>>;

impl Definitions {
    /// Of what can change a value. It is stored.
    pub fn digest(&self, read: &ColumnsRead, method: Method) -> String {
        let of_relation = |(oid, (whole, columns)): (&u32, &(i128, BTreeMap<String, i128>))| {
            read.get(oid).map_or(*whole, |read| read.iter().filter_map(|it| columns.get(it)).sum())
        };
        let outbox = if method == Method::Outbox { self.outbox.into() } else { 0 };
        (self.others + outbox + self.relations.iter().map(of_relation).sum::<i128>()).to_string()
    }
}

impl Connection {
    /// It waits for no lock on a table.
    pub async fn definitions(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Definitions, Error> {
        let tables: Vec<_> = route.declared().into_iter().map(|it| it.table).collect();
        let keys = route.source.keys().filter(|_| route.filter != Some(false)).unwrap_or_default();
        let (sql, tables) =
            (format!("{}\n{keys}", route.source.own_sql()), serde_json::json!(tables).to_string());
        let query = concat!(include_str!("sql/used.sql"), include_str!("sql/definitions.sql"));
        self.row(&query.replace("IS_IN_UTC", IS_IN_UTC), &[&sql, &tables, &names.outbox]).await
    }
}
