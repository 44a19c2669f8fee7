//! Whether what has happened to a route's tables between two surveys has left its values as they were.
//! It does no I/O.
//!
//! Invariant: in any doubt, they have changed.

use super::route_survey::{RouteSurvey, table_facts};
use crate::postgres::catalog::column::Column;
use crate::postgres::catalog::relations::Relation;
use crate::postgres::change::Method;

impl RouteSurvey {
    /// If the values stand, gives the tables that have joined its families. Those must also never have had a row.
    pub fn new_tables_if_values_stand<'a>(
        &self,
        later: &'a Self,
        method: Method,
    ) -> Option<Vec<&'a str>> {
        let read = &self.derivation.columns_read;
        let (ours, theirs) = self.definitions.as_ref().zip(later.definitions.as_ref())?;
        if self.outline != later.outline
            || *read != later.derivation.columns_read
            || !ours.hold_in(theirs, read, method)
        {
            return None;
        }
        let mut new = Vec::new();
        for (before, after) in self.families.iter().zip(&later.families) {
            let read = read.get(&before[0].oid);
            let is_as_before = |old: &Relation| {
                let Some(now) = after.iter().find(|it| it.oid == old.oid) else { return false };
                let mut columns =
                    old.columns.iter().filter(|it| read.is_none_or(|read| read.contains(&it.name)));
                // A new file holds the same values, unless a column was converted, or rows changed unseen. That
                // is by a spell unlogged, or by truncating a partition, which has no outbox trigger for it.
                let has_same_rows = old.file == now.file
                    || if method == Method::Logical { old.is_listed } else { !old.partition }
                        && columns.all(|it| {
                            now.column(&it.name).is_ok_and(|now| now.version == it.version)
                        });
                has_same_rows
                    && old.attachments == now.attachments
                    && table_facts(&without_storage(old), read, method)
                        == table_facts(&without_storage(now), read, method)
            };
            if before[0].oid != after[0].oid || !before.iter().all(is_as_before) {
                return None;
            }
            new.extend(
                after
                    .iter()
                    .filter(|it| before.iter().all(|old| old.oid != it.oid))
                    .map(|it| &*it.name),
            );
        }
        Some(new)
    }
}

/// With no file, and no sizes on its types. A new size that can change a value gives a new file.
fn without_storage(table: &Relation) -> Relation {
    let mut table = Relation { file: 0, ..table.clone() };
    for Column { declared, base, .. } in &mut table.columns {
        if ["varchar", "numeric"].contains(&&*base.name) {
            declared.truncate(declared.find('(').unwrap_or(declared.len()));
        }
    }
    table
}
