//! Finds a placeholder whose columns disagree about which spellings are one value.
//!
//! Invariant: with no conflict, a change to any of its columns names the key that is stored.

use crate::config::RouteConfig;
use crate::key::Kind;
use crate::postgres::catalog::relations::Families;

/// Among those that the route declares. The analysis ties no column that could conflict.
pub fn spelling_conflict(route: &RouteConfig, families: &Families) -> Option<String> {
    let dependencies = route.declared();
    route.key.placeholders().iter().zip(&route.rules).enumerate().find_map(|(at, (placeholder, rule))| {
        let held = dependencies.iter().filter_map(|dependency| {
            let (table, name) = (families.get(&dependency.table)?.as_ref().ok()?.first()?, dependency.column_for(at)?);
            let column = table.column(name).ok()?;
            let described = format!("{}.{} ({})", table.name, column.quoted(), column.declared);
            Some((column.base.kind()?, described))
        });
        let held: Vec<_> = held.collect();
        let mut pairs = held.iter().flat_map(|one| held.iter().map(move |other| (one, other)));
        let (one, other) = pairs.find(|(one, other)| conflicts(one.0, other.0, rule.ignores_case))?;
        let name = &placeholder.name;
        let remedy = match one.0 {
            Kind::Citext if other.0.is_text() => format!("set params.{name} = {{ case = \"insensitive\" }}"),
            _ => "give them one type".into(),
        };
        Some(format!(
            "{} and {} do not spell {{{name}}} alike, so a change could miss its key; {remedy}, or give one table a `lookup`",
            one.1, other.1
        ))
    })
}

/// Whether `one` takes for equal some spellings that `other` tells apart.
fn conflicts(one: Kind, other: Kind, ignores_case: bool) -> bool {
    match one {
        _ if one == other => false,
        Kind::Citext => !ignores_case,
        Kind::Numeric => !other.is_integer(),
        Kind::Date => true,
        _ => false,
    }
}
