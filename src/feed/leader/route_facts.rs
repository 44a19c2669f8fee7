//! Turns a survey into what the leader needs to know of each route.
//!
//! Invariant: a route whose basis has changed is spared its purge only if its values are shown to be as they were.

use std::collections::BTreeMap;

use super::purges::tracker::RouteFacts;
use crate::cache::{Route, RouteTable, Standing};
use crate::config::RouteId;
use crate::feed::stream::format::{Basis, Schema};
use crate::postgres::{Connection, Error, Survey};

pub fn route_facts(survey: &Survey, route: &Route, stands_since: Option<Basis>) -> RouteFacts {
    let found = &survey.routes[&route.id];
    let unpublished = |table| {
        format!("{table} cannot be published until the transactions that have written to it end")
    };
    let unsound = (route.standing() == Standing::Unsound)
        .then(|| "it cannot be kept right; run `snowshed check`".into());
    RouteFacts {
        route: route.id,
        basis: basis(survey, route),
        stands_since,
        obstacle: found
            .own_obstacles()
            .into_iter()
            .next()
            .or_else(|| found.unpublished.first().map(unpublished))
            .or(unsound),
        lookups: found.derivation.lookups.len(),
        tables: found
            .families
            .iter()
            .flat_map(|it| it.iter())
            .map(|table| table.name.clone())
            .collect(),
    }
}

fn basis(survey: &Survey, route: &Route) -> Option<Basis> {
    let found = &survey.routes[&route.id];
    let digests = found
        .definitions
        .as_ref()
        .map(|it| it.digests(&found.derivation.columns_read, survey.method));
    let [whole, read] = [0, 1].map(|at| Schema {
        catalog: found.fingerprints[at].clone(),
        definitions: digests.as_ref().map(|both| both[at].clone()),
    });
    let listing =
        if found.follows_listing() { route.listing_fingerprint.clone() } else { String::new() };
    (survey.is_following(route.id) && route.standing() != Standing::Unsound).then_some(Basis {
        whole,
        read: Some(read),
        listing: Some(listing),
    })
}

/// The earlier basis of each route that a migration has given another, and no other values.
pub async fn routes_left_standing(
    routes: &RouteTable,
    earlier: &Survey,
    later: &Survey,
    control: &mut Connection,
) -> Result<BTreeMap<RouteId, Basis>, Error> {
    let (mut standing, mut untouched) = (BTreeMap::new(), BTreeMap::new());
    for route in routes.iter() {
        let Some((old, _)) = basis(earlier, route)
            .zip(basis(later, route))
            .filter(|(old, new)| old.differs_from(new))
        else {
            continue;
        };
        let Some(new_tables) = earlier.routes[&route.id]
            .new_tables_if_values_stand(&later.routes[&route.id], later.method)
        else {
            continue;
        };
        if !new_tables.is_empty() && !untouched.contains_key(&new_tables) {
            match control.are_untouched(&new_tables).await {
                Err(error @ Error::Unreachable(_)) => return Err(error),
                found => untouched.insert(new_tables.clone(), found.unwrap_or(false)),
            };
        }
        standing.extend((untouched.get(&new_tables) != Some(&false)).then_some((route.id, old)));
    }
    Ok(standing)
}
