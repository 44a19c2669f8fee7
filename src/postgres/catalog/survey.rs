//! Decides, from the catalog, whether each route's changes can be followed, and if not, why.
//!
//! Invariant: a table is proposed for publishing only if the log can carry its replica identity,
//! because publishing any other makes its `UPDATE`s fail.

use std::collections::BTreeMap;
use std::collections::hash_map::{Entry, HashMap};

use serde_json::json;

use super::column::Column;
use super::relations::{Relation, ServerFacts};
use super::slots::Slot;
use super::spelling_conflict::spelling_conflict;
use crate::config::{Changes, Dependency, Reach, RouteConfig, RouteId};
use crate::key::Kind;
use crate::postgres::change::Watch;
use crate::postgres::connect::connection::{Connection, identifier};
use crate::postgres::connect::database::Database;
use crate::postgres::error::Error;

/// From this version, a published table cannot be updated if its replica identity has a generated
/// column that the publication leaves out.
pub const GUARDS_GENERATED_IDENTITY: u32 = 180_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Logical,
    Outbox,
}

impl Method {
    /// It does not depend on the role, so that a fleet agrees on it.
    fn in_use(changes: Changes, server: &ServerFacts, slots: &[Slot]) -> Self {
        let has_durable_slot = slots.iter().any(|slot| slot.ours && !slot.temporary);
        match changes {
            Changes::Outbox => Self::Outbox,
            Changes::Auto if server.has_outbox && !has_durable_slot => Self::Outbox,
            _ => Self::Logical,
        }
    }
}

pub struct Survey {
    pub method: Method,
    pub server: ServerFacts,
    /// What stands in the way of every route, each with its remedy.
    pub obstacles: Vec<String>,
    /// What our slot holds back, if there is one.
    pub retained_wal: Option<u64>,
    pub routes: BTreeMap<RouteId, RouteSurvey>,
}

/// How one route stands with its tables.
#[derive(Default)]
pub struct RouteSurvey {
    pub watches: Vec<Watch>,
    /// Each table that the route names, followed by those below it.
    pub families: Vec<Vec<Relation>>,
    /// Tables that can join the publication, and have yet to.
    pub unpublished: Vec<String>,
    /// Those that could, if their owner added them.
    pub unowned: Vec<String>,
    /// Tables whose outbox trigger is missing or lacks a column.
    pub untriggered: Vec<String>,
    /// Those whose trigger is there, but does not fire for every session.
    pub half_triggered: Vec<String>,
    pub obstacles: Vec<String>,
    /// Changes with any change to its tables that does not show in the feed. It is stored.
    pub fingerprint: String,
    /// The same for everything else that its SQL uses. Only the leader reads that.
    pub definitions: Option<String>,
}

impl Survey {
    pub fn can_follow(&self, route: RouteId) -> bool {
        let route_survey = &self.routes[&route];
        self.obstacles.is_empty()
            && !route_survey.watches.is_empty()
            && route_survey.own_obstacles().is_empty()
    }

    /// Whether the route's changes are flowing, with nothing left to do first.
    pub fn is_following(&self, route: RouteId) -> bool {
        self.can_follow(route) && self.routes[&route].unpublished.is_empty()
    }

    pub fn is_following_any(&self) -> bool {
        self.routes.keys().any(|route| self.is_following(*route))
    }

    pub fn followable(&self) -> impl Iterator<Item = RouteId> {
        self.routes.keys().copied().filter(|route| self.can_follow(*route))
    }

    pub fn set_definitions(&mut self, route: RouteId, digest: String) {
        self.routes.entry(route).or_default().definitions = Some(digest);
    }
}

impl RouteSurvey {
    pub fn own_obstacles(&self) -> Vec<String> {
        let triggers = self.untriggered.first().map(|table| {
            format!("{table} has no outbox trigger for this route, or the role may not use the outbox; run `snowshed setup`")
        });
        self.obstacles.iter().cloned().chain(triggers).collect()
    }
}

