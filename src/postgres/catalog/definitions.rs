//! What a route's value depends on besides the rows of its tables: functions, views, types,
//! settings and other tables.
//!
//! Invariant: the digest errs towards changing too often, which costs only a purge.

use serde::Deserialize;

use super::survey::Survey;
use crate::config::{RouteConfig, RouteId, Source};
use crate::postgres::connect::connection::Connection;
use crate::postgres::error::Error;

#[derive(Deserialize)]
pub struct Definitions {
    pub digest: String,
    /// The tables that its functions seem to read.
    pub tables_in_functions: Vec<TableRead>,
    /// A function that it calls whose result changes by itself.
    pub clock: Option<String>,
}

#[derive(Deserialize, PartialEq)]
pub struct TableRead {
    pub oid: u32,
    pub name: String,
    kind: char,
}

impl TableRead {
    pub fn can_be_followed(&self) -> bool {
        matches!(self.kind, 'r' | 'p')
    }
}

impl Survey {
    pub fn watches(&self, route: RouteId, table: &TableRead) -> bool {
        self.routes[&route].families.iter().flatten().any(|it| it.oid == table.oid)
    }
}

impl Connection {
    /// Only `in_full` gives more than the digest, and may wait for a table's lock.
    pub async fn definitions(
        &mut self,
        route: &RouteConfig,
        outbox: Option<&str>,
        in_full: bool,
    ) -> Result<Definitions, Error> {
        let tables: Vec<_> = route.dependencies().into_iter().map(|it| it.table).collect();
        let (sql, tables) = (own_sql(route), serde_json::json!(tables).to_string());
        let parameters = [&*sql, &tables, outbox.unwrap_or_default(), &in_full.to_string()];
        self.row(include_str!("sql/definitions.sql"), &parameters).await
    }

    /// The tables in a route's query and under its views, which Postgres locks to prepare it.
    pub async fn tables_read(&mut self, query: &str) -> Result<Vec<TableRead>, Error> {
        let locked = "select coalesce(json_agg(json_build_object('oid', oid::int8, 'name', oid::regclass::text, 'kind', relkind::text) order by oid), '[]')
                      from pg_class where relkind in ('r', 'p', 'm', 'f') and oid >= 16384
                       and oid in (select relation from pg_locks where pid = pg_backend_pid())";
        self.simple_value(&format!(
            "prepare snowshed_trial as {query}\n; deallocate snowshed_trial; {locked}"
        ))
        .await
    }

    /// The same, with those that the functions which it calls seem to read.
    pub async fn tables_reached(&mut self, query: &str) -> Result<Vec<TableRead>, Error> {
        let parameters = [query, "[]", "", "true"];
        let found: Definitions = self.row(include_str!("sql/definitions.sql"), &parameters).await?;
        Ok(self.tables_read(query).await?.into_iter().chain(found.tables_in_functions).collect())
    }
}

/// The SQL that the user wrote for a route's value.
fn own_sql(route: &RouteConfig) -> String {
    match &route.source {
        Source::Table { value, condition, .. } => {
            [value, condition].map(|part| part.as_deref().unwrap_or_default()).join("\n")
        }
        Source::Query { query, .. } => query.clone(),
        Source::Client(_) => String::new(),
    }
}
