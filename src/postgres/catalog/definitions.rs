//! What a route's value depends on besides the rows of its tables: functions, views, types,
//! settings and other tables.
//!
//! Invariant: the digest errs towards changing too often, which costs only a purge.

use serde::Deserialize;

use super::survey::Survey;
use crate::config::{RouteConfig, RouteId, Source};
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::session::IS_IN_UTC;
use crate::postgres::error::Error;

#[derive(Deserialize)]
pub struct Definitions {
    pub digest: String,
    /// The tables that its functions seem to read.
    tables_in_functions: Vec<TableRead>,
    /// A function that it calls whose result changes by itself.
    clock: Option<String>,
}

/// What can change a query's result.
#[derive(Default)]
pub struct Reads {
    pub tables: Vec<TableRead>,
    /// A function or literal whose value changes by itself.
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
    /// It waits for no lock on a table.
    pub async fn definitions(
        &mut self,
        route: &RouteConfig,
        outbox: Option<&str>,
    ) -> Result<Definitions, Error> {
        let tables: Vec<_> = route.dependencies().into_iter().map(|it| it.table).collect();
        let (sql, tables) = (own_sql(route), serde_json::json!(tables).to_string());
        let parameters = [&*sql, &tables, outbox.unwrap_or_default(), "false"];
        self.row(&definitions_sql(), &parameters).await
    }

    /// The tables in a route's query and under its views, which Postgres locks to prepare it.
    async fn tables_read(&mut self, query: &str) -> Result<Vec<TableRead>, Error> {
        let locked = "select coalesce(json_agg(json_build_object('oid', oid::int8, 'name', oid::regclass::text, 'kind', relkind::text) order by oid), '[]')
                      from pg_class where relkind in ('r', 'p', 'm', 'f') and oid >= 16384
                       and oid in (select relation from pg_locks where pid = pg_backend_pid())";
        self.simple_value(&format!(
            "prepare snowshed_trial as {query}\n; deallocate snowshed_trial; {locked}"
        ))
        .await
    }

    /// The same, with what the functions which it calls seem to read.
    pub async fn reads(&mut self, query: &str) -> Result<Reads, Error> {
        let found: Definitions = self.row(&definitions_sql(), &[query, "[]", "", "true"]).await?;
        let mut tables = self.tables_read(query).await?;
        for table in found.tables_in_functions {
            if !tables.contains(&table) {
                tables.push(table);
            }
        }
        Ok(Reads { tables, clock: found.clock })
    }

    /// Whether a condition on a table's row reads nothing else. In any doubt, it does.
    pub async fn depends_on_row_alone(&mut self, condition: &str) -> Result<bool, Error> {
        if condition == "true" {
            return Ok(true);
        }
        let mut words = condition.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
        if words.any(|word| ["select", "table", "current_setting"].contains(&&*word.to_lowercase()))
        {
            return Ok(false);
        }
        match self.row::<Definitions>(&definitions_sql(), &[condition, "[]", "", "true"]).await {
            Err(error) if error.is_permanent() => Ok(false),
            found => found.map(|it| it.clock.is_none() && it.tables_in_functions.is_empty()),
        }
    }

    /// The tables that these names stand for, with their partitions.
    pub async fn table_oids(&mut self, names: &[String]) -> Result<Vec<u32>, Error> {
        let oids = "array(select coalesce(relid, to_regclass(name))::oid::int8 from json_array_elements_text($1::json) name left join pg_partition_tree(to_regclass(name)) on true where to_regclass(name) is not null)";
        self.value(oids, &[&serde_json::json!(names).to_string()]).await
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

fn definitions_sql() -> String {
    include_str!("sql/definitions.sql").replace("IS_IN_UTC", IS_IN_UTC)
}
