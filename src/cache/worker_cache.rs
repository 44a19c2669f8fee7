//! The parts of the cache that belong to one thread, because they hold its connections to Redis.

use std::rc::Rc;
use std::sync::Arc;

use super::access::prober::AccessProber;
use super::access::write_checker::WriteChecker;
use super::cache::Cache;
use super::client_loaded::fill_guard::FillGuard;
use super::hot_keys::refresher::Refresher;
use super::lease::invalidator::Invalidator;
use super::read::filler::Filler;
use super::read::read_through::ReadThrough;
use crate::redis::Client;

pub struct WorkerCache {
    pub filler: Rc<Filler>,
    pub read_through: ReadThrough,
    pub invalidator: Invalidator,
    pub refresher: Rc<Refresher>,
    pub prober: Rc<AccessProber>,
    pub write_checker: Rc<WriteChecker>,
    pub fill_guard: Rc<FillGuard>,
}

impl WorkerCache {
    /// `redis` is on snowshed's own identity.
    pub fn new(cache: &Arc<Cache>, redis: &Client) -> Self {
        let filler = Rc::new(Filler::new(cache, redis));
        let (invalidator, write_checker) =
            (Invalidator::new(cache, redis), WriteChecker::new(&redis.topology));
        Self {
            read_through: ReadThrough::new(cache, &filler, &invalidator),
            refresher: Rc::new(Refresher::new(cache, &invalidator, &filler)),
            prober: Rc::new(AccessProber::new(cache, redis, &write_checker)),
            fill_guard: FillGuard::new(cache, &invalidator),
            invalidator,
            write_checker,
            filler,
        }
    }
}
