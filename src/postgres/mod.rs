//! Talking to Postgres: loads, scans, the catalog and the two sources of changes.
//! No other folder names the driver.

mod catalog;
mod changes;
mod connection;
mod database;
mod error;
mod load;
mod logical;
mod outbox;
mod pgoutput;
mod plan;
mod probe;
mod publication;
mod replication;
mod scan;
mod survey;

pub use catalog::{Relation, Server};
pub use changes::{Batch, Change, ChangeSource, Health, Watch};
pub use connection::Connection;
pub use database::{APPLICATION, Database, Names, Purpose};
pub use error::Error;
pub use load::Row;
pub use logical::WAL_PAGE;
pub use outbox::{install_outbox, remove_outbox};
pub use plan::Plan;
pub use publication::{create_publication, publish_table};
pub use survey::{Method, Survey};
