//! What a DBA must run, once, for a role that can change nothing itself. It does no I/O.
//!
//! Invariant: each statement is one line. No table is published before it has a replica identity, and no
//! later partition is unless it is sure to have one.

use std::collections::BTreeSet;

use super::obstacles::unfit_columns;
use super::survey::Survey;
use crate::config::RouteConfig;
use crate::postgres::catalog::publication::{
    briefly_locking, publish_partitioned_table, publish_table,
};
use crate::postgres::catalog::relations::is_in_identity;
use crate::postgres::catalog::rights::Rights;
use crate::postgres::change::Method;
use crate::postgres::connect::names::Names;

pub fn replication_grant(survey: &Survey) -> Option<String> {
    let role = &survey.server.role;
    (survey.method == Method::Logical && !survey.server.can_replicate).then(|| {
        match survey.server.is_rds {
            true => format!("grant rds_replication to {role};"),
            false => format!("alter role {role} replication;"),
        }
    })
}

/// `named` is what the route's own SQL names. A table under a view is read with the rights of the view's owner.
pub fn grants(
    survey: &Survey,
    route: &RouteConfig,
    named: &[Rights],
    names: &Names,
) -> Vec<String> {
    let role = &survey.server.role;
    let runs_sql = route.kind.is_sql() || route.can_list_keys() && route.filter != Some(false);
    let of_relation = |it: &Rights| {
        // The survey cannot see into such a schema, so it has not found the table.
        let is_hidden =
            !it.may_use_schema && it.has_primary_key && survey.method == Method::Logical;
        [
            (!it.may_use_schema).then(|| format!("grant usage on schema {} to {role};", it.schema)),
            (runs_sql && !it.may_select).then(|| format!("grant select on {} to {role};", it.name)),
            is_hidden.then(|| publish_partitioned_table(names, &it.name)),
        ]
    };
    named.iter().flat_map(of_relation).flatten().collect()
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
