//! One look at the server and at every route's tables. Invariant: it changes nothing, and waits
//! for no lock on a table.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::obstacles::server_obstacles;
use super::route_survey::{RouteSurvey, Surveyor};
use crate::config::{Changes, RouteConfig, RouteId};
use crate::postgres::catalog::definitions::Definitions;
use crate::postgres::catalog::relations::{Families, ServerFacts};
use crate::postgres::catalog::slots::Slot;
use crate::postgres::change::Method;
use crate::postgres::connect::connection::Connection;
use crate::postgres::connect::database::Database;
use crate::postgres::derivation::derivation::Derivation;
use crate::postgres::error::Error;

/// For each route that has tables. Or why there is none.
pub type Derivations = BTreeMap<RouteId, Result<Arc<Derivation>, Error>>;

pub struct Survey {
    pub method: Method,
    pub server: ServerFacts,
    /// What stands in the way of every route, each with its remedy.
    pub obstacles: Vec<String>,
    /// What our slot holds back, if there is one.
    pub retained_wal: Option<u64>,
    pub routes: BTreeMap<RouteId, RouteSurvey>,
}

impl Survey {
    pub fn can_follow(&self, route: RouteId) -> bool {
        let route_survey = &self.routes[&route];
        self.obstacles.is_empty()
            && route_survey.derivation.dependencies.iter().any(|it| it.shapes_values)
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

    /// Those that its routes rest on.
    pub fn relations(&self) -> BTreeSet<u32> {
        let tables = self.routes.values().flat_map(|it| &it.families).flat_map(|it| it.iter());
        let used = self
            .routes
            .values()
            .flat_map(|it| it.definitions.iter().chain(&it.derivation.made_from))
            .flat_map(Definitions::relations);
        tables.flat_map(|it| it.ancestors.iter().copied().chain([it.oid])).chain(used).collect()
    }
}

impl Connection {
    pub async fn derive_all<'a>(
        &mut self,
        database: &Database,
        routes: impl IntoIterator<Item = (RouteId, &'a RouteConfig)>,
    ) -> Result<Derivations, Error> {
        let routes: Vec<_> = routes.into_iter().filter(|(_, it)| it.has_tables()).collect();
        let is_followed =
            |route: &RouteConfig| route.wants_feed() && database.settings.changes != Changes::Off;
        let followed: Vec<_> =
            routes.iter().map(|(_, it)| *it).filter(|it| is_followed(it)).collect();
        let (mut definitions, mut derivations) =
            (self.definitions(&followed, &database.names).await?.into_iter(), Derivations::new());
        self.forget_catalog();
        for (id, route) in routes {
            let made_from = is_followed(route).then(|| definitions.next()?.ok()).flatten();
            match self.derive(route, database, made_from).await {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                derived => derivations.insert(id, derived.map(Arc::new)),
            };
        }
        Ok(derivations)
    }

    /// For the method that is in use, unless it is given another.
    pub async fn survey<'a>(
        &mut self,
        database: &Database,
        method: Option<Method>,
        routes: impl IntoIterator<Item = (RouteId, &'a RouteConfig)>,
        derivations: &Derivations,
    ) -> Result<Survey, Error> {
        let server = self.server(&database.names).await?;
        let (slots, mut obstacles) = (self.slots(&database.names).await?, Vec::new());
        let method = method.unwrap_or(method_in_use(database.settings.changes, &server, &slots));
        if self.identity.standby {
            obstacles.push("the server is a standby; point `url` at the primary".into());
        }
        if method == Method::Logical {
            obstacles.extend(server_obstacles(database, &server, &slots));
        }
        let routes = Vec::from_iter(routes);
        let declared: Vec<_> = routes.iter().flat_map(|(_, it)| it.declared()).collect();
        let derived = derivations.values().flatten().flat_map(|it| &it.dependencies);
        let tables = BTreeSet::from_iter(declared.iter().chain(derived).map(|it| &*it.table));
        self.read_families(&Vec::from_iter(tables), &database.names).await?;
        let (mut route_surveys, mut families) = (BTreeMap::new(), Families::new());
        for (id, route) in routes {
            let found =
                match derivations.get(&id).filter(|_| route.wants_feed()) {
                    None => Ok(RouteSurvey::default()),
                    Some(Err(error)) => Err(error.clone()),
                    Some(Ok(derivation)) => {
                        let declared = route.declared();
                        let tables =
                            declared.iter().chain(&derivation.dependencies).map(|it| &it.table);
                        self.add_families(database, tables, &mut families).await?;
                        let publication = &database.names.publication;
                        Surveyor { server: &server, method, publication, families: &families }
                            .route(id, route, derivation.clone())
                    }
                };
            route_surveys.insert(id, found.unwrap_or_else(|error| RouteSurvey::blocked_by(&error)));
        }
        Ok(Survey {
            method,
            server,
            obstacles,
            retained_wal: slots.iter().filter(|slot| slot.ours).map(|slot| slot.retained_wal).max(),
            routes: route_surveys,
        })
    }

    async fn add_families(
        &mut self,
        database: &Database,
        tables: impl Iterator<Item = &String>,
        families: &mut Families,
    ) -> Result<(), Error> {
        for table in tables {
            let Entry::Vacant(entry) = families.entry(table.clone()) else { continue };
            match self.family(table, &database.names).await {
                Err(Error::TimedOut) => {
                    let text = format!(
                        "reading the partitions of {table} from the catalog took too long; have a superuser run ANALYZE"
                    );
                    return Err(Error::said("53000", &text));
                }
                Err(error) if !error.is_permanent() => return Err(error),
                family => entry.insert(family),
            };
        }
        Ok(())
    }
}

/// It does not depend on the role, so that a fleet agrees on it.
fn method_in_use(changes: Changes, server: &ServerFacts, slots: &[Slot]) -> Method {
    let has_durable_slot = slots.iter().any(|slot| slot.ours && !slot.temporary);
    match changes {
        Changes::Outbox => Method::Outbox,
        Changes::Auto if server.has_outbox && !has_durable_slot => Method::Outbox,
        _ => Method::Logical,
    }
}
