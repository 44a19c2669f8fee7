//! Builds a route's filter from its table, on a replica if one will do.
//!
//! Invariant: the scan sees every commit from before the new filter was begun. The feed adds the rest.

use std::sync::Arc;

use crate::cache::Route;
use crate::metrics::Metrics;
use crate::postgres::{Connection, Database, Error, Plan, Purpose, ReplicaPool};

/// Gives the number of keys.
pub async fn scan_for_filter(
    route: &Route,
    plan: &Plan,
    database: &Arc<Database>,
    metrics: &Metrics,
) -> Result<u64, Error> {
    let outcome = match on_replica(route, plan, database).await {
        Some(keys) => Ok(keys),
        None => on_primary(route, plan, database).await.map_err(Error::without_data),
    };
    metrics.filter_scans.add(1);
    route.filter.finish(outcome.is_ok());
    outcome
}

async fn on_replica(route: &Route, plan: &Plan, database: &Arc<Database>) -> Option<u64> {
    let pool = ReplicaPool::new(database);
    let (replica, mut connection) = pool.connect_for_scan().await?;
    connection.wait_for_turn(&database.names).await.ok()?;
    let counting = async |connection: &mut Connection| connection.count_keys(plan).await;
    let (keys, mut connection) =
        database.giving_way(Some(replica), connection, counting).await.ok()?;
    let bloom = route.filter.begin(keys, route.config.false_positive_rate);
    if !pool.has_caught_up_for_scan(replica, &mut connection).await {
        return None;
    }
    let server = connection.identity.id.clone();
    let scanning = async |it: &mut Connection| it.scan_keys(plan, |key| bloom.add(key)).await;
    let ((), connection) = database.giving_way(Some(replica), connection, scanning).await.ok()?;
    // Behind a pooler, it may have reached another server than the one that had caught up.
    let is_same_server = connection.identity.id == server;
    connection.close().await;
    is_same_server.then_some(keys)
}

async fn on_primary(route: &Route, plan: &Plan, database: &Database) -> Result<u64, Error> {
    let mut connection = database.connect(Purpose::Scan).await?;
    connection.wait_for_turn(&database.names).await?;
    let (keys, connection) = database
        .giving_way(None, connection, async |connection| {
            let keys = connection.count_keys(plan).await?;
            let bloom = route.filter.begin(keys, route.config.false_positive_rate);
            connection.scan_keys(plan, |key| bloom.add(key)).await.map(|()| keys)
        })
        .await?;
    connection.close().await;
    Ok(keys)
}
