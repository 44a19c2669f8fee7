//! `snowshed learn`: from what an application sends both servers, to the SQL behind each shape of key.

mod attribution;
pub mod conclusion;
mod ledger;
mod shape_reads;
mod state_signs;
pub mod timeline;
pub mod watcher;
