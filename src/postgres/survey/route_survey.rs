//! How one route stands with its tables.
//!
//! Invariant: a table that only the filter needs costs the route its filter at worst.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::obstacles::{table_obstacle, widen_identity};
use super::spelling_conflict::spelling_conflict;
use crate::analysis::{Dependency, Listing, Reach};
use crate::config::{RouteConfig, RouteId};
use crate::key::Kind;
use crate::postgres::catalog::column::Column;
use crate::postgres::catalog::definitions::Definitions;
use crate::postgres::catalog::relations::{Families, Relation, ServerFacts, is_in_identity};
use crate::postgres::change::{Method, Watch};
use crate::postgres::derivation::derivation::Derivation;
use crate::postgres::error::Error;

#[derive(Default)]
pub struct RouteSurvey {
    pub derivation: Arc<Derivation>,
    pub watches: Vec<Watch>,
    /// For each watch, its table and those below it.
    pub families: Vec<Arc<Vec<Relation>>>,
    /// Tables that can join the publication, and have yet to.
    pub unpublished: Vec<String>,
    /// Tables whose outbox trigger is missing or lacks a column.
    pub untriggered: Vec<String>,
    /// Those whose trigger is there, but does not fire for every session.
    pub half_triggered: Vec<String>,
    pub obstacles: Vec<String>,
    /// Why the changes that its filter needs cannot be followed.
    pub filter_gap: Option<String>,
    pub blind_spots: Vec<BlindSpot>,
    /// They change with any change to its tables that does not show in the feed: the first for all
    /// columns, and the second for those that it reads. They are stored.
    pub fingerprints: [String; 2],
    /// What goes into them besides its tables.
    pub(super) outline: Vec<Value>,
    /// Everything else that its SQL uses. Only the leader reads that.
    pub definitions: Option<Definitions>,
}

/// A column that leads to keys, and whose old value the log lacks.
#[derive(PartialEq)]
pub struct BlindSpot {
    pub table: String,
    pub column: String,
    pub remedy: String,
}

pub struct Surveyor<'a> {
    pub server: &'a ServerFacts,
    pub method: Method,
    pub publication: &'a str,
    pub families: &'a Families,
}

const OTHER_PARTITIONS: &str = ". The same goes for other partitions";

/// What stands in the way of following one table.
#[derive(Default)]
struct TableSurvey {
    unpublished: Vec<String>,
    untriggered: Vec<String>,
    obstacles: Vec<String>,
}

impl RouteSurvey {
    pub fn blocked_by(obstacle: &Error) -> Self {
        Self { obstacles: vec![obstacle.to_string()], ..Self::default() }
    }

    pub fn own_obstacles(&self) -> Vec<String> {
        let triggers = self.untriggered.first().map(|table| untriggered(table));
        self.obstacles.iter().cloned().chain(triggers).collect()
    }

    pub fn follows_listing(&self) -> bool {
        self.filter_gap.is_none() && self.derivation.filter_gap.is_none()
    }

    /// Those that the leader must act on.
    pub fn watches_in_use(&self) -> impl Iterator<Item = &Watch> {
        let dependencies = &self.derivation.dependencies;
        self.watches
            .iter()
            .filter(|it| dependencies[it.dependency].shapes_values || self.follows_listing())
    }

    /// Whether an ordinary change can lead to keys that only an index of them can name.
    pub fn needs_key_index(&self, route: &RouteConfig) -> bool {
        let is_partial = |it: &Dependency| !it.names_keys(&route.rules);
        !self.blind_spots.is_empty() || self.derivation.dependencies.iter().any(is_partial)
    }
}

