//! The leader's own derivation of each route, made again whenever the catalog may have changed it.
//!
//! Invariant: a route keeps a derivation that may be outdated only while nothing that its values
//! depend on has changed, as when a lock follows a new column.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cache::{Route, RouteTable};
use crate::config::RouteId;
use crate::postgres::{Connection, Database, Definitions, Derivation, Derivations, Error, Method};

/// One look spends about this long on deriving. So no number of routes, and no locked table, holds up its news.
const MOST_PER_LOOK: Duration = Duration::from_millis(150);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RouteDerivations {
    pub known: Derivations,
    /// Those that are outdated, each with the time of its last try.
    waiting: BTreeMap<RouteId, Option<Instant>>,
}

/// Each followed route, with its definitions.
pub type RouteDefinitions<'a> = Vec<(&'a Route, Result<Definitions, Error>)>;

impl RouteDerivations {
    /// Whether some route has yet to have its turn.
    pub fn has_backlog(&self) -> bool {
        self.waiting.values().any(Option::is_none)
    }

    pub fn is_settled(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Gives each route's definitions as they were before any of that.
    pub async fn refresh<'a>(
        &mut self,
        table: &'a RouteTable,
        database: &Database,
        connection: &mut Connection,
    ) -> Result<RouteDefinitions<'a>, Error> {
        let routes: Vec<_> =
            table.iter().filter(|it| it.config.wants_feed()).map(|it| &**it).collect();
        let definitions = connection
            .definitions(&Vec::from_iter(routes.iter().map(|it| &it.config)), &database.names)
            .await?;
        let all: Vec<_> = routes.into_iter().zip(definitions).collect();
        connection.forget_catalog();
        // A new leader must know every route before it can vouch for any.
        let (is_first, earlier, mut outdated) =
            (self.known.is_empty(), std::mem::take(&mut self.waiting), Vec::new());
        for (route, now) in all.iter().map(|(route, now)| (*route, now.as_ref().ok())) {
            let first = || {
                route.plan().map(|plan| plan.derivation.clone()).map_err(|why| Error::unfit(&*why))
            };
            if !self
                .known
                .entry(route.id)
                .or_insert_with(first)
                .as_ref()
                .is_ok_and(|it| now.is_none() || it.made_from.as_ref() == now)
            {
                outdated.push((earlier.get(&route.id).copied().flatten(), route, now));
            }
        }
        outdated.sort_by_key(|(tried_at, ..)| *tried_at);
        if !outdated.is_empty() {
            connection.forget_statements().await?;
        }
        let began = Instant::now();
        for (mut tried_at, route, now) in outdated {
            let has_turn = is_first
                || began.elapsed() < MOST_PER_LOOK
                    && tried_at.is_none_or(|it| it.elapsed() > AFTER_FAILURE);
            let known = self.known.get_mut(&route.id).expect("each route has just been entered");
            let derived = match (has_turn, &*known) {
                (true, _) => connection.derive(&route.config, database, now.cloned()).await,
                (false, Err(error)) => Err(error.clone()),
                (false, Ok(_)) => Err(Error::said(
                    "55000",
                    "its tables have changed, and it has yet to be analysed again",
                )),
            };
            tried_at = if has_turn { Some(Instant::now()) } else { tried_at };
            self.waiting.extend(derived.is_err().then_some((route.id, tried_at)));
            match derived {
                Err(error @ Error::Unreachable(_)) if has_turn => return Err(error),
                Err(error)
                    if !error.is_permanent()
                        && known.as_ref().is_ok_and(|it| has_same_values(it, now)) => {}
                derived => *known = derived.map(Arc::new),
            }
        }
        Ok(all)
    }
}

fn has_same_values(known: &Derivation, now: Option<&Definitions>) -> bool {
    match (&known.made_from, now) {
        (Some(then), Some(now)) => then.hold_in(now, &known.columns_read, Method::Logical),
        (then, now) => then.is_none() && now.is_none(),
    }
}
