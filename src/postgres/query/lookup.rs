//! Finds the keys that join to changed rows.
//!
//! Invariant: it gives all that the lookup finds for the rows, or an error.

use sqlx::{AssertSqlSafe, Row as _};

use super::key_rows::KeyColumns;
use super::parameters::replace_parameters;
use crate::analysis::{Dependency, Parameter, missing_indexes};
use crate::config::RouteConfig;
use crate::key::Kind;
use crate::postgres::change::MOST_KEYS_PER_BATCH;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

pub struct LookupQuery {
    /// Takes an array of text for each column.
    pub sql: String,
    /// The same for one row, whose columns are parameters of their own types.
    pub for_one_row: String,
    /// Each is the rest of a `CREATE INDEX ON`.
    pub missing_indexes: Vec<String>,
    columns: KeyColumns,
}

impl LookupQuery {
    /// For each placeholder that it gives.
    pub fn kinds(&self) -> Vec<Option<Kind>> {
        self.columns.kinds()
    }
}

impl Connection {
    pub(in crate::postgres) async fn plan_lookup(
        &mut self,
        route: &RouteConfig,
        dependency: &Dependency,
        names: &Names,
    ) -> Result<LookupQuery, Error> {
        let (lookup, wanted) = (dependency.lookup().unwrap_or_default(), dependency.columns.len());
        let table = self.relation(&dependency.table, names).await?;
        let changed = dependency.columns.iter().map(|name| table.column(name));
        let changed = changed.collect::<Result<Vec<_>, _>>()?;
        let reading = |prefix: &str, suffix: &str| {
            replace_parameters(lookup, |at| {
                Some(changed.get(at)?.base.cast(&format!("{prefix}{}{suffix}", at + 1)))
            })
        };
        let for_one_row = reading("$", "::text");
        let found = self.describe(&for_one_row).await?;
        if found.parameters.len() != wanted {
            return Err(Error::unfit(format!(
                "`columns` names {wanted} but `lookup` has {} parameters; use $1, $2 for the columns, in order",
                found.parameters.len()
            )));
        }
        let columns = match dependency.given() {
            Some(given) => KeyColumns::giving(route.rules.len(), given, &found.columns),
            None => KeyColumns::new(route, "lookup", &found.columns)?,
        };
        let list =
            |item: fn(usize) -> String| (1..=wanted).map(item).collect::<Vec<_>>().join(", ");
        let rows = format!(
            "unnest({}) as changed ({}) cross join lateral",
            list(|n| format!("${n}::text[]")),
            list(|n| format!("column_{n}"))
        );
        let selection = columns.selection(&rows, &reading("changed.column_", ""));
        let sql = format!("select distinct {selection} limit {}", MOST_KEYS_PER_BATCH + 1);
        self.describe(&sql).await?;
        let parameters = changed.iter().map_while(|it| {
            Some(Parameter {
                name: it.name.clone(),
                compared_as: it.compared_as()?,
                ignores_case: true,
            })
        });
        let catalog = self.describe_relations(lookup, names).await?;
        let missing_indexes = missing_indexes(lookup, &parameters.collect::<Vec<_>>(), &catalog);
        Ok(LookupQuery { sql, for_one_row, missing_indexes, columns })
    }

    /// `columns` has a list for each of the lookup's parameters, with one value for each row. Each
    /// row that it gives has the placeholders, with nothing for one that may be anything.
    pub async fn look_up(
        &mut self,
        lookup: &LookupQuery,
        columns: &[Vec<Option<&str>>],
    ) -> Result<Vec<Vec<Option<String>>>, Error> {
        let query = sqlx::query(AssertSqlSafe(&*lookup.sql));
        let query = columns.iter().fold(query, |query, values| query.bind(values));
        let rows = self
            .in_session(async |inner| Ok(query.fetch_all(inner).await?))
            .await
            .map_err(Error::without_data)?;
        if rows.len() > MOST_KEYS_PER_BATCH {
            return Err(Error::unfit(format!("it found more than {MOST_KEYS_PER_BATCH} keys")));
        }
        let parts =
            |row: &sqlx::postgres::PgRow| (0..row.len()).map(|at| row.try_get(at)).collect();
        Ok(rows.iter().map(parts).collect::<Result<_, _>>()?)
    }
}
