//! Decides the type of each placeholder.
//!
//! Invariant: it is the type by which Postgres compares the key, so that the spellings which find
//! one row meet in one key.

use super::statements::Statement;
use crate::analysis::{Comparisons, Parameter, Type};
use crate::config::{RouteConfig, Source};
use crate::key::Kind;
use crate::postgres::catalog::key_types::KEY_TYPES;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::names::Names;
use crate::postgres::error::Error;
use crate::postgres::query::key_rows::KeyColumns;

pub fn parameters(route: &RouteConfig, kinds: &[Kind]) -> Vec<Parameter> {
    let parts = route.key.placeholders().iter().zip(&route.rules).zip(kinds);
    parts
        .map(|((placeholder, rule), kind)| Parameter {
            name: placeholder.name.clone(),
            compared_as: Type::Key(*kind),
            ignores_case: rule.ignores_case,
        })
        .collect()
}

impl Connection {
    pub(super) async fn placeholder_kinds(
        &mut self,
        route: &RouteConfig,
        statements: &[Statement],
        is_followed: bool,
        names: &Names,
    ) -> Result<Vec<Kind>, Error> {
        let held = match self.column_kinds(route, names).await {
            // The survey says what is wrong with a dependency. The route loads all the same.
            Err(error) if error.is_permanent() && matches!(route.source, Source::Query { .. }) => {
                vec![Vec::new(); route.rules.len()]
            }
            held => held?,
        };
        match &route.source {
            Source::Table { .. } => Ok(held.into_iter().flatten().collect()),
            Source::Query { query, .. } => {
                // A route that has been served with no feed, or by `depends_on`, keeps its spellings.
                let heeds_sql = is_followed && route.source.depends_on().is_empty();
                self.kinds_in_query(route, query, statements, held, heeds_sql).await
            }
            Source::Client(_) => self.kinds_without_query(route, statements, &held, names).await,
        }
    }

    /// For each placeholder, the kinds of the columns that are declared to hold it.
    async fn column_kinds(
        &mut self,
        route: &RouteConfig,
        names: &Names,
    ) -> Result<Vec<Vec<Kind>>, Error> {
        let mut kinds = vec![Vec::new(); route.rules.len()];
        for dependency in route.declared() {
            for (at, rule) in route.rules.iter().enumerate() {
                if let Some(name) = dependency.column_for(at) {
                    let family = self.family(&dependency.table, names).await?;
                    kinds[at].push(family[0].column(name)?.key_kind(rule.ignores_case)?);
                }
            }
        }
        Ok(kinds)
    }

    async fn kinds_in_query(
        &mut self,
        route: &RouteConfig,
        query: &str,
        statements: &[Statement],
        mut held: Vec<Vec<Kind>>,
        heeds_sql: bool,
    ) -> Result<Vec<Kind>, Error> {
        let taken = self.describe(query).await?.parameters.clone();
        let (used, wanted) = (taken.len(), held.len());
        if used != wanted {
            return Err(Error::unfit(format!(
                "the key has {wanted} placeholders but the query has {used} parameters; use $1, $2 for them, in order"
            )));
        }
        let mut kinds = Vec::new();
        for (parameter, n) in taken.iter().zip(1..) {
            let name = &parameter.name;
            kinds.push(parameter.kind().ok_or_else(|| {
                Error::unfit(format!("${n} is {name}, but a placeholder must be {KEY_TYPES}; write ${n}::text::{name}"))
            })?);
        }
        let listed = self.listed_kinds(route).await?;
        if !kinds.contains(&Kind::Text) {
            return Ok(kinds);
        }
        for (at, seen) in comparisons(route, statements, &kinds).iter().enumerate() {
            if held[at].is_empty() {
                // A key in lower case would be another value wherever else the query uses it.
                held[at].extend(seen.columns.iter().filter(|it| heeds_sql && **it != Kind::Citext));
                held[at].extend(listed[at]);
            }
            if kinds[at] == Kind::Text {
                kinds[at] = kind_of_text(&held[at], seen, heeds_sql);
            }
        }
        Ok(kinds)
    }

    /// The kind of the first column that holds or lists it, or else what its rule implies.
    async fn kinds_without_query(
        &mut self,
        route: &RouteConfig,
        statements: &[Statement],
        held: &[Vec<Kind>],
        names: &Names,
    ) -> Result<Vec<Kind>, Error> {
        let mut listed = self.listed_kinds(route).await?;
        for dependency in route.source.depends_on().iter().filter(|it| it.lookup().is_some()) {
            let found = self.plan_lookup(route, dependency, names).await?.kinds();
            listed.iter_mut().zip(found).for_each(|(kind, found)| *kind = kind.or(found));
        }
        let seen = comparisons(route, statements, &vec![Kind::Text; held.len()]);
        let kind = |at: usize| {
            let mut columns = held[at].iter().chain(&seen[at].columns).copied();
            match columns.next() {
                // An application may have its key from either column, and so with the padding or without.
                Some(Kind::Text) if columns.any(|it| it == Kind::Char) => Kind::Char,
                first => {
                    let cast = seen[at].casts.iter().copied().find(|it| *it != Kind::Citext);
                    first.or(listed[at]).or(cast).unwrap_or(route.implied_kind(at))
                }
            }
        };
        Ok((0..held.len()).map(kind).collect())
    }

    /// Those of the columns of `keys`.
    async fn listed_kinds(&mut self, route: &RouteConfig) -> Result<Vec<Option<Kind>>, Error> {
        let Some(keys) = route.source.keys() else { return Ok(vec![None; route.rules.len()]) };
        Ok(KeyColumns::new(route, "keys", &self.describe(keys).await?.columns)?.kinds())
    }
}

fn comparisons(route: &RouteConfig, statements: &[Statement], kinds: &[Kind]) -> Vec<Comparisons> {
    let (parameters, mut all) =
        (parameters(route, kinds), vec![Comparisons::default(); kinds.len()]);
    for analysed in statements.iter().filter_map(|it| it.analyse(&parameters).ok()) {
        for (known, seen) in all.iter_mut().zip(analysed.comparisons) {
            known.columns.extend(seen.columns);
            known.casts.extend(seen.casts);
            known.is_compared_as_text |= seen.is_compared_as_text;
        }
    }
    all
}

/// A query may take a date, say, as text and cast it. The key is then a date all the same.
fn kind_of_text(columns: &[Kind], seen: &Comparisons, heeds_sql: bool) -> Kind {
    let respelt = columns.iter().find(|it| !it.is_printed_as_stored());
    let Some(&column) = respelt.or(columns.first().filter(|_| heeds_sql)) else {
        return Kind::Text;
    };
    let is_alike = |it: &Kind| Type::Key(*it).is_like(&Type::Key(column));
    // As text, `5.00` and `Ab` are not the `5` and `ab` that a key would make of them.
    let is_converted = matches!(column, Kind::Date | Kind::Char)
        || seen.casts.iter().any(is_alike) && !seen.is_compared_as_text;
    if is_converted && columns.iter().all(is_alike) { column } else { Kind::Text }
}
