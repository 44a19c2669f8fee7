//! Finds a key's route. The first that matches wins, and snowshed's own keys match none.
//!
//! Invariant: a table's routes never change. Whoever needs a route later keeps the route, and does not
//! match the key again.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::prefix_index::PrefixIndex;
use super::route::Route;
use crate::config::{RouteConfig, RouteId};
use crate::key::Invalid;
use crate::postgres::{Database, Plan};

pub struct RouteTable {
    reserved_prefix: Vec<u8>,
    /// No route has had it, or any later one.
    next_id: RouteId,
    routes: Vec<Arc<Route>>,
    by_id: BTreeMap<RouteId, Arc<Route>>,
    index: PrefixIndex,
    /// These spare the requests of other configs a closer look.
    has_guarded_routes: bool,
    pub has_strict_routes: bool,
    needs_normalizing: AtomicBool,
}

/// How a key that matches a route stands with the one that is stored for its row.
pub enum Spelling {
    Stored,
    /// The row is stored under this key.
    Alias(Vec<u8>),
    Invalid(Invalid),
    /// The route has no SQL yet, for this reason.
    Unknown(Arc<str>),
}

impl RouteTable {
    pub fn new(namespace: &str, configs: &[RouteConfig], database: Option<&Database>) -> Self {
        let empty = Self::of(format!("{namespace}:").into_bytes(), Vec::new(), RouteId::default());
        empty.followed_by(configs, database)
    }

    /// The table for a new config. A route is carried over if it has the same settings and keys.
    pub fn followed_by(&self, configs: &[RouteConfig], database: Option<&Database>) -> Self {
        let mut next_id = self.next_id;
        let route = |(at, config): (usize, &RouteConfig)| {
            let earlier = configs[..at].iter().filter(|it| may_overlap(it, config));
            let shadows: Vec<_> = earlier.map(RouteConfig::name).collect();
            let kept = self.iter().find(|it| it.config == *config && it.shadowed_by == shadows);
            kept.cloned().unwrap_or_else(|| {
                let id = next_id;
                next_id = id.next();
                Arc::new(Route::new(id, config, shadows, database))
            })
        };
        let routes = configs.iter().enumerate().map(route).collect();
        Self::of(self.reserved_prefix.clone(), routes, next_id)
    }

    fn of(reserved_prefix: Vec<u8>, routes: Vec<Arc<Route>>, next_id: RouteId) -> Self {
        let index = PrefixIndex::new(&routes);
        let by_id = routes.iter().map(|route| (route.id, route.clone())).collect();

        Self {
            needs_normalizing: AtomicBool::new(routes.iter().any(|it| it.needs_normalizing())),
            has_guarded_routes: routes.iter().any(|it| it.config.kind.is_guarded()),
            has_strict_routes: routes.iter().any(|it| it.config.kind.serving().strict),
            reserved_prefix,
            next_id,
            routes,
            by_id,
            index,
        }
    }

    #[inline]
    pub fn has_guarded_routes(&self) -> bool {
        self.has_guarded_routes
    }

    /// Whether any route has, or has had, a free spelling.
    #[inline]
    pub fn needs_normalizing(&self) -> bool {
        self.needs_normalizing.load(Relaxed)
    }

    pub fn set_plan(&self, route: &Route, plan: Result<Plan, Arc<str>>) {
        let is_free = plan.as_ref().is_ok_and(|plan| plan.codec.needs_normalizing());
        self.needs_normalizing.fetch_or(is_free, Relaxed);
        route.set_plan(plan);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    /// In the order of the config.
    pub fn iter(&self) -> std::slice::Iter<'_, Arc<Route>> {
        self.routes.iter()
    }

    /// Those whose fills are guarded.
    pub fn guarded(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.iter().filter(|route| route.config.kind.is_guarded())
    }

    /// What Redis must report writes to.
    pub fn local_prefixes(&self) -> Vec<&[u8]> {
        self.iter()
            .filter(|it| it.config.kind.serving().local)
            .map(|it| it.config.key.prefix())
            .collect()
    }

    pub fn configs(&self) -> impl Iterator<Item = (RouteId, &RouteConfig)> {
        self.iter().map(|route| (route.id, &route.config))
    }

    pub fn named(&self, name: &str) -> Option<&Arc<Route>> {
        self.iter().find(|route| route.name == name)
    }

    pub fn get(&self, id: RouteId) -> Option<&Arc<Route>> {
        self.by_id.get(&id)
    }

    #[inline]
    pub fn find(&self, db: u32, key: &[u8]) -> Option<&Arc<Route>> {
        let mut candidates = self.index.candidates(key).iter();
        candidates
            .find(|route| route.config.db == db && route.config.matches(key))
            .filter(|_| !key.starts_with(&self.reserved_prefix))
    }

