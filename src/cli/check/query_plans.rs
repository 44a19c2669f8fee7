//! What a route's plans show: a key that is compared loosely, and a lookup with no index.
//!
//! Invariant: a plan that cannot be had is no fault here, since the trial load reports its cause.

use std::collections::BTreeSet;

use super::report::Report;
use crate::config::{RouteConfig, Source};
use crate::key::Kind;
use crate::postgres::{Comparison, Connection, Error, Names, Plan, PlanNode};

/// Filters and changes know a key by its columns. A query that also finds the row under other
/// spellings would be denied them, or have them outlive a change.
pub async fn check_comparisons(
    route: &RouteConfig,
    plan: &Plan,
    control: &mut Connection,
    names: &Names,
    report: &mut Report,
) -> Result<(), Error> {
    let (Source::Query { query, .. }, name) = (&route.source, route.name()) else { return Ok(()) };
    let Some(explained) = unless_refused(control.generic_plan(query).await)? else { return Ok(()) };
    for (at, kind) in plan.codec.kinds().enumerate() {
        let (placeholder, rule) = (&route.key.placeholders()[at].name, &route.rules[at]);
        let comparisons: Vec<_> =
            explained.nodes.iter().flat_map(|it| it.comparisons(at + 1)).collect();
        let has_one_spelling = kind.is_integer() || matches!(kind, Kind::Uuid | Kind::Date);
        let is_held = route.dependencies().iter().any(|it| it.column_for(at).is_some());
        if let Some(first) = comparisons.first().filter(|_| has_one_spelling && is_held)
            && comparisons.iter().all(|it| it.column.is_none())
        {
            report.warning(format_args!(
                "route {name:?}: its query compares {{{placeholder}}} by {}, and a change deletes only the key that equals its column; if others depend on the row, give the table a `lookup`, or leave `columns` out of `depends_on`",
                first.text
            ));
        }
        if has_one_spelling
            || kind == Kind::Citext
            || !route.is_known_by_columns(at)
            || rule.values.is_some()
        {
            continue;
        }
        let is_loose = comparisons.iter().any(|it| it.column.is_none() && it.ignores_case());
        if rule.ignores_case && !is_loose && comparisons.iter().any(|it| it.column.is_some()) {
            report.warning(format_args!("route {name:?}: its query gets {{{placeholder}}} in lower case and compares it exactly, so it finds no row with a capital; compare lower(column) = ${}", at + 1));
        }
        let is_followed = |it: &&Comparison<'_>| {
            it.is_exact(kind == Kind::Numeric)
                || if rule.ignores_case { it.is_lowered } else { it.ignores_case() }
        };
        let doubt = match comparisons.iter().find(|it| !is_followed(it)) {
            Some(other) => Some(format!("compares {{{placeholder}}} by {}", other.text)),
            // A plan does not show the collation of a comparison.
            None if query.to_lowercase().contains("collate ") => Some("names a collation".into()),
            None if comparisons.is_empty() => Some(format!(
                "compares {{{placeholder}}} where its plan does not show it, as in a function"
            )),
            None => loose_column(&explained.nodes, at + 1, control, names).await?.map(|column| {
                format!(
                    "compares {{{placeholder}}} with {column}, whose collation is nondeterministic"
                )
            }),
        };
        if let Some(doubt) = doubt.filter(|_| rule.pattern.is_none()) {
            report.warning(format_args!(
                "route {name:?}: its query {doubt}, and only the spelling in the column is followed; if others can match, refuse them with `pattern` in params.{placeholder}, or set filter = false and leave `columns` out of `depends_on`"
            ));
        }
    }
    Ok(())
}

async fn loose_column(
    nodes: &[PlanNode],
    parameter: usize,
    control: &mut Connection,
    names: &Names,
) -> Result<Option<String>, Error> {
    for node in nodes {
        let Some(table) = &node.table else { continue };
        let table = control.family(table, names).await?.swap_remove(0);
        let mut columns =
            node.comparisons(parameter).into_iter().filter_map(|it| table.column(&it.column?).ok());
        if let Some(column) = columns.find(|it| !it.deterministic) {
            return Ok(Some(column.quoted()));
        }
    }
    Ok(None)
}

pub async fn check_lookups(
    route: &RouteConfig,
    plan: &Plan,
    control: &mut Connection,
    names: &Names,
    report: &mut Report,
) -> Result<(), Error> {
    let (name, dependencies) = (route.name(), route.dependencies());
    for (at, lookup) in &plan.lookups {
        let (dependency, mut remedies) = (&dependencies[*at], BTreeSet::new());
        let subject = format!("route {name:?}: the lookup for {}", dependency.table);
        let explained = match control.generic_plan(&lookup.for_one_row).await {
            Err(error) if error.is_permission_denied() => {
                report.fault(format_args!("{subject}: {}", error.with_privilege_remedy()));
                continue;
            }
            explained => unless_refused(explained)?,
        };
        for node in explained.iter().flat_map(|it| &it.nodes) {
            let Some(table) = &node.table else { continue };
            let table = control.family(table, names).await?.swap_remove(0);
            let compared = (1..=dependency.columns.len()).flat_map(|n| node.comparisons(n));
            let compared: Vec<_> =
                compared.filter_map(|it| table.column(&it.column?).ok()).collect();
            if compared.is_empty() && node.is_sequential {
                remedies.insert(format!("index the columns by which it reads {}", table.name));
            } else if !compared.is_empty()
                && !compared.iter().any(|it| table.indexed.contains(&it.name))
            {
                let columns: Vec<_> = compared.iter().map(|it| it.quoted()).collect();
                remedies.insert(format!(
                    "run CREATE INDEX ON {} ({})",
                    table.name,
                    columns.join(", ")
                ));
            }
        }
        if let Some(remedy) = remedies.first() {
            report.warning(format_args!("{subject} reads a whole table for each change; {remedy}"));
        }
    }
    Ok(())
}

fn unless_refused<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error @ Error::Unreachable(_)) => Err(error),
        outcome => Ok(outcome.ok()),
    }
}
