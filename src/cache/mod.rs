//! Everything between a miss and its reply: precheck, singleflight, lease, queue, query, fill.

mod access;
mod cache;
mod filter;
mod hot_keys;
mod lease;
mod load;
mod local;
mod read;
mod routes;
mod worker_cache;

pub use access::read_access::{Proof, ReadAccess};
pub use cache::Cache;
pub use filter::rebuild::keep_filters;
pub use lease::invalidator::Invalidator;
pub use lease::lease::{Claim, Lease, Settled, Settlement};
pub use lease::store::LeaseStore;
pub use load::budget::Budget;
pub use load::loader::run_loaders;
pub use load::queue::Loaded;
pub use load::scheduler::{Job, LoadScheduler, NextQuery, Priority, QueryOutcome, Refusal};
pub use local::local_cache::LocalValue;
pub use local::tracking::keep_tracking;
pub use read::answer::{Answer, LoadResult, ReadReply};
pub use read::build_waiter::OwedBuilds;
pub use read::fill_policy::{FillAction, FillEvent, FillPolicy, LEASE_MARGIN};
pub use read::filler::Warmed;
pub use read::precheck::{Miss, Precheck};
pub use read::read_through::Alias;
pub use read::singleflight::LoadKey;
pub use routes::coverage::Coverage;
pub use routes::route::{Route, RoutedKey};
pub use routes::table::RouteTable;
pub use worker_cache::WorkerCache;
