//! What keeps a server, or a table, from sending its changes by logical replication.
//!
//! Invariant: a table is proposed for publishing only if the log can carry its replica identity,
//! because publishing any other makes its `UPDATE`s fail.

use crate::config::Changes;
use crate::postgres::catalog::column::Column;
use crate::postgres::catalog::relations::{GUARDS_GENERATED_IDENTITY, Relation, ServerFacts};
use crate::postgres::catalog::slots::Slot;
use crate::postgres::connect::connection::identifier;
use crate::postgres::connect::database::Database;

pub fn server_obstacles(database: &Database, server: &ServerFacts, slots: &[Slot]) -> Vec<String> {
    let ServerFacts { role, wal_level, .. } = server;
    let publication = identifier(&database.names.publication);
    let application = database.direct.application();
    let mut standbys = server.synchronous_standby_names.split([' ', ',', '(', ')', '"']);
    let (to_logical, to_replicate) = match server.is_rds {
        true => (
            "set rds.logical_replication = 1 in the parameter group",
            format!("GRANT rds_replication TO {role}"),
        ),
        false => {
            ("run ALTER SYSTEM SET wal_level = logical", format!("ALTER ROLE {role} REPLICATION"))
        }
    };
    let or_outbox = match database.settings.changes {
        Changes::Auto => {
            ", or for routes that are not strict, run `snowshed setup`, which then makes the outbox"
        }
        _ => ", or for routes that are not strict, use changes = \"outbox\"",
    };
    let checks = [
        (server.max_wal_senders == 0, format!("max_wal_senders is 0; raise it and restart Postgres{or_outbox}")),
        (wal_level != "logical", format!(
            "wal_level is {wal_level}; {to_logical} and restart Postgres{or_outbox}"
        )),
        (!server.can_replicate, format!(
            "the role cannot replicate; run {to_replicate}{or_outbox}. Replication lets it read every table, so if the application logs in as {role}, first give snowshed a role of its own"
        )),
        (standbys.any(|name| name == "*" || name.eq_ignore_ascii_case(application)), format!(
            "synchronous_standby_names would match the feed ({application}), and commits would wait for it; list the real standbys by name"
        )),
        (slots.iter().any(|slot| !slot.ours), "a replication slot of this name serves another database or tool; choose another `namespace`".into()),
        (slots.is_empty() && server.free_slots < 1, "no replication slot is free; raise max_replication_slots".into()),
        (server.publication.is_none() && !server.can_create, format!(
            "the role cannot create a publication; run GRANT CREATE ON DATABASE {} TO {role}, or have a DBA run what `snowshed setup --print` shows for this config",
            server.database
        )),
        (server.publication.as_ref().is_some_and(|found| !found.complete), format!(
            "the publication leaves some changes out; run ALTER PUBLICATION {publication} SET (publish = 'insert, update, delete, truncate')"
        )),
    ];
    checks.into_iter().filter_map(|(stands, text)| stands.then_some(text)).collect()
}

pub fn table_obstacle(server: &ServerFacts, table: &Relation, publication: &str) -> Option<String> {
    let (name, publication) = (&table.name, identifier(publication));
    if !table.logged {
        return Some(format!("{name} is unlogged; run ALTER TABLE {name} SET LOGGED"));
    }
    let remedy = widen_identity(server, table);
    if let Some(column) =
        unfit_columns(server, table).find(|it| table.full_identity || table.identity.contains(it))
    {
        return Some(format!(
            "the replica identity of {name} has the generated column {column:?}, so publishing it would make its updates fail; {remedy}"
        ));
    }
    if !table.full_identity && table.identity.is_empty() {
        return Some(format!("{name} has no replica identity; add a primary key, or {remedy}"));
    }
    let terms = table.published.as_ref()?;
    let is_partial = terms.has_row_filter
        || table.columns.iter().any(|it| !it.generated && !terms.columns.contains(&it.name));
    is_partial.then(|| {
        format!(
            "the publication {publication} hides rows or columns of {name}; run ALTER PUBLICATION {publication} DROP TABLE {name}, and then `snowshed setup`"
        )
    })
}

/// How to get more of a changed row's old values into the log.
pub fn widen_identity(server: &ServerFacts, table: &Relation) -> String {
    let name = &table.name;
    match unfit_columns(server, table).next() {
        None => format!("run ALTER TABLE {name} REPLICA IDENTITY FULL"),
        Some(_) => format!(
            "run ALTER TABLE {name} REPLICA IDENTITY USING INDEX, with a unique index that has the key's columns and no generated one, or use changes = \"outbox\""
        ),
    }
}

/// Those that the replica identity of a published table may not have.
pub fn unfit_columns<'a>(
    server: &ServerFacts,
    table: &'a Relation,
) -> impl Iterator<Item = &'a String> {
    let is_listed = |it: &Column| {
        table.published.as_ref().is_some_and(|terms| terms.columns.contains(&it.name))
    };
    let is_guarded = server.version >= GUARDS_GENERATED_IDENTITY;
    table
        .columns
        .iter()
        .filter(move |it| is_guarded && it.generated && !is_listed(it))
        .map(|it| &it.name)
}
