//! Finds the SQL that makes a route's values, and has each statement of it analysed.
//!
//! Invariant: a table that Postgres names for a statement, and the analysis does not account for,
//! reaches every key. No statement is run.

use std::cell::RefCell;

use crate::analysis::{Analysed, Catalog, Dependency, Gap, Parameter, Unreadable, analyse};
use crate::config::{RouteConfig, Source};
use crate::postgres::catalog::reads::Reads;
use crate::postgres::catalog::relations::Relation;
use crate::postgres::catalog::sql_text::SqlText;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::query::parameters::replace_parameters_bare;

pub struct Statement {
    pub sql: String,
    /// It has the same rows, and reads all their columns. It is there if `sql` cannot be parsed.
    stand_in: Option<String>,
    pub catalog: Catalog,
    pub reads: Reads,
    /// Why `reads` may lack something.
    pub unchecked: Option<Error>,
}

impl Statement {
    pub fn analyse(&self, parameters: &[Parameter]) -> Result<Analysed, Unreadable> {
        analyse(self.stand_in.as_ref().unwrap_or(&self.sql), parameters, &self.catalog)
    }

    pub fn has_stand_in(&self) -> bool {
        self.stand_in.is_some()
    }
}

impl Connection {
    pub(super) async fn statements(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Vec<Statement>, Error> {
        let mut statements = Vec::new();
        if let Some(table) = route.source.table() {
            let table = self.relation(table, names).await?;
            statements.push(self.statement_on_table(route, &table, names).await?);
        }
        let written = match &route.source {
            Source::Query { query, .. } => std::slice::from_ref(query),
            Source::Client(client) => &client.reads,
            Source::Table { .. } => &[],
        };
        for sql in written {
            statements.push(self.statement(sql, names).await?);
        }
        Ok(statements)
    }

    pub(super) async fn statement(&mut self, sql: &str, names: &Names) -> Result<Statement, Error> {
        let trial = without_unused_parameters(sql);
        // This also refuses a second statement, which `reads` would run.
        self.describe(&trial).await?;
        let (reads, unchecked) = match self.reads(&trial).await {
            Err(error) if error.is_permanent() => (Reads::default(), Some(error)),
            reads => (reads?, None),
        };
        let catalog = self.describe_relations(sql, names).await?;
        Ok(Statement { sql: sql.into(), stand_in: None, catalog, reads, unchecked })
    }

    async fn statement_on_table(
        &mut self,
        route: &RouteConfig,
        table: &Relation,
        names: &Names,
    ) -> Result<Statement, Error> {
        let columns = table.key_columns(route)?.into_iter().zip(&route.rules).zip(1..);
        let matches =
            columns.map(|((it, rule), n)| format!("{} = ${n}", it.compared(rule.ignores_case)));
        let (name, matches) = (&table.name, matches.collect::<Vec<_>>().join(" and "));
        let whole_row = format!("select to_json({name}.*) from {name} where {matches}");
        let catalog = self.describe_relations(&whole_row, names).await?;
        let sql = match &route.source {
            Source::Table { value, condition, .. } if value.is_some() || condition.is_some() => {
                let value = value.clone().unwrap_or(format!("to_json({name}.*)"));
                format!(
                    "select ({value}\n) from {name} where {matches} and ({}\n)",
                    condition.as_deref().unwrap_or("true")
                )
            }
            _ if table.kind == 'v' => whole_row.clone(),
            _ => {
                let (reads, unchecked) = Default::default();
                return Ok(Statement { sql: whole_row, stand_in: None, catalog, reads, unchecked });
            }
        };
        let statement = self.statement(&sql, names).await?;
        let reads_other_rows = !SqlText::new(&route.source.own_sql()).names()[1].is_empty();
        Ok(match statement.catalog.relations.is_empty() && !reads_other_rows {
            true => Statement { stand_in: Some(whole_row), catalog, ..statement },
            false => statement,
        })
    }

    /// Those that Postgres finds for the statement and that `analysed` lacks.
    pub(super) async fn unaccounted(
        &mut self,
        Statement { reads, unchecked, .. }: &Statement,
        analysed: Result<&[Dependency], &Unreadable>,
        placeholders: usize,
        names: &Names,
    ) -> Result<Vec<Dependency>, Error> {
        let gap = match (analysed, unchecked) {
            (Err(_), Some(error)) => return Err(error.clone()),
            (Err(why), None) => Gap::new(
                format!("the SQL was not analysed, as {why}"),
                "write that part in another way, or move it into a function that reads no table",
            ),
            (Ok(_), _) => Gap::new(
                "Postgres reads it for a part of the SQL that the result does not seem to use",
                "remove that part",
            ),
        };
        let mut found = Vec::new();
        for read in &reads.tables {
            let table = self.relation(&read.name, names).await?.name;
            if !analysed.is_ok_and(|all| all.iter().any(|it| it.table == table)) {
                found.push(Dependency::on_every_key(&table, placeholders, gap.clone()));
            }
        }
        for read in &reads.in_functions {
            let gap = Gap::new(
                "a function reads it",
                "write the function's SQL in the route, or in a view",
            );
            found.push(Dependency::on_every_key(
                &self.relation(&read.name, names).await?.name,
                placeholders,
                gap,
            ));
        }
        Ok(found)
    }
}

/// One of an application's statements may use only some placeholders, and Postgres allows no gap.
fn without_unused_parameters(sql: &str) -> String {
    let used = RefCell::new(std::collections::BTreeSet::new());
    replace_parameters_bare(sql, |at| used.borrow_mut().insert(at).then_some(None)?);
    let used = used.into_inner();
    replace_parameters_bare(sql, |at| Some(format!("${}", used.range(..=at).count())))
}
