//! Looks parts of keys up in every indexed column.
//!
//! Invariant: each query reads a few rows for each text, by an index, and Postgres rests between queries.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use crate::analysis::quoted;
use crate::key::Kind;
use crate::learning::value_text::mark_of;
use crate::postgres::{Connection, Error, ForeignKey, Names, Relation};

const MOST_TABLES: u32 = 2000;
const TEXTS_PER_QUERY: usize = 200;
const ROWS_PER_TEXT: usize = 5;

/// A way from a part of a key to rows.
pub struct Path {
    pub table: Relation,
    pub column: String,
    kind: Kind,
    /// If so, the rows are those that the table's own refer to.
    hop: Option<ForeignKey>,
}

/// For each row, its columns that have a mark.
pub type Rows = Vec<Vec<(String, Vec<u8>)>>;

impl Path {
    pub async fn all(connection: &mut Connection, names: &Names) -> Result<Vec<Self>, Error> {
        let mut paths = Vec::new();
        for name in connection.table_names(MOST_TABLES).await? {
            let table = match connection.relation(&name, names).await {
                Err(error) if error.is_permanent() => continue,
                table => table?,
            };
            let mut links = connection.foreign_keys(&name).await?;
            links.retain(|it| it.table == name);
            for column in BTreeSet::from_iter(&table.indexed).into_iter().filter(|_| table.readable)
            {
                let Ok(kind) = table.column(column).and_then(|it| it.key_kind(false)) else {
                    continue;
                };
                let hops =
                    links.iter().filter(|it| !it.columns.contains(column)).cloned().map(Some);
                let path = |hop| Self { table: table.clone(), column: column.clone(), kind, hop };
                paths.extend(std::iter::once(None).chain(hops).map(path));
            }
        }
        paths.sort_by_key(|it| (it.hop.is_some(), !it.names_one_row()));
        Ok(paths)
    }

    pub fn names_one_row(&self) -> bool {
        self.hop.is_none() && self.table.unique.iter().any(|it| *it == [&*self.column])
    }

    pub fn is_primary_key(&self) -> bool {
        self.hop.is_none() && self.table.primary_key == [&*self.column]
    }

    /// The table whose rows it gives.
    pub fn gives(&self) -> &str {
        self.hop.as_ref().map_or(&self.table.short_name, |it| &it.referenced_table)
    }

    /// Its `FROM` clause, in which the rows that it gives are called `given`, and the column's are called `own`.
    fn source(&self) -> String {
        let own = &self.table.short_name;
        let Some(hop) = &self.hop else { return format!("{own} own") };
        let pairs = hop.columns.iter().zip(&hop.referenced_columns);
        let equal: Vec<_> =
            pairs.map(|(a, b)| format!("given.{} = own.{}", quoted(b), quoted(a))).collect();
        format!("{own} own join {} given on {}", hop.referenced_table, equal.join(" and "))
    }

    fn row_name(&self) -> &'static str {
        if self.hop.is_some() { "given" } else { "own" }
    }

    /// As an entry of `reads`.
    pub fn sql(&self, placeholder: usize) -> String {
        format!(
            "select {}.* from {} where own.{} = ${}",
            self.row_name(),
            self.source(),
            quoted(&self.column),
            placeholder + 1
        )
    }

    /// The rows of each text that has any. It gives up if Postgres refuses the query, or takes too long.
    pub async fn rows<'a>(
        &self,
        texts: &BTreeSet<&'a str>,
        connection: &mut Connection,
    ) -> Result<HashMap<&'a str, Rows>, Error> {
        let fitting: Vec<_> =
            texts.iter().copied().filter(|it| self.kind.parse(it).is_ok()).collect();
        let (column, mut found) = (self.table.column(&self.column)?, HashMap::<_, Rows>::new());
        for texts in fitting.chunks(TEXTS_PER_QUERY) {
            let began = Instant::now();
            let rows = match connection
                .cells_by_key(&self.source(), self.row_name(), column, texts, ROWS_PER_TEXT)
                .await
            {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                Err(_) => break,
                Ok(rows) => rows,
            };
            for (text, cells) in
                rows.into_iter().filter_map(|(at, cells)| Some((*texts.get(at)?, cells)))
            {
                let marked = cells
                    .into_iter()
                    .filter_map(|(name, cell)| Some((name, mark_of(cell.as_bytes())?.to_vec())));
                found.entry(text).or_default().push(marked.collect());
            }
            tokio::time::sleep(began.elapsed()).await;
        }
        Ok(found)
    }
}
