//! Whether each route can be kept right. `check`, `run`, a reload and the planner all ask here.

mod advice;
pub mod findings;
pub mod inspection;
mod route_judge;
mod secrets;
