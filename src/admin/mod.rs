//! The admin port: probes, status and metrics, all read-only.

mod http;
mod key_access;
mod key_status;
mod prometheus;
mod read_status;
mod status;

pub use http::{Admin, Phase};
pub use key_access::{KeyAccess, authorization};
pub use key_status::KeyStatus;
pub use read_status::ReadStatus;
#[cfg(test)]
pub use status::ProblemStatus;
pub use status::{ObservedStatus, RouteStatus, SlowReadStatus, Status};