impl Surveyor<'_> {
    pub fn route(
        &self,
        id: RouteId,
        route: &RouteConfig,
        derivation: Arc<Derivation>,
    ) -> Result<RouteSurvey, Error> {
        let mut this = RouteSurvey { derivation: derivation.clone(), ..RouteSurvey::default() };
        let publication =
            self.server.publication.as_ref().filter(|_| self.method == Method::Logical);
        let (mut facts, declared) =
            ([(); 2].map(|()| vec![json!(publication.map(|it| &it.revision))]), route.declared());
        this.outline.clone_from(&facts[0]);
        for (position, dependency) in derivation.dependencies.iter().enumerate() {
            let family = self.families[&dependency.table].clone()?;
            let columns = watched_columns(route, dependency, &family[0])?;
            let found = self.table(&family, &columns, &mut this.half_triggered);
            let mut spots: Vec<_> =
                columns.iter().filter_map(|it| self.blind_spot(&family, it)).collect();
            let unseen = columns.iter().find(|it| it.generated && self.method == Method::Logical);
            if dependency.listing != Listing::Never {
                let generated = unseen.map(|it| {
                    format!(
                        "the log leaves out {:?}, which is generated; set filter = false",
                        it.name
                    )
                });
                let trigger = found.untriggered.first().map(|it| untriggered(it));
                let blind =
                    spots.first().filter(|_| dependency.listing == Listing::AnyRows).map(|it| {
                        format!(
                            "a lost row of {} can add a key, and the log lacks its {:?}; {}",
                            it.table, it.column, it.remedy
                        )
                    });
                let obstacle = found.obstacles.first().cloned();
                this.filter_gap = obstacle.or(trigger).or(generated).or(blind).or(this.filter_gap);
            }
            if dependency.shapes_values {
                this.obstacles.extend(found.obstacles);
                this.untriggered.extend(found.untriggered);
                spots.retain(|it| !this.blind_spots.contains(it));
                this.blind_spots.append(&mut spots);
            }
            this.unpublished.extend(found.unpublished);

            let is_derived = declared.iter().all(|it| it.reach != dependency.reach);
            let reach = json!([dependency.columns, dependency.given(), dependency.lookup()]);
            for (facts, read) in
                facts.iter_mut().zip([None, derivation.columns_read.get(&family[0].oid)])
            {
                facts.extend(family.iter().flat_map(|table| table_facts(table, read, self.method)));
                facts.extend(is_derived.then(|| reach.clone()));
            }
            facts[1].extend(family.iter().flat_map(|it| &it.attachments).map(|it| json!(it)));
            this.outline.push(reach);
            this.watches.push(self.watch(id, position, dependency, &family, &columns));
            this.families.push(family);
        }
        if route.kind.serving().strict && self.method == Method::Outbox {
            this.obstacles.push("\"strict\" needs logical replication, and the outbox is in use; with wal_level = logical and a role that can replicate, run `snowshed setup` again".into());
        }
        this.obstacles.extend(spelling_conflict(route, self.families));
        let mut seen = BTreeSet::new();
        this.obstacles.retain(|it| seen.insert(it.clone()));
        this.fingerprints = facts
            .map(|it| sha1_smol::Sha1::from(json!(it).to_string()).hexdigest()[..16].to_owned());
        Ok(this)
    }

    fn table(
        &self,
        family: &[Relation],
        columns: &[&Column],
        half_triggered: &mut Vec<String>,
    ) -> TableSurvey {
        let mut found = TableSurvey::default();
        let mut causes = BTreeSet::new();
        for table in family {
            let obstacles = found.obstacles.len();
            let (name, is_watched) =
                (&table.name, |it: &Column| columns.iter().any(|own| own.name == it.name));
            match self.method {
                _ if columns.iter().any(|it| it.is_virtual) => found.obstacles.push(format!(
                    "a key column of {name} is a virtual generated one, whose changes cannot be seen; make it STORED"
                )),
                _ if !table.is_table() => found.obstacles.push(format!(
                    "{name} is not a table, so it has no changes to follow; name the tables behind it, or give the SQL that reads it"
                )),
                Method::Logical if table.kind == 'p' => {}
                Method::Logical => match table_obstacle(self.server, table, self.publication) {
                    Some(obstacle) => found.obstacles.push(obstacle),
                    None if table.published.is_some() => {}
                    None if table.owned && self.server.publication.as_ref().is_none_or(|it| it.owned) => {
                        found.unpublished.push(name.clone())
                    }
                    None => {
                        found.obstacles.push(format!(
                            "{name} is not published, and only its owner can do that; have a DBA run what `snowshed setup --print` shows for this config"
                        ));
                    }
                },
                Method::Outbox => {
                    let is_covered = table.trigger.is_some() && table.columns.iter().all(|it| it.in_trigger || !is_watched(it));
                    if !self.server.can_use_outbox || !is_covered {
                        found.untriggered.push(name.clone());
                    } else if !table.trigger_always_fires && !half_triggered.contains(name) {
                        half_triggered.push(name.clone());
                    }
                }
            }
            // One cause is named once, however many partitions have it.
            if found.obstacles.get(obstacles).is_some_and(|it| !causes.insert(it.replace(name, "")))
            {
                found.obstacles.pop();
                let first = found.obstacles.iter_mut().find(|it| !it.ends_with(OTHER_PARTITIONS));
                first
                    .filter(|_| causes.len() == 1)
                    .into_iter()
                    .for_each(|it| *it += OTHER_PARTITIONS);
            }
        }
        found
    }

    fn blind_spot(&self, family: &[Relation], column: &Column) -> Option<BlindSpot> {
        if self.method == Method::Outbox || is_in_identity(family, column) {
            return None;
        }
        let lacks_it =
            |it: &&Relation| it.kind != 'p' && !is_in_identity(std::slice::from_ref(it), column);
        let remedy = match family.iter().find(lacks_it).filter(|_| !column.generated) {
            Some(table) if family.len() == 1 => widen_identity(self.server, table),
            Some(table) => {
                widen_identity(self.server, table) + ", and the same for each other partition"
            }
            None => "it is generated, so use changes = \"outbox\"".into(),
        };
        Some(BlindSpot { table: family[0].name.clone(), column: column.name.clone(), remedy })
    }

    fn watch(
        &self,
        route: RouteId,
        position: usize,
        dependency: &Dependency,
        family: &[Relation],
        columns: &[&Column],
    ) -> Watch {
        let names = |columns: &mut dyn Iterator<Item = &Column>| {
            columns.map(|it| it.name.clone()).collect()
        };
        // A publication may name a partition's changes after any table above it.
        let relations =
            family.iter().flat_map(|table| table.ancestors.iter().copied().chain([table.oid]));
        let is_compared = |name: &String| {
            family.iter().all(|table| table.column(name).is_ok_and(|it| it.is_compared_by_trigger))
        };
        let read = dependency
            .read
            .as_ref()
            .filter(|read| self.method == Method::Logical || read.iter().all(is_compared));
        Watch {
            route,
            dependency: position,
            relations: relations.collect(),
            columns: names(&mut columns.iter().copied()),
            padded: names(
                &mut columns.iter().copied().filter(|it| it.base.kind() == Some(Kind::Char)),
            ),
            identity: names(&mut family[0].columns.iter().filter(|it| is_in_identity(family, it))),
            read: read.map(|it| it.iter().cloned().collect()),
            needs_old_rows: dependency.shapes_values || dependency.listing == Listing::AnyRows,
        }
    }
}

