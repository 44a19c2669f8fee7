//! Connections that wait for their next load, on one thread.
//!
//! Invariant: none is given out that has been idle for long, or may lead to a server that the address has left.

use std::cell::RefCell;
use std::time::Instant;

use super::connection::{Connection, LONGEST_IDLE};
use super::database::Database;

/// Each with the time that it was last used; the most recent is last.
#[derive(Default)]
pub struct IdleConnections(RefCell<Vec<(Connection, Instant)>>);

impl IdleConnections {
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    pub fn take(&self, database: &Database) -> Option<Connection> {
        self.close_outdated(database);
        self.0.borrow_mut().pop().map(|(connection, _)| connection)
    }

    pub fn give_back(&self, connection: Connection) {
        self.0.borrow_mut().push((connection, Instant::now()));
    }

    /// For when they are probably lost, so that there is nobody to say goodbye to.
    pub fn abandon(&self) {
        self.0.borrow_mut().clear();
    }

    pub fn close_outdated(&self, database: &Database) {
        let generation = database.current_server.generation();
        let is_outdated = |(connection, used_at): &mut (Connection, Instant)| {
            connection.generation != generation || used_at.elapsed() > LONGEST_IDLE
        };
        for (connection, _) in self.0.borrow_mut().extract_if(.., is_outdated) {
            tokio::task::spawn_local(connection.close());
        }
    }
}
