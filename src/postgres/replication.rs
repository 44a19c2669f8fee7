//! A replication connection, which the driver cannot open: log in, run a command, then stream.
//!
//! Invariant: reading can be cancelled at any await without losing bytes.

use std::io;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use percent_encoding::percent_decode_str;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;
use sqlx::ConnectOptions;
use sqlx::postgres::PgSslMode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::{APPLICATION, Database, Error};
use crate::net::{Address, Stream, Tls, Verify};

const PATIENCE: Duration = Duration::from_secs(5);
const READ_SIZE: usize = 64 * 1024;
/// Both make Postgres take the slot from a leader that has frozen.
const SESSION: &str = "-c wal_sender_timeout=5s -c idle_session_timeout=5s -c statement_timeout=0";

pub struct Replication {
    stream: Stream,
    input: BytesMut,
    output: BytesMut,
}

pub enum Streamed {
    Data(Bytes),
    Keepalive { position: u64, wants_reply: bool },
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Unreachable("a replication message was cut short".into())
    }
}

/// Takes a NUL-terminated string off the front of `body`.
pub(super) fn text(body: &mut &[u8]) -> String {
    let (text, rest) = body.split_at(memchr::memchr(0, body).unwrap_or(body.len()));
    *body = rest.get(1..).unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}

impl Replication {
    pub async fn connect(database: &Database) -> Result<Self, Error> {
        let connecting = async {
            let mut this = Self {
                stream: dial(database).await?,
                input: BytesMut::new(),
                output: BytesMut::new(),
            };
            this.log_in(database).await?;
            Ok(this)
        };
        timeout(PATIENCE, connecting).await?
    }

    async fn log_in(&mut self, database: &Database) -> Result<(), Error> {
        let options = &database.direct;
        let user = options.get_username();
        // The URL is the one place where the driver shows a password that it found in `.pgpass`.
        let password: Vec<u8> =
            percent_decode_str(options.to_url_lossy().password().unwrap_or_default()).collect();
        let session = format!("{} {SESSION}", options.get_options().unwrap_or_default());
        let parameters = [
            ("user", user),
            ("database", options.get_database().unwrap_or(user)),
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", options.get_application_name().unwrap_or(APPLICATION)),
            ("options", &session),
        ];
        frontend::startup_message(parameters, &mut self.output)?;
        let mut scram = ScramSha256::new(&password, ChannelBinding::unsupported());
        let mut unproven = false;
        loop {
            self.flush().await?;
            let (tag, mut body) = self.receive().await?;
            let out = &mut self.output;
            match tag {
                b'Z' if unproven => {
                    return Err(Error::unfit("the server did not finish the SCRAM exchange"));
                }
                b'Z' => return Ok(()),
                b'R' => match body.try_get_u32()? {
                    0 => {}
                    3 => frontend::password_message(&password, out)?,
                    5 => frontend::password_message(
                        md5_hash(user.as_bytes(), &password, body.try_get_u32()?.to_be_bytes())
                            .as_bytes(),
                        out,
                    )?,
                    10 => {
                        unproven = true;
                        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)?;
                    }
                    11 => {
                        scram.update(&body)?;
                        frontend::sasl_response(scram.message(), out)?;
                    }
                    12 => unproven = scram.finish(&body).map(|()| false)?,
                    _ => {
                        return Err(Error::unfit(
                            "the server's way of logging in is not supported; allow scram-sha-256 in pg_hba.conf",
                        ));
                    }
                },
                _ => {}
            }
        }
    }

    /// Runs a command, and gives its row if it has one. Returns early if streaming begins.
    pub async fn command(
        &mut self,
        command: &str,
        patience: Duration,
    ) -> Result<Vec<String>, Error> {
        frontend::query(command, &mut self.output)?;
        self.flush().await?;
        let reading = async {
            let mut row = Vec::new();
            loop {
                match self.receive().await? {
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
        timeout(patience, reading).await?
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

    /// Says how far we have read and applied, and asks for a sign of life if `ping` is set.
    pub async fn report(&mut self, received: u64, confirmed: u64, ping: bool) -> Result<(), Error> {
        let mut status = vec![b'r'];
        [received, confirmed, confirmed, 0].into_iter().for_each(|number| status.put_u64(number));
        status.put_u8(ping.into());
        frontend::CopyData::new(&status[..])?.write(&mut self.output);
        self.flush().await
    }

    pub async fn close(mut self) {
        frontend::terminate(&mut self.output);
        let closing = async {
            self.flush().await.ok();
            while self.fill().await.is_ok() {
                self.input.clear();
            }
        };
        timeout(Duration::from_millis(500), closing).await.ok();
    }

    pub async fn fill(&mut self) -> Result<(), Error> {
        if self.input.is_empty() && self.input.try_reclaim(16 * READ_SIZE) {
            self.input = BytesMut::new();
        }
        self.input.reserve(READ_SIZE);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::other("the server closed the replication connection").into()),
            _ => Ok(()),
        }
    }

    async fn flush(&mut self) -> Result<(), Error> {
        let writing = async {
            self.stream.write_all_buf(&mut self.output).await?;
            self.stream.flush().await
        };
        Ok(timeout(PATIENCE, writing).await??)
    }

    async fn receive(&mut self) -> Result<(u8, Bytes), Error> {
        loop {
            match self.take_message()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    fn take_message(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        let Some(&[tag, a, b, c, d]) = self.input.first_chunk() else { return Ok(None) };
        let length = (u32::from_be_bytes([a, b, c, d]) as usize).max(4) + 1;
        if self.input.len() < length {
            return Ok(None);
        }
        let body = self.input.split_to(length).freeze().split_off(5);
        if tag != b'E' {
            return Ok(Some((tag, body)));
        }
        let field = |code: u8| {
            let found = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[code]));
            String::from_utf8_lossy(found.unwrap_or_default())
        };
        Err(Error::said(&field(b'C'), &field(b'M')))
    }
}

async fn dial(database: &Database) -> Result<Stream, Error> {
    let options = &database.direct;
    let (host, port) = (options.get_host(), options.get_port());
    let folder =
        options.get_socket().cloned().or_else(|| host.starts_with('/').then(|| host.into()));
    let address = folder.map_or_else(
        || Address::tcp(host, port),
        |folder| Address::Unix(folder.join(format!(".s.PGSQL.{port}"))),
    );
    let mut stream = address.dial().await?;
    let (verify, required) = match options.get_ssl_mode() {
        PgSslMode::Disable | PgSslMode::Allow => return Ok(stream),
        PgSslMode::Prefer => (Verify::Nothing, false),
        PgSslMode::Require => (Verify::Nothing, true),
        PgSslMode::VerifyCa => (Verify::Authority, true),
        PgSslMode::VerifyFull => (Verify::Full, true),
    };
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    match stream.read_u8().await? {
        b'S' => Ok(Tls::new(&database.tls_files, verify, None)
            .map_err(Error::unfit)?
            .wrap(host, stream)
            .await?),
        _ if required => Err(Error::unfit(
            "the server offers no TLS; turn it on, or end the URL with ?sslmode=disable",
        )),
        _ => Ok(stream),
    }
}
