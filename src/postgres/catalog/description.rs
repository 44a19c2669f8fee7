//! Describes to the analysis the relations that some SQL names, and those under its views.
//!
//! Invariant: names are resolved by Postgres, under the search path that loads have.

use std::collections::HashSet;
use std::sync::Arc;

use super::relations::{Relation, is_in_identity};
use crate::analysis::{self, Catalog, Table, View, missing_relations};
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

/// Past this, the analysis finds a name that it does not know.
const MOST_RELATIONS: usize = 1000;

impl Connection {
    pub async fn describe_relations(&mut self, sql: &str, names: &Names) -> Result<Catalog, Error> {
        let mut catalog = Catalog {
            aggregates: self.function_names("prokind = 'a'").await?,
            set_returning: self.function_names("proretset").await?,
            ..Catalog::default()
        };
        loop {
            let missing = missing_relations(sql, &catalog);
            if missing.is_empty() || catalog.relations.len() + missing.len() > MOST_RELATIONS {
                return Ok(catalog);
            }
            for name in missing {
                let relation = match self.family(&name, names).await {
                    // It may be a `WITH` query.
                    Err(error) if error.is_permanent() => None,
                    family => Some(self.describe_relation(&family?).await?),
                };
                catalog.relations.insert(name, relation);
            }
        }
    }

    async fn function_names(&mut self, which: &'static str) -> Result<Arc<HashSet<String>>, Error> {
        let names = format!("array(select proname from pg_proc where {which})");
        self.remembering("functions", which, async |this| this.value(&names, &[]).await).await
    }

    async fn describe_relation(
        &mut self,
        family: &[Relation],
    ) -> Result<analysis::Relation, Error> {
        let Relation { name, oid, kind: 'v', columns, .. } = &family[0] else {
            return Ok(analysis::Relation::Table(table(family)));
        };
        let ask = async |this: &mut Self| {
            this.value::<String>("coalesce(pg_get_viewdef($1::text::oid), '')", &[&oid.to_string()])
                .await
        };
        Ok(analysis::Relation::View(View {
            definition: self.remembering("view", name, ask).await?.to_string(),
            columns: columns.iter().map(|it| it.name.clone()).collect(),
        }))
    }
}

fn table(family: &[Relation]) -> Table {
    let (table, stored) = (&family[0], || family.iter().filter(|it| it.kind != 'p'));
    let columns = table.columns.iter().map(|column| analysis::Column {
        name: column.name.clone(),
        compared_as: column.compared_as(),
        // A child of a plain table may have dropped its parent's constraint.
        is_never_null: column.is_never_null && (family.len() == 1 || table.kind == 'p'),
        is_in_identity: is_in_identity(family, column),
        is_readable: column.is_readable && !table.row_security,
        is_indexed: stored().all(|it| it.indexed.contains(&column.name)),
        is_indexed_in_lower_case: stored()
            .all(|it| it.indexed_in_lower_case.contains(&column.name)),
    });
    Table {
        name: table.name.clone(),
        columns: columns.collect(),
        primary_key: table.primary_key.clone(),
        unique: table.unique.clone(),
    }
}
