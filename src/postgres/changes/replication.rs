//! A replication connection, which the driver cannot use: run a command, then stream.
//!
//! Invariant: reading can be cancelled at any await without losing bytes.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use postgres_protocol::message::frontend;
use tokio::time::timeout;

use super::oversized::Oversized;
use crate::postgres::connect::database::{Database, LEADS_TO_POOLER};
use crate::postgres::connect::login::log_in;
use crate::postgres::connect::wire::{LONGEST_MESSAGE, Wire};
use crate::postgres::error::Error;

pub const BRIEF: Duration = Duration::from_secs(5);
/// The first two make Postgres take the slot from a leader that has frozen. The last has it print
/// a date as a key spells it.
const SESSION: &str = "-c wal_sender_timeout=5s -c idle_session_timeout=5s -c statement_timeout=0 -c lock_timeout=0 -c idle_in_transaction_session_timeout=0 -c datestyle=ISO";

pub struct Replication {
    wire: Wire,
    oversized: Option<Oversized>,
}

pub enum Streamed {
    Data(Bytes),
    Keepalive { position: u64, wants_reply: bool },
}

impl Replication {
    pub async fn connect(database: &Database) -> Result<Self, Error> {
        let (target, host) = (&database.direct, database.direct_host());
        let options = format!("{} {SESSION}", target.url.get("options").unwrap_or_default());
        let startup =
            [("replication", "database"), ("client_encoding", "UTF8"), ("options", &options)];
        let wire =
            timeout(target.connect_timeout().unwrap_or(BRIEF), log_in(target, host, &startup));
        let wire = wire.await?.map_err(|error| match error {
            Error::OptionsRefused(cause) => Error::unfit(format!("{cause}; if {LEADS_TO_POOLER}")),
            other => other,
        })?;
        let mut this = Self { wire, oversized: None };
        // A transaction stays open while a slot is made, or a commit is sent. Older versions lack this.
        this.command("select set_config(name, '0', false) from pg_settings where name = 'transaction_timeout'", BRIEF).await?;
        // Such a database may hold any bytes, which Postgres would refuse to send as UTF-8.
        if this.command("SHOW server_encoding", BRIEF).await? == ["SQL_ASCII"] {
            this.command("SET client_encoding = SQL_ASCII", BRIEF).await?;
        }
        Ok(this)
    }

    /// Runs a command, and gives its row if it has one. Returns early if streaming begins.
    pub async fn command(
        &mut self,
        command: &str,
        timeout_limit: Duration,
    ) -> Result<Vec<String>, Error> {
        frontend::query(command, &mut self.wire.output)?;
        self.wire.flush().await?;
        let reading = async {
            let mut row = Vec::new();
            loop {
                match self.wire.receive().await? {
                    (b'Z' | b'W', _) => return Ok(row),
                    (b'D', mut body) => {
                        for _ in 0..body.try_get_u16()? {
                            let length =
                                usize::try_from(body.try_get_i32()?).unwrap_or(0).min(body.len());
                            row.push(String::from_utf8_lossy(&body.split_to(length)).into_owned());
                        }
                    }
                    _ => {}
                }
            }
        };
        timeout(timeout_limit, reading).await?
    }

    /// The next message of the stream, if it has been read already.
    pub fn buffered(&mut self) -> Result<Option<Streamed>, Error> {
        while let Some((tag, mut body)) = self.take_message()? {
            match (tag, body.try_get_u8()) {
                (b'd', Ok(b'w')) if body.len() > 24 => {
                    return Ok(Some(Streamed::Data(body.split_off(24))));
                }
                (b'd', Ok(b'k')) => {
                    let (position, _sent_at) = (body.try_get_u64()?, body.try_get_u64()?);
                    return Ok(Some(Streamed::Keepalive {
                        position,
                        wants_reply: body.try_get_u8()? == 1,
                    }));
                }
                (b'c' | b'C', _) => {
                    return Err(Error::Unreachable("the server ended the stream".into()));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn take_message(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        if self.oversized.is_none()
            && let Some((b'd', length)) = self.wire.header().filter(|it| it.1 > LONGEST_MESSAGE)
        {
            self.wire.input.advance(5);
            self.oversized = Some(Oversized::new(length));
        }
        let Some(oversized) = &mut self.oversized else { return self.wire.take_message() };
        let body = oversized.take(&mut self.wire.input);
        self.oversized.take_if(|_| body.is_some());
        Ok(body.map(|body| (b'd', body)))
    }

    pub async fn fill(&mut self) -> Result<(), Error> {
        self.wire.fill().await
    }

    /// Says how far we have read and applied, and asks for a sign of life if `ping` is set.
    pub async fn report(&mut self, received: u64, confirmed: u64, ping: bool) -> Result<(), Error> {
        let mut status = vec![b'r'];
        [received, confirmed, confirmed, 0].into_iter().for_each(|number| status.put_u64(number));
        status.put_u8(ping.into());
        frontend::CopyData::new(&status[..])?.write(&mut self.wire.output);
        self.wire.flush().await
    }

    pub async fn close(self) {
        let mut wire = self.wire;
        frontend::terminate(&mut wire.output);
        let closing = async {
            wire.flush().await.ok();
            while wire.fill().await.is_ok() {
                wire.input.clear();
            }
        };
        timeout(Duration::from_millis(500), closing).await.ok();
    }
}
