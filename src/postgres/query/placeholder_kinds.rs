//! Decides the type of each placeholder.
//!
//! Invariant: it is the type by which Postgres compares the key, so that the spellings which find
//! one row meet in one key.

use super::generic_plan::Comparison;
use super::key_rows::KeyColumns;
use crate::config::RouteConfig;
use crate::key::Kind;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;

impl Connection {
    /// For each placeholder, the kinds of the columns that hold it.
    pub(super) async fn column_kinds(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Vec<Vec<Kind>>, Error> {
        let mut kinds = vec![Vec::new(); route.rules.len()];
        for dependency in route.dependencies() {
            if (0..kinds.len()).all(|at| dependency.column_for(at).is_none()) {
                continue;
            }
            let table = self.family(&dependency.table, names).await?.swap_remove(0);
            for (at, rule) in route.rules.iter().enumerate() {
                if let Some(name) = dependency.column_for(at) {
                    kinds[at].push(table.column(name)?.key_kind(rule.ignores_case)?);
                }
            }
        }
        Ok(kinds)
    }

    /// A query may take a date, say, as text and cast it. The key is then a date all the same.
    /// `number` counts from 1.
    pub(super) async fn kind_of_parameter(
        &mut self,
        query: &str,
        number: usize,
        parameter: Kind,
        columns: &[Kind],
    ) -> Result<Kind, Error> {
        let Some(&column) = columns.iter().find(|it| !it.is_printed_as_stored()) else {
            return Ok(parameter);
        };
        let is_alike = |it: &Kind| *it == column || column == Kind::Numeric && it.is_integer();
        if parameter != Kind::Text || !columns.iter().all(is_alike) {
            return Ok(parameter);
        }
        // As text, `5.00` and `Ab` are not the `5` and `ab` that these would make of them.
        let keeps_spelling = matches!(column, Kind::Numeric | Kind::Citext)
            && !self.compares_as(column, query, number).await?;
        Ok(if keeps_spelling { parameter } else { column })
    }

    /// Only if the plan shows it: a wrong respelling hides a row, and `check` warns of the rest.
    async fn compares_as(&mut self, kind: Kind, query: &str, number: usize) -> Result<bool, Error> {
        let nodes = self.generic_plan(query).await?.nodes;
        let comparisons: Vec<_> = nodes.iter().flat_map(|it| it.comparisons(number)).collect();
        let converts = |it: &Comparison<'_>| match kind {
            Kind::Citext => it.is_lowered || it.cast == Some("citext"),
            _ => matches!(it.cast, Some("numeric" | "bigint" | "integer" | "smallint")),
        };
        Ok(comparisons.iter().any(converts) && !comparisons.iter().any(|it| it.is_exact(false)))
    }
}

/// With no query: the kind of the first column that holds or lists it, or else what its rule implies.
pub fn kinds_without_query<'a>(
    route: &RouteConfig,
    held: &[Vec<Kind>],
    listed: impl Iterator<Item = &'a KeyColumns> + Clone,
) -> Vec<Kind> {
    let kind = |at: usize| {
        // An application may have its key from either column, and so with the padding or without.
        let is_padded = |first: &Kind| *first == Kind::Text && held[at].contains(&Kind::Char);
        (held[at].first().map(|first| if is_padded(first) { Kind::Char } else { *first }))
            .or_else(|| listed.clone().find_map(|it| it.types[at].as_ref()?.kind()))
            .unwrap_or(route.implied_kind(at))
    };
    (0..held.len()).map(kind).collect()
}
