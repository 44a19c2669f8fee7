//! Talking to Postgres: loads, scans, the catalog and the two sources of changes.
//! No other folder names the driver.

mod bridge;
mod catalog;
mod changes;
mod connection;
mod database;
mod defaults;
mod definitions;
mod error;
mod identity;
mod load;
mod logical;
mod login;
mod outbox;
mod outbox_cursor;
mod oversized;
mod pgoutput;
mod pgpass;
mod plan;
mod probe;
mod publication;
mod replication;
mod scan;
mod session;
mod slot;
mod survey;
mod target;
mod wire;

pub use catalog::{Relation, Server};
pub use changes::{Batch, Change, ChangeSource, Health, Watch};
pub use connection::{Connection, LONGEST_IDLE};
pub use database::{Database, Names};
pub use definitions::TableRead;
pub use error::Error;
pub use identity::STRICT_AGE;
pub use load::Row;
pub use logical::WAL_PAGE;
pub use outbox::{install_outbox, rearm_trigger, remove_outbox};
pub use plan::Plan;
pub use publication::{create_publication, publish_table};
pub use session::{DATE_STYLE, Purpose, UTC};
pub use slot::Slot;
pub use survey::{Method, Survey};
