//! The settings that the application's own sessions probably have.
//!
//! Invariant: they are read on a connection that sets none of them.

use std::time::Duration;

use postgres_protocol::message::frontend;
use serde::Deserialize;

use super::database::Database;
use super::login::log_in;
use crate::postgres::error::Error;

const TIMEOUT: Duration = Duration::from_secs(5);
const QUERY: &str = "select json_build_object(
    'date_style', current_setting('datestyle'))";

#[derive(Deserialize)]
pub struct Defaults {
    pub date_style: String,
}

impl Database {
    pub async fn defaults(&self, is_pooled: bool) -> Result<Defaults, Error> {
        let asking = async {
            // The role's own timeout may be tiny. A pooler would refuse the parameter.
            let no_timeout: &[_] = if is_pooled { &[] } else { &[("statement_timeout", "0")] };
            let mut wire = log_in(&self.direct, self.direct_host(), no_timeout).await?;
            frontend::query(QUERY, &mut wire.output)?;
            wire.flush().await?;
            let mut row = bytes::Bytes::new();
            loop {
                match wire.receive().await? {
                    (b'D', body) => row = body,
                    (b'Z', _) => break,
                    _ => {}
                }
            }
            // Only now: a pooler takes an earlier goodbye for a client that has gone.
            frontend::terminate(&mut wire.output);
            wire.flush().await?;
            // After the count of columns, and the first one's length.
            serde_json::from_slice(row.get(6..).unwrap_or_default()).map_err(|error| {
                Error::unfit(format!("an unexpected answer from Postgres: {error}"))
            })
        };
        tokio::time::timeout(TIMEOUT, asking).await?
    }
}