/// `read` has the columns that count, unless all do.
pub(super) fn table_facts(
    table: &Relation,
    read: Option<&BTreeSet<String>>,
    method: Method,
) -> Vec<Value> {
    let columns = table.columns.iter().filter(|it| read.is_none_or(|read| read.contains(&it.name)));
    let types: Vec<_> = columns.map(|it| (it.number, &it.name, &it.declared)).collect();
    let source = match method {
        Method::Logical => (table.kind != 'p').then(|| json!(table.memberships)),
        Method::Outbox => Some(json!(table.trigger)),
    };
    std::iter::once(json!([table.oid, table.file, types])).chain(source).collect()
}

fn untriggered(table: &str) -> String {
    format!(
        "{table} has no outbox trigger for this route, or the role may not use the outbox; run `snowshed setup`"
    )
}

fn watched_columns<'a>(
    route: &RouteConfig,
    dependency: &Dependency,
    table: &'a Relation,
) -> Result<Vec<&'a Column>, Error> {
    let columns = dependency.columns.iter().map(|name| table.column(name));
    let columns = columns.collect::<Result<Vec<_>, _>>()?;
    if let Reach::Placeholders(held) = &dependency.reach {
        for (column, at) in columns.iter().zip(held) {
            column.key_kind(route.rules[*at].ignores_case)?;
        }
    }
    Ok(columns)
}
