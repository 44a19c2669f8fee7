//! The leader's own derivation of each route, made again whenever the catalog may have changed it.
//!
//! Invariant: a route keeps a derivation that may be outdated only while nothing that its values
//! depend on has changed, as when a lock follows a new column.

use std::sync::Arc;

use crate::cache::Route;
use crate::postgres::{Connection, Database, Definitions, Derivations, Error, Method};

/// Gives the route's definitions as they are now.
pub async fn refresh_derivation(
    derivations: &mut Derivations,
    route: &Route,
    database: &Database,
    connection: &mut Connection,
) -> Result<Definitions, Error> {
    let known = match derivations.get(&route.id) {
        Some(known) => known.clone().ok(),
        None => route.plan().ok().map(|plan| plan.derivation.clone()),
    };
    derivations.extend(known.clone().map(|it| (route.id, Ok(it))));
    let now = connection.definitions(&route.config, &database.names).await;
    let stands = match (&known, &now) {
        (_, Err(Error::Unreachable(_))) | (Some(_), Err(_)) => return now,
        (Some(known), Ok(now)) if known.made_from.as_ref() == Some(now) => return Ok(now.clone()),
        (Some(known), Ok(now)) => {
            let digest = |it: &Definitions| it.digest(&known.columns_read, Method::Logical);
            known.made_from.as_ref().map(digest) == Some(digest(now))
        }
        (None, _) => false,
    };
    connection.forget_statements().await?;
    match connection.derive(&route.config, database).await {
        Err(error @ Error::Unreachable(_)) => return Err(error),
        Err(error) if stands && !error.is_permanent() => {}
        derived => _ = derivations.insert(route.id, derived.map(Arc::new)),
    }
    now
}
