//! Talking to Postgres: loads, scans, the catalog and the two sources of changes.
//! No other folder names the driver.

mod catalog;
mod change;
mod changes;
mod connect;
mod derivation;
mod error;
mod query;
mod replicas;
mod survey;

pub use catalog::definitions::Definitions;
pub use catalog::foreign_keys::ForeignKey;
pub use catalog::publication::{
    adopt_publication, create_publication, create_trial_publication, publish_table, unpublish_table,
};
pub use catalog::relations::{Relation, ServerFacts};
pub use catalog::slots::Slot;
pub use catalog::sql_text::SqlText;
pub use change::{
    Batch, Cell, Change, Health, MOST_KEYS_PER_BATCH, Method, RowChange, SourceStart, Stoppage,
    Watch,
};
pub use changes::outbox::{install_outbox, rearm_trigger, remove_outbox};
pub use changes::pending_batch::PendingBatch;
pub use changes::pgoutput::Decoder;
pub use changes::position::{DatabaseId, WAL_PAGE, is_outbox, timeline_of};
pub use changes::source::ChangeSource;
pub use connect::connection::{Connection, LONGEST_IDLE, identifier};
pub use connect::database::Database;
pub use connect::idle_connections::IdleConnections;
pub use connect::names::Names;
pub use connect::overheard::{ClientMessage, MessageScanner, ServerMessage, text_of_cell};
pub use connect::relayed_login::pass_login_on;
pub use connect::replica::{Replica, ReplicaHealth};
pub use connect::server_identity::STRICT_AGE;
pub use connect::session::{DATE_STYLE, Purpose, UTC};
pub use derivation::derivation::{Derivation, StatementResult};
pub use derivation::key_listing::FilterGap;
pub use error::Error;
pub use query::load::Row;
pub use query::lookup::LookupQuery;
pub use query::plan::{LoadQuery, Plan};
pub use query::separated_values::SeparatedValues;
pub use replicas::log_places::{FOLLOWS_ANOTHER, PrimaryPlace, Replay};
pub use replicas::pool::ReplicaPool;
pub use survey::dba_script::{grants, publishing_for_good, replication_grant};
pub use survey::route_survey::RouteSurvey;
pub use survey::survey::{Derivations, Survey};
