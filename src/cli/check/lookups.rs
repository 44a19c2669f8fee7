//! Finds a lookup that the role may not run, or that reads a whole table.

use super::report::Report;
use crate::postgres::{Connection, Derivation, Error};

pub async fn check_lookups(
    name: &str,
    derivation: &Derivation,
    control: &mut Connection,
    report: &mut Report,
) -> Result<(), Error> {
    for (at, lookup) in &derivation.lookups {
        let subject =
            format!("route {name:?}: the lookup for {}", derivation.dependencies[*at].table);
        let scanned = match control.scanned_tables(&lookup.for_one_row).await {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(error) if error.is_permission_denied() => {
                report.fault(format_args!("{subject}: {}", error.with_privilege_remedy()));
                continue;
            }
            scanned => scanned.unwrap_or_default(),
        };
        let indexes: Vec<_> =
            lookup.missing_indexes.iter().map(|it| format!("CREATE INDEX ON {it}")).collect();
        let remedy = match scanned.first() {
            _ if !indexes.is_empty() => format!("run {}", indexes.join(" and ")),
            Some(table) => format!("index the columns by which it reads {table}"),
            None => continue,
        };
        report.warning(format_args!("{subject} reads a whole table for each change; {remedy}"));
    }
    Ok(())
}
