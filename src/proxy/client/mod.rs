//! The client's side of a connection: its requests and its replies.

pub mod buffer_memory;
pub mod connection;
pub mod in_flight_keys;
pub mod replies;
pub mod requests;
pub mod script_writes;
