//! Whether each route can be kept right. `check`, `run`, a reload and the planner all ask here.

pub mod findings;
pub mod inspection;
mod route_judge;