impl Connection {
    /// For the method that is in use, unless it is given another.
    pub async fn survey<'a>(
        &mut self,
        database: &Database,
        method: Option<Method>,
        routes: impl IntoIterator<Item = (RouteId, &'a RouteConfig)>,
    ) -> Result<Survey, Error> {
        let server = self.server(&database.names).await?;
        let (slots, mut obstacles) = (self.slots(&database.names).await?, Vec::new());
        let method = method.unwrap_or(Method::in_use(database.settings.changes, &server, &slots));
        if self.identity.standby {
            obstacles.push("the server is a standby; point `url` at the primary".into());
        }
        if method == Method::Logical {
            obstacles.extend(server_obstacles(database, &server, &slots));
        }
        let (mut route_surveys, mut families) = (BTreeMap::new(), HashMap::new());
        for (id, route) in routes {
            if !route.wants_feed() {
                route_surveys.insert(id, RouteSurvey::default());
                continue;
            }
            for table in route.dependencies().into_iter().map(|it| it.table) {
                if let Entry::Vacant(entry) = families.entry(table) {
                    match self.family(entry.key(), &database.names).await {
                        Err(Error::TimedOut) => {
                            let text = format!(
                                "reading the partitions of {} from the catalog took too long; have a superuser run ANALYZE",
                                entry.key()
                            );
                            return Err(Error::said("53000", &text));
                        }
                        Err(error) if !error.is_permanent() => return Err(error),
                        family => entry.insert(family),
                    };
                }
            }
            let route_survey = RouteSurvey::new(database, &server, method, id, route, &families);
            route_surveys.insert(
                id,
                route_survey.unwrap_or_else(|error| RouteSurvey {
                    obstacles: vec![error.to_string()],
                    ..RouteSurvey::default()
                }),
            );
        }
        Ok(Survey {
            method,
            server,
            obstacles,
            retained_wal: slots.iter().filter(|slot| slot.ours).map(|slot| slot.retained_wal).max(),
            routes: route_surveys,
        })
    }
}

impl RouteSurvey {
    fn new(
        database: &Database,
        server: &ServerFacts,
        method: Method,
        id: RouteId,
        route: &RouteConfig,
        families: &HashMap<String, Result<Vec<Relation>, Error>>,
    ) -> Result<Self, Error> {
        let mut route_survey = Self::default();
        let revision = server
            .publication
            .as_ref()
            .filter(|_| method == Method::Logical)
            .map(|found| &found.revision);
        let mut facts = vec![json!(revision)];
        for (position, dependency) in route.dependencies().into_iter().enumerate() {
            let family = families[&dependency.table].clone()?;
            let (columns, spells_key) = watched_columns(route, &dependency, &family[0])?;
            for table in &family {
                let types: Vec<_> = table
                    .columns
                    .iter()
                    .map(|column| (column.number, &column.name, &column.declared))
                    .collect();
                facts.push(json!([table.oid, table.file, types]));
                let has_virtual_key =
                    table.columns.iter().any(|it| it.is_virtual && columns.contains(&it.name));
                match method {
                    _ if has_virtual_key => route_survey.obstacles.push(format!(
                        "a key column of {} is a virtual generated one, whose changes cannot be seen; make it STORED, and use changes = \"outbox\"",
                        table.name
                    )),
                    _ if !matches!(table.kind, 'r' | 'p') => route_survey.obstacles.push(format!(
                        "{} is not a table, so it has no changes to follow; use a query route whose `depends_on` names the tables behind it",
                        table.name
                    )),
                    Method::Logical if table.kind == 'p' => {}
                    Method::Logical => {
                        facts.push(json!(table.memberships));
                        match table_obstacle(server, table, &columns, &database.names.publication) {
                            Some(obstacle) => route_survey.obstacles.push(obstacle),
                            None if table.published.is_some() => {}
                            None if table.owned && server.publication.as_ref().is_none_or(|found| found.owned) => route_survey.unpublished.push(table.name.clone()),
                            None => {
                                route_survey.unowned.push(table.name.clone());
                                route_survey.obstacles.push(format!(
                                    "{} is not published, and only its owner can do that; have a DBA run what `snowshed setup --print` shows for this config",
                                    table.name
                                ));
                            }
                        }
                    }
                    Method::Outbox => {
                        facts.push(json!(table.trigger));
                        if !server.can_use_outbox || !trigger_covers(table, &columns) {
                            route_survey.untriggered.push(table.name.clone());
                        } else if !table.trigger_always_fires {
                            route_survey.half_triggered.push(table.name.clone());
                        }
                    }
                }
            }
            // A publication may name a partition's changes after any table above it.
            let relations =
                family.iter().flat_map(|table| table.ancestors.iter().copied().chain([table.oid]));
            let is_padded =
                |it: &&Column| it.base.kind() == Some(Kind::Char) && columns.contains(&it.name);
            let padded = family[0].columns.iter().filter(is_padded).map(|it| it.name.clone());
            route_survey.watches.push(Watch {
                route: id,
                relations: relations.collect(),
                padded: padded.collect(),
                columns,
                dependency: position,
                spells_key,
            });
            route_survey.families.push(family);
        }
        if route.kind.serving().strict && method == Method::Outbox {
            route_survey.obstacles.push("\"strict\" needs logical replication, and the outbox is in use; with wal_level = logical and a role that can replicate, run `snowshed setup` again".into());
        }
        route_survey.obstacles.extend(spelling_conflict(route, &route_survey.families));
        route_survey.fingerprint =
            sha1_smol::Sha1::from(json!(facts).to_string()).hexdigest()[..16].to_owned();
        Ok(route_survey)
    }
}

