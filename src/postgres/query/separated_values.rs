//! Finds the values of a placeholder's column that hold a separator of its template.
//!
//! Invariant: separators reach the server only as a parameter, and the answer is bounded.

use serde::Deserialize;

use crate::analysis::Dependency;
use crate::key::KeyCodec;
use crate::postgres::{Connection, Error, Names};

const SAMPLED_ROWS: u32 = 1000;
const MOST_VALUES: u32 = 50_000;
/// In characters. An index holds none that is much longer.
const LONGEST_VALUE: u32 = 2048;

/// The column that holds a placeholder whose values may have a separator in them.
pub struct TextColumn {
    pub placeholder: usize,
    table: String,
    column: String,
    separators: String,
}

#[derive(Deserialize)]
pub struct SeparatedValues {
    /// How many rows were looked at.
    pub rows: usize,
    pub values: Vec<String>,
}

impl Connection {
    pub(super) async fn text_columns(
        &mut self,
        dependencies: &[Dependency],
        codec: &KeyCodec,
        names: &Names,
    ) -> Result<Vec<TextColumn>, Error> {
        let mut columns = Vec::new();
        for placeholder in 0..codec.kinds().count() {
            let separators: String = codec.unsettled_separators(placeholder).iter().collect();
            let held =
                dependencies.iter().find_map(|it| Some((&it.table, it.column_for(placeholder)?)));
            let Some((table, column)) = held.filter(|_| !separators.is_empty()) else { continue };
            let table = self.relation(table, names).await?;
            columns.push(TextColumn {
                placeholder,
                column: table.column(column)?.quoted(),
                table: table.name,
                separators,
            });
        }
        Ok(columns)
    }

    /// Those among the table's first rows.
    pub async fn sample_separated_values(
        &mut self,
        column: &TextColumn,
    ) -> Result<SeparatedValues, Error> {
        self.separated_values(column, &format!("limit {SAMPLED_ROWS}")).await
    }

    /// It reads the whole table.
    pub async fn scan_separated_values(
        &mut self,
        column: &TextColumn,
    ) -> Result<Vec<String>, Error> {
        let only = format!(
            "and translate({0}::text, $1, '') <> {0}::text limit {MOST_VALUES}",
            column.column
        );
        Ok(self.separated_values(column, &only).await?.values)
    }

    async fn separated_values(
        &mut self,
        TextColumn { table, column, separators, .. }: &TextColumn,
        rest: &str,
    ) -> Result<SeparatedValues, Error> {
        let sql = format!("select count(*) as rows, coalesce(array_agg(value) filter (where translate(value, $1, '') <> value), '{{}}') as values
             from (select {column}::text from {table} where length({column}::text) <= {LONGEST_VALUE} {rest}) as found (value)");
        self.row(&sql, &[separators]).await
    }
}
