//! Says in words which keys a change to a table deletes.

use crate::analysis::{Dependency, Reach};
use crate::config::RouteConfig;

/// `values` are those of one key's placeholders. Without them it speaks of any key.
pub fn describe(dependency: &Dependency, route: &RouteConfig, values: Option<&[String]>) -> String {
    let part = |at: &usize| match values {
        Some(values) => values[*at].clone(),
        None => format!("{{{}}}", route.key.placeholders()[*at].name),
    };
    let rows = match &dependency.reach {
        Reach::Placeholders(held) if !held.is_empty() => {
            let equalities = dependency
                .columns
                .iter()
                .zip(held)
                .map(|(name, at)| format!("{name} = {}", part(at)));
            format!("a row with {}", equalities.collect::<Vec<_>>().join(" and "))
        }
        Reach::Lookup { sql, gives } => {
            let parts = gives.iter().flatten().map(part).collect::<Vec<_>>().join(", ");
            let (parts, sql) = (
                if parts.is_empty() { "the key".into() } else { parts },
                sql.split_whitespace().collect::<Vec<_>>().join(" "),
            );
            format!("a row whose {} leads to {parts} by `{sql}`", dependency.columns.join(", "))
        }
        _ => "any row".into(),
    };
    let updates = match &dependency.read {
        None => "any update".into(),
        Some(read) if read.is_empty() => "no update".into(),
        Some(read) => {
            format!("an update of {}", Vec::from_iter(read.iter().map(String::as_str)).join(", "))
        }
    };
    format!("{}: {rows}; {updates} counts", dependency.table)
}
