//! What a running sidecar says of itself: `top` and `report`.

pub mod client;
pub mod report;
pub mod top;
pub mod top_fleet;
pub mod top_view;