/// Their exact names, and whether they spell a key as they are printed.
fn watched_columns(
    route: &RouteConfig,
    dependency: &Dependency,
    table: &Relation,
) -> Result<(Vec<String>, bool), Error> {
    let held = if let Reach::Placeholders(held) = &dependency.reach { Some(held) } else { None };
    let (mut names, mut spells_key) =
        (Vec::new(), held.is_some_and(|it| it.len() == route.rules.len()));
    for (at, name) in dependency.columns.iter().enumerate() {
        let ignores_case = held.is_some_and(|held| route.rules[held[at]].ignores_case);
        let column = table.column(name)?;
        let is_encoded = held.is_some_and(|held| route.rules[held[at]].encoding.is_some());
        spells_key &=
            column.key_kind(ignores_case)?.is_printed_as_stored() && !ignores_case && !is_encoded;
        names.push(column.name.clone());
    }
    Ok((names, spells_key))
}

fn server_obstacles(database: &Database, server: &ServerFacts, slots: &[Slot]) -> Vec<String> {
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

fn table_obstacle(
    server: &ServerFacts,
    table: &Relation,
    columns: &[String],
    publication: &str,
) -> Option<String> {
    let (name, publication) = (&table.name, identifier(publication));
    let missing_from = |list: &[String]| columns.iter().find(|column| !list.contains(column));
    let generated =
        table.columns.iter().find(|column| column.generated && columns.contains(&column.name));
    if !table.logged {
        return Some(format!("{name} is unlogged; run ALTER TABLE {name} SET LOGGED"));
    }
    if let Some(column) = generated {
        return Some(format!(
            "{:?} of {name} is generated, and the log leaves it out; key on another column, or if no route is strict, use changes = \"outbox\"",
            column.name
        ));
    }
    let listed = table.published.as_ref().map(|terms| &terms.columns);
    let is_listed = |column: &Column| listed.map(|listed| listed.contains(&column.name));
    let unfit: Vec<_> = table
        .columns
        .iter()
        .filter(|_| server.version >= GUARDS_GENERATED_IDENTITY)
        .filter(|column| column.generated && is_listed(column) != Some(true))
        .map(|column| &column.name)
        .collect();
    let remedy = if unfit.is_empty() {
        format!("run ALTER TABLE {name} REPLICA IDENTITY FULL")
    } else {
        format!(
            "run ALTER TABLE {name} REPLICA IDENTITY USING INDEX, with a unique index that has the key's columns and no generated one, or use changes = \"outbox\""
        )
    };
    if let Some(column) = unfit.iter().find(|it| table.full_identity || table.identity.contains(it))
    {
        return Some(format!(
            "the replica identity of {name} has the generated column {column:?}, so publishing it would make its updates fail; {remedy}"
        ));
    }
    if !table.full_identity && table.identity.is_empty() {
        return Some(format!("{name} has no replica identity; add a primary key, or {remedy}"));
    }
    if let Some(column) = missing_from(&table.identity).filter(|_| !table.full_identity) {
        return Some(format!("{column:?} is not in the replica identity of {name}; {remedy}"));
    }
    let is_partial = table.published.as_ref()?.has_row_filter
        || table.columns.iter().any(|it| !it.generated && is_listed(it) == Some(false));
    is_partial.then(|| {
        format!(
            "the publication {publication} hides rows or columns of {name}; run ALTER PUBLICATION {publication} DROP TABLE {name}, and then `snowshed setup`"
        )
    })
}

fn trigger_covers(table: &Relation, columns: &[String]) -> bool {
    table.trigger.is_some()
        && table.columns.iter().all(|it| it.in_trigger || !columns.contains(&it.name))
}
