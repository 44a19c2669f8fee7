//! Puts the parts together, and judges the routes that they serve.

mod judgement;
mod parts;
mod planner;

pub use judgement::findings::{FaultKind, Findings};
pub use judgement::inspection::inspect;
pub use parts::Parts;
pub use planner::publish_findings;
