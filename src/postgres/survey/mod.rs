//! Whether each route's changes can be followed, and if not, why.

pub mod dba_script;
mod migration;
mod obstacles;
pub mod route_survey;
mod spelling_conflict;
pub mod survey;
