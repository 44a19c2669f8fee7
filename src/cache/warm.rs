//! Fills one key ahead of any reader. Invariant: it goes through the same lease and gate as a miss.

use std::sync::Arc;

use bytes::Bytes;

use super::Reader;
use super::flight::Answer;
use super::gate::Lane;
use super::lease::Claim;
use crate::route::RouteId;

pub enum Warmed {
    Filled,
    /// It was there, is being loaded, or has no value.
    Skipped,
    Failed(Arc<str>),
}

impl Reader {
    pub async fn warm(&self, route: RouteId, key: &Bytes) -> Warmed {
        if !self.cache.is_loadable(route, key) {
            return Warmed::Skipped;
        }
        let departure = self.depart(route, key);
        match self.acquire(route, key, self.lease_life()).await {
            Ok(Claim::Granted(lease)) => match self
                .load_and_fill(route, key, Some(lease), departure, Lane::Normal)
                .await
                .answer
            {
                Answer::Value(_) => Warmed::Filled,
                Answer::Absent => Warmed::Skipped,
                Answer::Failed(refusal) => Warmed::Failed(refusal.to_string().into()),
            },
            Ok(_) => Warmed::Skipped,
            Err(failure) => Warmed::Failed(failure.to_string().into()),
        }
    }
}