    /// Whether this is the route that the key is found under. A route that a reload has replaced
    /// shares the keys of its successor.
    pub fn leads_to(&self, route: &Route, key: &[u8]) -> bool {
        self.find(route.config.db, key).is_some_and(|it| it.id == route.id || it.name == route.name)
    }

    pub fn spelling(&self, route: &Route, key: &[u8]) -> Spelling {
        let judge = |plan: &Plan| match plan.codec.canonical(key) {
            Ok(Cow::Borrowed(_)) => Spelling::Stored,
            Ok(Cow::Owned(stored)) if self.leads_to(route, &stored) => Spelling::Alias(stored),
            Ok(Cow::Owned(_)) => Spelling::Invalid(Invalid::foreign()),
            Err(invalid) => Spelling::Invalid(invalid),
        };
        route.with_plan(judge).unwrap_or_else(Spelling::Unknown)
    }

    /// Whether `key` is the route's, valid, and in the spelling that is stored.
    pub fn is_loadable(&self, route: &Route, key: &[u8]) -> bool {
        self.leads_to(route, key) && matches!(self.spelling(route, key), Spelling::Stored)
    }

    /// The key that is stored in place of `key`, if that is another.
    pub fn canonical_spelling(&self, route: &Route, key: &[u8]) -> Option<Vec<u8>> {
        match (route.config.kind.is_sql() || route.needs_normalizing())
            .then(|| self.spelling(route, key))?
        {
            Spelling::Alias(stored) if route.owns(key) => Some(stored),
            _ => None,
        }
    }
}

fn may_overlap(one: &RouteConfig, other: &RouteConfig) -> bool {
    let (a, b) = (one.key.prefix(), other.key.prefix());
    one.db == other.db && (a.starts_with(b) || b.starts_with(a))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn first_match_in_the_right_database() {
        let text = [(0, "p:{id}:name"), (0, "p:{id}"), (1, "{any}")]
            .map(|(db, key)| format!("[[route]]\nkey = '{key}'\ndb = {db}\nloader = 'client'\n"));
        let config =
            crate::config::Config::parse(None, &text.concat(), Default::default()).unwrap();
        let table = RouteTable::new("ns", &config.routes, None);
        let found = |db, key: &str| table.find(db, key.as_bytes()).map(|route| &*route.name);
        assert_eq!(found(0, "p:1:name"), Some("p:{id}:name"));
        assert_eq!(found(0, "p:1"), Some("p:{id}"));
        assert_eq!(found(1, "p:1"), Some("{any} (db 1)"));
        assert_eq!([found(0, "q"), found(1, "ns:1:lease"), found(1, "")], [None; 3]);
    }

    #[test]
    fn many_alike_routes_match_as_if_tried_in_turn() {
        let keys =
            ["p:a:{id}:x", "p:{id}:y", "p:ab{id}", "p:a{id}", "p1:{id}", "p12:{id}", "p", "{any}z"];
        let text =
            keys.map(|key| format!("[[route]]\nkey = '{key}'\nloader = 'client'\n")).concat();
        let config = crate::config::Config::parse(None, &text, Default::default()).unwrap();
        let (table, mut chance) =
            (RouteTable::new("ns", &config.routes, None), fastrand::Rng::with_seed(1));
        for _ in 0..20_000 {
            let parts = (0..chance.usize(..6))
                .filter_map(|_| chance.choice([":", ":", "a", "b", "1", "2", "x", "y", "z"]));
            let key = std::iter::once("p").chain(parts).collect::<String>().into_bytes();
            let first = table.iter().find(|it| it.config.key.matches(&key));
            assert_eq!(table.find(0, &key).map(|it| it.id), first.map(|it| it.id));
        }
    }

    #[test]
    fn a_route_is_carried_over_only_with_its_settings_and_its_keys() {
        let configs = |routes: &[(&str, u8)]| {
            let route = |(key, hold): &(&str, u8)| {
                format!("[[route]]\nkey = '{key}'\nloader = 'client'\nhold = '{hold}s'\n")
            };
            let text: String = routes.iter().map(route).collect();
            crate::config::Config::parse(None, &text, Default::default()).unwrap().routes
        };
        let first = configs(&[("a:{id}", 1), ("b:{id}", 1), ("c:x:{id}", 1), ("c:{id}", 1)]);
        let old = RouteTable::new("ns", &first, None);
        let new = old.followed_by(&configs(&[("b:{id}", 2), ("a:{id}", 1), ("c:{id}", 1)]), None);
        let kept: Vec<_> = new.iter().map(|it| old.get(it.id).is_some()).collect();
        assert_eq!(kept, [false, true, false]);
    }
}
