//! What every thread shares about the routes. Invariant: nothing here does any I/O.

use std::sync::Arc;

use tokio::sync::Notify;

use super::flight::Flights;
use super::gate::Gate;
use super::hottest::Hottest;
use super::memory::Memory;
use super::permit::Permits;
use super::{Coverage, RouteState};
use crate::config::Config;
use crate::metrics::Metrics;
use crate::redis::Keyspace;
use crate::route::{RouteId, Router};

pub struct Cache {
    pub router: Router,
    pub routes: Vec<RouteState>,
    pub keyspace: Keyspace,
    pub metrics: Arc<Metrics>,
    pub permits: Permits,
    pub gate: Gate,
    pub memory: Memory,
    pub hottest: Hottest,
    /// Asks for the routes to be planned again, as the schema may have changed.
    pub replan: Notify,
    pub(super) flights: Flights,
}

impl Cache {
    pub fn new(config: &Config, metrics: Arc<Metrics>) -> Arc<Self> {
        let templates = config.routes.iter().map(|route| (route.db, route.key.clone()));
        let state = |route| RouteState::new(route, config.postgres.as_ref());
        Arc::new(Self {
            router: Router::new(&config.namespace, templates.collect()),
            routes: config.routes.iter().map(state).collect(),
            keyspace: Keyspace::new(&config.namespace),
            permits: Permits::new(&config.routes),
            gate: Gate::new(config),
            memory: Memory::new(config.memory, config.routes.len()),
            hottest: Hottest::default(),
            flights: Flights::default(),
            replan: Notify::new(),
            metrics,
        })
    }

    /// A key's row may have changed or appeared: nothing that this process knows of it stands.
    pub fn forget(&self, route: RouteId, key: &[u8]) {
        self.routes[route].filter.add(key);
        self.memory.forget(route, key);
    }

    /// The same on the word of a client, which can make keys up.
    pub fn forget_written(&self, route: RouteId, key: &[u8]) {
        let state = &self.routes[route];
        // If the feed is live it will name the key, should there be such a row.
        let is_needed_for_long = state.coverage() != Coverage::Live || state.config.filter_first;
        state.filter.add_written(key, is_needed_for_long);
        self.memory.forget(route, key);
    }

    /// Any of a route's rows may have changed or appeared.
    pub fn forget_route(&self, route: RouteId) {
        self.routes[route].filter.doubt();
        self.memory.forget_route(route);
    }

    /// Changes to a route may have gone unheard.
    pub fn doubt_route(&self, route: RouteId) {
        self.routes[route].filter.doubt();
        self.memory.doubt_route(route);
    }

    /// Whether snowshed stores this key for this route, and so may delete it.
    pub fn owns(&self, route: RouteId, key: &[u8]) -> bool {
        self.router.find(self.routes[route].config.db, key) == Some(route)
    }
}
