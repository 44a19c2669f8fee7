//! Finds the keys that join to changed rows.
//!
//! Invariant: it gives every key that the lookup finds for the rows, or an error.

use bytes::Bytes;
use sqlx::AssertSqlSafe;

use super::key_rows::{KeyColumns, visit_keys};
use super::parameters::replace_parameters;
use crate::config::{Dependency, RouteConfig};
use crate::key::KeyCodec;
use crate::postgres::change::MOST_KEYS_PER_BATCH;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

pub struct LookupQuery {
    /// Takes an array of text for each column.
    pub sql: String,
    /// The same for one row, whose columns are parameters of their own types.
    pub for_one_row: String,
    pub(super) columns: KeyColumns,
}

impl LookupQuery {
    fn most_rows(columns: &KeyColumns) -> usize {
        MOST_KEYS_PER_BATCH / columns.keys_per_row as usize
    }
}

impl Connection {
    pub(super) async fn plan_lookup(
        &mut self,
        route: &RouteConfig,
        dependency: &Dependency,
        lookup: &str,
        names: &Names,
    ) -> Result<LookupQuery, Error> {
        let (found, wanted) = (self.describe(lookup).await?, dependency.columns.len());
        if found.parameters.len() != wanted {
            return Err(Error::unfit(format!(
                "`columns` names {wanted} but `lookup` has {} parameters; use $1, $2 for the columns, in order",
                found.parameters.len()
            )));
        }
        let table = self.family(&dependency.table, names).await?.swap_remove(0);
        let mut types = Vec::new();
        for name in &dependency.columns {
            let column = table.column(name)?;
            types.push(column.key_kind(false).map(|_| &column.base)?);
        }
        let reading = |prefix: &str, suffix: &str| {
            replace_parameters(lookup, |at| {
                Some(types.get(at)?.cast(&format!("{prefix}{}{suffix}", at + 1)))
            })
        };
        let list =
            |item: fn(usize) -> String| (1..=wanted).map(item).collect::<Vec<_>>().join(", ");
        let changed = format!(
            "unnest({}) as changed ({}) cross join lateral",
            list(|n| format!("${n}::text[]")),
            list(|n| format!("column_{n}"))
        );
        let columns = KeyColumns::new(route, "lookup", found.columns)?;
        let lookup = reading("changed.column_", "");
        let (selection, most) =
            (columns.selection(&changed, &lookup), LookupQuery::most_rows(&columns));
        let sql = format!("select distinct {selection} limit {}", most + 1);
        self.describe(&sql).await?;
        Ok(LookupQuery { sql, for_one_row: reading("$", "::text"), columns })
    }

    /// `columns` has a list for each of the lookup's parameters, with one value for each row.
    pub async fn look_up(
        &mut self,
        lookup: &LookupQuery,
        codec: &KeyCodec,
        columns: &[Vec<Option<&str>>],
    ) -> Result<Vec<Bytes>, Error> {
        let query = sqlx::query(AssertSqlSafe(&*lookup.sql));
        let query = columns.iter().fold(query, |query, values| query.bind(values));
        let rows = self
            .in_session(async |inner| Ok(query.fetch_all(inner).await?))
            .await
            .map_err(Error::without_data)?;
        if rows.len() > LookupQuery::most_rows(&lookup.columns) {
            return Err(Error::unfit(format!("it found more than {MOST_KEYS_PER_BATCH} keys")));
        }
        let mut keys = Vec::new();
        for row in &rows {
            visit_keys(row, codec, |key| keys.push(Bytes::copy_from_slice(key)))
                .map_err(|_| Error::unfit("it gave a date that no key can spell"))?;
        }
        Ok(keys)
    }
}
