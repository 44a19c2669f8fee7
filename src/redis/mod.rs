//! Talking to Redis: connections, where the servers are, what their commands do, and the keys
//! and scripts that are snowshed's own.

mod client;
mod commands;
mod discovery;
mod keyspace;
mod line;
mod link;
mod node;
mod outage;
mod pool;
mod profile;
mod pump;
mod script;
mod shards;
mod topology;
mod witness;

pub use client::{CALLS_AT_ONCE, Client, Redirect};
pub use commands::{Commands, Key, Spec, Spread};
pub use discovery::keep_watch;
pub use keyspace::{Keyspace, SLOTS, glob_escaped, slot};
pub use line::Line;
pub use link::{Link, Observer, Recipient, Reply, Ticket};
pub use node::{Failure, Node, Sender, is_unavailable};
pub use outage::Outage;
pub use pool::{LARGEST_SHARED, Pool};
pub use profile::{Credentials, Profile};
pub use script::Script;
pub use topology::{Map, Topology};
pub use witness::keep_witness;
