//! What sidecars share so that Postgres's cost follows the work, and not their number: a list of
//! members, one budget, and filters.

mod filter_copy;
mod filter_scan;
mod filter_source;
mod filter_upkeep;
mod members;
mod membership;
mod rollout_watch;
mod route_upkeep;
mod served_routes;
mod share;

pub use filter_upkeep::keep_filters;
pub use membership::{MemberStatus, Membership};
pub use route_upkeep::keep_served_routes;
pub use served_routes::ServedRoutes;
