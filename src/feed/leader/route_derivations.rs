//! The leader's own derivation of each route, made again whenever the catalog may have changed it.
//!
//! Invariant: a route keeps a derivation that may be outdated only while nothing that its values
//! depend on has changed, as when a lock follows a new column.

use std::sync::Arc;

use crate::cache::{Route, RouteTable};
use crate::postgres::{Connection, Database, Definitions, Derivation, Derivations, Error, Method};

/// Gives each route's definitions as they were before any of that.
pub async fn refresh_derivations<'a>(
    derivations: &mut Derivations,
    table: &'a RouteTable,
    database: &Database,
    connection: &mut Connection,
) -> Result<Vec<(&'a Route, Result<Definitions, Error>)>, Error> {
    let mut all = Vec::new();
    for route in table.iter().filter(|it| it.config.wants_feed()) {
        match connection.definitions(&route.config, &database.names).await {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            definitions => all.push((&**route, definitions)),
        }
    }
    connection.forget_catalog();
    let mut has_old_statements = true;
    for (route, now) in all.iter().map(|(route, now)| (route, now.as_ref().ok())) {
        let first =
            || route.plan().map(|plan| plan.derivation.clone()).map_err(|why| Error::unfit(&*why));
        let known = derivations.entry(route.id).or_insert_with(first);
        if known.as_ref().is_ok_and(|it| now.is_none() || it.made_from.as_ref() == now) {
            continue;
        }
        if std::mem::take(&mut has_old_statements) {
            connection.forget_statements().await?;
        }
        match connection.derive(&route.config, database, now.cloned()).await {
            Err(error @ Error::Unreachable(_)) => return Err(error),
            Err(error)
                if !error.is_permanent()
                    && known.as_ref().is_ok_and(|it| has_same_values(it, now)) => {}
            derived => *known = derived.map(Arc::new),
        }
    }
    Ok(all)
}

fn has_same_values(known: &Derivation, now: Option<&Definitions>) -> bool {
    let digest = |it: &Definitions| it.digest(&known.columns_read, Method::Logical);
    known.made_from.as_ref().map(digest) == now.map(digest)
}
