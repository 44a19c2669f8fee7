//! What a route's value depends on besides the rows of its tables: functions, views, types,
//! settings and other tables.
//!
//! Invariant: the digest errs towards changing too often, which costs only a purge.

use serde::Deserialize;

use crate::config::{RouteConfig, Source};
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::session::IS_IN_UTC;
use crate::postgres::error::Error;

#[derive(Deserialize)]
pub struct Definitions {
    pub digest: String,
}

impl Connection {
    /// It waits for no lock on a table.
    pub async fn definitions(
        &mut self,
        route: &RouteConfig,
        outbox: Option<&str>,
    ) -> Result<Definitions, Error> {
        let tables: Vec<_> = route.dependencies().into_iter().map(|it| it.table).collect();
        let (sql, tables) = (own_sql(route), serde_json::json!(tables).to_string());
        let parameters = [&*sql, &tables, outbox.unwrap_or_default()];
        let query = concat!(include_str!("sql/used.sql"), include_str!("sql/definitions.sql"));
        self.row(&query.replace("IS_IN_UTC", IS_IN_UTC), &parameters).await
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
