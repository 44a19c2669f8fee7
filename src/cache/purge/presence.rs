//! Asks Redis which of some keys are worth invalidating.
//!
//! Invariant: a key's value and its lease or record are looked at in one step, so a fill that lands
//! meanwhile is seen as one or the other.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::scan::companion_of;
use crate::cache::lease::invalidator::{Invalidator, KEYS_PER_COMMAND};
use crate::cache::routes::route::{Route, RoutedKey};
use crate::redis::{CALLS_AT_ONCE, Failure, Script};

pub struct Presence {
    invalidator: Invalidator,
    script: Script,
}

impl Presence {
    pub fn new(invalidator: &Invalidator) -> Self {
        let script = concat!(include_str!("../lease/lua/holds.lua"), include_str!("present.lua"));
        Self { invalidator: invalidator.clone(), script: Script::new(script) }
    }

    /// Keeps those that hold a value of the route's type, or have a load or a build under way.
    pub async fn filter(
        &self,
        route: &Arc<Route>,
        keys: Vec<Bytes>,
    ) -> Result<Vec<RoutedKey>, Failure> {
        let topology = &self.invalidator.redis.topology;
        let ask_all = async || {
            let runs: Vec<_> =
                keys.chunks(if topology.has_slots() { 1 } else { KEYS_PER_COMMAND }).collect();
            let mut present = Vec::new();
            for together in runs.chunks(CALLS_AT_ONCE) {
                present
                    .extend(try_join_all(together.iter().map(|run| self.ask(route, run))).await?);
            }
            Ok(present.concat())
        };
        topology.retry_on_crossslot(ask_all).await
    }

    async fn ask(&self, route: &Arc<Route>, keys: &[Bytes]) -> Result<Vec<RoutedKey>, Failure> {
        let (Invalidator { cache, redis, .. }, config) = (&self.invalidator, &route.config);
        let companions: Vec<_> =
            keys.iter().map(|key| cache.keyspace.beside(companion_of(route), key)).collect();
        let names: Vec<_> =
            keys.iter().map(|it| &it[..]).chain(companions.iter().map(Vec::as_slice)).collect();
        let arguments =
            [config.redis_type_name(), if config.kind.is_guarded() { "1" } else { "0" }];
        let found = redis
            .in_db(config.db)
            .eval(&self.script, &names, &arguments.map(str::as_bytes))
            .await?;
        // On a route with SQL, snowshed knows that it stored no other type.
        if !config.kind.is_sql() && found.items().iter().any(|it| it.integer() == Some(2)) {
            route.evidence.note_key_left();
        }
        let present = keys.iter().zip(found.items()).filter(|(_, it)| it.integer() == Some(1));
        Ok(present.map(|(key, _)| RoutedKey { route: route.clone(), key: key.clone() }).collect())
    }
}
