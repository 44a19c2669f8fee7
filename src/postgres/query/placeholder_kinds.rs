//! Decides the type of each placeholder.
//!
//! Invariant: it is the type by which Postgres compares the key, so that the spellings which find
//! one row meet in one key.

use crate::config::RouteConfig;
use crate::key::Kind;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::query::key_rows::KeyColumns;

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
}

/// A query may take a date, say, as text and cast it. The key is then a date all the same.
/// `is_cast` says whether it does so wherever it uses the parameter.
pub fn kind_of_parameter(parameter: Kind, is_cast: bool, columns: &[Kind]) -> Kind {
    let Some(&column) = columns.iter().find(|it| !it.is_printed_as_stored()) else {
        return parameter;
    };
    let is_alike = |it: &Kind| *it == column || column == Kind::Numeric && it.is_integer();
    // Compared as text, `5.00` and `Ab` are not the `5` and `ab` that these would make of them.
    let is_compared_as_text = !is_cast && matches!(column, Kind::Numeric | Kind::Citext);
    let is_columns =
        parameter == Kind::Text && !is_compared_as_text && columns.iter().all(is_alike);
    if is_columns { column } else { parameter }
}

/// With no query: the kind of the first column that holds or lists it, or else what its rule implies.
pub fn kinds_without_query<'a>(
    route: &RouteConfig,
    held: &[Vec<Kind>],
    listed: impl Iterator<Item = &'a KeyColumns> + Clone,
) -> Vec<Kind> {
    let kind = |at: usize| {
        let is_number = route.rules[at].is_numeric() || route.key.placeholders()[at].width > 0;
        (held[at].first().copied())
            .or_else(|| listed.clone().find_map(|it| it.types[at].as_ref()?.kind()))
            .unwrap_or(if is_number { Kind::Int8 } else { Kind::Text })
    };
    (0..held.len()).map(kind).collect()
}
