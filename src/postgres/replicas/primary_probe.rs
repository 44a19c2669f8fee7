//! Asks the primary how far a replica must have come, once for all who wait.
//!
//! Invariant: an answer serves only those who asked before it was sought.

use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::log_places::PrimaryPlace;
use crate::postgres::connect::connection::{Connection, LONGEST_IDLE};
use crate::postgres::connect::database::Database;
use crate::postgres::connect::session::Purpose;
use crate::postgres::error::Error;

const BETWEEN_FLUSHES: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct PrimaryProbe(Mutex<State>);

#[derive(Default)]
struct State {
    /// It is taken out while in use, so that one which fails or is abandoned is dropped.
    connection: Option<Connection>,
    last: Option<(PrimaryPlace, Instant)>,
    flushed_at: Option<Instant>,
}

impl PrimaryProbe {
    pub async fn place(&self, database: &Database, since: Instant) -> Result<PrimaryPlace, Error> {
        let mut state = self.0.lock().await;
        if let Some((place, _)) = state.last.as_ref().filter(|(_, at)| *at > since) {
            return Ok(place.clone());
        }
        let (asked_at, kept) = (
            Instant::now(),
            state
                .connection
                .take()
                .filter(|it| it.generation == database.current_server.generation()),
        );
        let (mut connection, last) = match kept {
            Some(kept) => (kept, state.last.take()),
            None => (database.connect(Purpose::Control).await?, None),
        };
        let mut place = connection.primary_place().await?;
        // Reads write to the log too, and nothing hurries that to a replica. With no commit, it is not needed there.
        if let Some((last, _)) = last.filter(|(it, _)| it.ended == place.ended) {
            place.inserted = last.inserted;
        }
        (state.connection, state.last) = (Some(connection), Some((place.clone(), asked_at)));
        Ok(place)
    }

    /// For a replica that has all that was flushed, and still not enough.
    pub async fn flush(&self, database: &Database) {
        let Ok(mut state) = self.0.try_lock() else { return };
        if state.flushed_at.is_none_or(|at| at.elapsed() > BETWEEN_FLUSHES)
            && let Some(mut connection) = state.connection.take()
        {
            state.flushed_at = Some(Instant::now());
            if !matches!(connection.flush_log(&database.names).await, Err(Error::Unreachable(_))) {
                state.connection = Some(connection);
            }
        }
    }

    pub fn close_if_idle(&self) {
        let Ok(mut state) = self.0.try_lock() else { return };
        if state.last.as_ref().is_some_and(|(_, at)| at.elapsed() > LONGEST_IDLE) {
            state.connection.take().map(|it| tokio::task::spawn_local(it.close()));
        }
    }
}
