//! Talking to Redis: connections, where the servers are, what their commands do, and the keys
//! and scripts that are snowshed's own.

mod client;
mod commands;
mod connection;
mod keyspace;
mod redirect;
mod sample;
mod script;
mod topology;
mod tracking;

pub use client::{CALLS_AT_ONCE, Client, decoded};
pub use commands::{Commands, Key, Spec, Spread};
pub use connection::connect_order::ConnectOrder;
pub use connection::link::Link;
pub use connection::node::{Failure, Node, Sender, is_unavailable};
pub use connection::pool::{LARGEST_SHARED, Pool};
pub use connection::profile::{Credentials, Profile};
pub use connection::ticket::{LinkOwner, Recipient, Reply, Ticket};
pub use keyspace::{Companion, Keyspace, key_slot};
pub use redirect::{Attempt, Redirect};
pub use script::Script;
pub use topology::address_watch::start_address_watch;
pub use topology::discovery::start_discovery;
pub use topology::outage::Outage;
pub use topology::topology::{Map, Topology};
pub use tracking::{Tracked, Tracking};
