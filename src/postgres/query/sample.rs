//! A few rows of a table, for telling which table some cached values come from.
//!
//! Invariant: it reads a bounded number of rows, and of bytes from each.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::postgres::catalog::column::Column;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

const LONGEST_CELL: usize = 200;

impl Connection {
    /// False too if there is no such table, or the role may not read it.
    pub async fn has_rows(&mut self, table: &str, names: &Names) -> Result<bool, Error> {
        let asking = async {
            let name = self.relation(table, names).await?.name;
            self.value(&format!("exists (select from {name})"), &[]).await
        };
        asking.await.or_else(|error| if error.is_permanent() { Ok(false) } else { Err(error) })
    }

    /// The cells of `row`, for each of the `texts` that the column of `own` holds, with that text's position.
    /// `source` is a `FROM` clause that has both names.
    pub async fn cells_by_key(
        &mut self,
        source: &str,
        row: &str,
        column: &Column,
        texts: &[&str],
        rows_per_text: usize,
    ) -> Result<Vec<(usize, BTreeMap<String, String>)>, Error> {
        #[derive(Deserialize)]
        struct Found {
            at: usize,
            cells: Option<BTreeMap<String, String>>,
        }
        let sql = format!(
            "select snowshed_at - 1 as at, (select json_object_agg(key, left(value, {LONGEST_CELL}))
                    from json_each_text(snowshed_row) where value is not null) as cells
             from json_array_elements_text($1::text::json) with ordinality as snowshed (snowshed_text, snowshed_at)
             cross join lateral (select to_json({row}.*) as snowshed_row from {source}
                                 where own.{} limit {rows_per_text}) found",
            column.equals("snowshed_text", false)
        );
        let found: Vec<Found> = self.rows(&sql, &[&serde_json::json!(texts).to_string()]).await?;
        Ok(found.into_iter().map(|it| (it.at, it.cells.unwrap_or_default())).collect())
    }
}
