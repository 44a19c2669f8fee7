//! What a DBA must run, once, for a role that can change nothing itself. It does no I/O.
//!
//! Invariant: each statement is one line. No table is published before it has a replica identity, and no
//! later partition is unless it is sure to have one.

use std::collections::BTreeSet;

use super::obstacles::unfit_columns;
use super::survey::Survey;
use crate::config::{RouteConfig, RouteId};
use crate::postgres::catalog::publication::{
    briefly_locking, publish_partitioned_table, publish_table,
};
use crate::postgres::catalog::relations::{Relation, is_in_identity};
use crate::postgres::catalog::sql_text::SqlText;
use crate::postgres::change::Method;
use crate::postgres::connect::names::Names;

pub fn grants<'a>(
    survey: &Survey,
    routes: impl Iterator<Item = (RouteId, &'a RouteConfig)>,
) -> BTreeSet<String> {
    let (role, mut all) = (&survey.server.role, BTreeSet::new());
    if survey.method == Method::Logical && !survey.server.can_replicate {
        all.insert(if survey.server.is_rds {
            format!("grant rds_replication to {role};")
        } else {
            format!("alter role {role} replication;")
        });
    }
    for (id, route) in
        routes.filter(|(_, it)| it.kind.is_sql() || it.can_list_keys() && it.filter != Some(false))
    {
        // A table under a view is read with the rights of the view's owner.
        let [_, named] = SqlText::new(&format!(
            "table {}; {}",
            route.source.table().unwrap_or_default(),
            route.source.own_sql()
        ))
        .names();
        let is_named = |table: &Relation| {
            named.iter().any(|it| {
                table
                    .name
                    .to_lowercase()
                    .replace('"', "")
                    .ends_with(&format!(".{}", it.to_lowercase()))
            })
        };
        let tables = survey.routes[&id]
            .families
            .iter()
            .map(|it| &it[0])
            .filter(|it| !it.readable && is_named(it));
        all.extend(tables.map(|it| format!("grant select on {} to {role};", it.name)));
    }
    all
}

pub fn publishing_for_good(survey: &Survey, names: &Names) -> Vec<String> {
    let (mut identities, mut publishing) = (BTreeSet::new(), BTreeSet::new());
    for (watch, family) in survey.routes.values().flat_map(|it| it.watches.iter().zip(&it.families))
    {
        let root = &family[0];
        // Every partition inherits a primary key.
        let covers_partitions = root.kind == 'p' && !root.primary_key.is_empty();
        for table in family.iter().filter(|it| it.kind == 'r' && it.logged) {
            let is_logged = |name: &String| {
                table
                    .column(name)
                    .is_ok_and(|it| it.generated || is_in_identity(std::slice::from_ref(table), it))
            };
            let has_identity = table.full_identity || !table.identity.is_empty();
            let can_be_full = unfit_columns(&survey.server, table).next().is_none();
            if can_be_full
                && !(has_identity && (!watch.needs_old_rows || watch.columns.iter().all(is_logged)))
            {
                let why = if has_identity {
                    " -- optional: it writes more to the log, and spares keys that have not changed"
                } else {
                    ""
                };
                identities.insert(
                    briefly_locking(
                        &[],
                        &format!("alter table {} replica identity full;", table.name),
                    ) + why,
                );
            }
            if !covers_partitions && table.published.is_none() && (has_identity || can_be_full) {
                publishing.insert(publish_table(names, &table.name));
            }
        }
        publishing.extend(
            (covers_partitions && root.published.is_none())
                .then(|| publish_partitioned_table(names, &root.name)),
        );
    }
    identities.into_iter().chain(publishing).collect()
}
