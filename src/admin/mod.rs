//! The admin port: probes, status and metrics, all read-only.

mod http;
mod prometheus;
mod status;

pub use http::{Admin, Phase};
pub use status::{ObservedStatus, RouteStatus, Status};
