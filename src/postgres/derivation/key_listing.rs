//! Decides whether a route can have a filter, and what must then be followed for its sake.
//!
//! Invariant: with a filter, every key that joins the route's list is named by some change.

use std::collections::BTreeSet;

use super::placeholder_kinds::parameters;
use crate::analysis::{Analysed, Dependency, analyse_keys};
use crate::config::{RouteConfig, Source};
use crate::key::Kind;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::query::key_rows::KeyColumns;

#[derive(Default)]
pub struct KeyListing {
    /// It lists the keys, in the place of `keys` or of a view.
    pub derived_sql: Option<String>,
    pub dependencies: Vec<Dependency>,
    pub gap: Option<FilterGap>,
}

/// Why a route can have no filter.
pub enum FilterGap {
    /// The user has not asked for one, and need not hear of it.
    Unasked,
    /// With the remedy.
    Because(String),
}

impl KeyListing {
    fn none(why: String) -> Self {
        Self { gap: Some(FilterGap::Because(why)), ..Self::default() }
    }

    fn unasked() -> Self {
        Self { gap: Some(FilterGap::Unasked), ..Self::default() }
    }
}

impl Connection {
    /// `analysed` is of the route's query, or of the statement on its table.
    pub(super) async fn key_listing(
        &mut self,
        route: &RouteConfig,
        kinds: &[Kind],
        analysed: Option<&Analysed>,
        is_followed: bool,
        names: &Names,
    ) -> Result<KeyListing, Error> {
        if let Some(keys) = route.source.keys() {
            return match loose_placeholder(route, kinds, analysed) {
                _ if route.filter == Some(false) => Ok(KeyListing::unasked()),
                Some(why) => Ok(KeyListing::none(why)),
                None if is_followed => self.listing_by_keys(route, keys, kinds, names).await,
                None => Ok(KeyListing::default()),
            };
        }
        if let Some(table) = route.source.table() {
            let table = self.relation(table, names).await?;
            if table.kind != 'v' {
                let columns: Vec<_> =
                    table.key_columns(route)?.iter().map(|it| it.name.clone()).collect();
                // The filter has only the rows that pass `where`.
                let has_condition =
                    matches!(route.source, Source::Table { condition: Some(_), .. });
                let own = analysed.and_then(|it| {
                    it.dependencies
                        .iter()
                        .find(|it| it.table == table.name && it.columns == columns)
                });
                let read = own.map_or_else(
                    || (!has_condition).then(|| BTreeSet::from_iter(columns.clone())),
                    |it| it.read.clone(),
                );
                let dependencies = vec![Dependency::listing_keys(&table.name, columns, read)];
                return Ok(KeyListing { dependencies, ..KeyListing::default() });
            }
        }
        let may_derive = route.may_derive_keys() || route.source.table().is_some();
        Ok(match analysed.and_then(|it| it.key_table.clone()).filter(|_| may_derive && !kinds.is_empty()) {
            Some(found) => {
                let columns: Vec<_> = found.columns.iter().map(|it| identifier(it)).collect();
                let sql = format!("select {} from {}", columns.join(", "), found.table);
                KeyListing { derived_sql: Some(sql), dependencies: vec![found], gap: None }
            }
            None if route.filter == Some(true) && !is_followed && route.can_list_keys() => KeyListing::default(),
            None if route.filter == Some(true) => KeyListing::none(
                "no table provably has one row for each of its keys; list them with `keys`, in a query route".into(),
            ),
            None => KeyListing::unasked(),
        })
    }

    async fn listing_by_keys(
        &mut self,
        route: &RouteConfig,
        keys: &str,
        kinds: &[Kind],
        names: &Names,
    ) -> Result<KeyListing, Error> {
        let gives = KeyColumns::new(route, "keys", &self.describe(keys).await?.columns)?.given();
        let statement = self.statement(keys, names).await?;
        let analysed = analyse_keys(keys, &parameters(route, kinds), &gives, &statement.catalog);
        let others = self.unaccounted(&statement, analysed.as_deref(), kinds.len(), names).await?;
        let dependencies = analysed.unwrap_or_default();
        let inexact =
            dependencies.iter().find(|it| !it.names_keys(&route.rules)).or(others.first());
        Ok(match statement.reads.clock.as_ref().or(inexact.map(|it| &it.table)) {
            Some(name) => KeyListing::none(format!(
                "`keys` reads {name}, whose changes do not say which keys they add; list every key that may come to exist, by plain columns, or set filter = false"
            )),
            None => KeyListing { dependencies, ..KeyListing::default() },
        })
    }
}

/// The filter knows a key only as `keys` spells it, and would deny another spelling that has a value.
fn loose_placeholder(
    route: &RouteConfig,
    kinds: &[Kind],
    analysed: Option<&Analysed>,
) -> Option<String> {
    let is_loose = |at: &usize| {
        let (rule, seen) = (&route.rules[*at], analysed.map(|it| &it.comparisons[*at]));
        matches!(kinds[*at], Kind::Text | Kind::Char | Kind::Numeric)
            && rule.values.is_none()
            && rule.pattern.is_none()
            && seen.is_none_or(|it| !it.is_tied || it.loose.is_some())
    };
    let at = (0..kinds.len()).find(is_loose).filter(|_| route.kind.is_sql())?;
    let name = &route.key.placeholders()[at].name;
    Some(format!(
        "its query may find a row by another spelling of {{{name}}} than `keys` has; if only case differs, set params.{name} = {{ case = \"insensitive\" }}, or else refuse the others with `pattern`, or set filter = false"
    ))
}
