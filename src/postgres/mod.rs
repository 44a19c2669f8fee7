//! Talking to Postgres: loads, scans, the catalog and the two sources of changes.
//! No other folder names the driver.

mod catalog;
mod change;
mod changes;
mod connect;
mod error;
mod query;

pub use catalog::foreign_keys::ForeignKey;
pub use catalog::publication::{
    adopt_publication, create_publication, create_trial_publication, publish_table, unpublish_table,
};
pub use catalog::reads::{Reads, TableRead};
pub use catalog::relations::{Relation, ServerFacts};
pub use catalog::slots::Slot;
pub use catalog::sql_text::SqlText;
pub use catalog::survey::{Method, Survey};
pub use change::{
    Batch, Change, Health, MOST_KEYS_PER_BATCH, RowChange, SourceStart, Stoppage, Watch,
};
pub use changes::outbox::{install_outbox, rearm_trigger, remove_outbox};
pub use changes::pending_batch::PendingBatch;
pub use changes::pgoutput::Decoder;
pub use changes::position::{DatabaseId, is_outbox, timeline_of};
pub use changes::source::ChangeSource;
pub use connect::connection::{Connection, LONGEST_IDLE, identifier};
pub use connect::database::Database;
pub use connect::names::Names;
pub use connect::server_identity::STRICT_AGE;
pub use connect::session::{DATE_STYLE, Purpose, UTC};
pub use error::Error;
pub use query::generic_plan::{Comparison, GenericPlan, PlanNode};
pub use query::load::Row;
pub use query::plan::{LoadQuery, Plan};
pub use query::separated_values::SeparatedValues;
