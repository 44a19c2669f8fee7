//! Postgres's messages on one stream. Invariant: reading can be cancelled at any await without
//! losing bytes.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::Stream;
use crate::postgres::error::Error;

/// Only a row in the replication stream can rightly be longer.
pub const LONGEST_MESSAGE: usize = 256 * 1024;
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
const READ_SIZE: usize = 64 * 1024;

pub struct Wire {
    pub stream: Stream,
    pub input: BytesMut,
    pub output: BytesMut,
    /// Whether the last error was about neither the login nor the server's own state.
    pub has_refused: bool,
}

impl From<bytes::TryGetError> for Error {
    fn from(_: bytes::TryGetError) -> Self {
        Self::Unreachable("a message was cut short".into())
    }
}

/// Takes a NUL-terminated string off the front of `body`.
pub fn text(body: &mut &[u8]) -> String {
    let (text, rest) = body.split_at(memchr::memchr(0, body).unwrap_or(body.len()));
    *body = rest.get(1..).unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}

impl Wire {
    pub fn new(stream: Stream) -> Self {
        Self { stream, input: BytesMut::new(), output: BytesMut::new(), has_refused: false }
    }

    pub async fn fill(&mut self) -> Result<(), Error> {
        self.input.reserve(READ_SIZE);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof).into()),
            _ => Ok(()),
        }
    }

    pub async fn flush(&mut self) -> Result<(), Error> {
        let writing = async {
            self.stream.write_all_buf(&mut self.output).await?;
            self.stream.flush().await
        };
        Ok(tokio::time::timeout(WRITE_TIMEOUT, writing).await??)
    }

    pub async fn receive(&mut self) -> Result<(u8, Bytes), Error> {
        loop {
            match self.take_message()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    /// The next message's tag and the length of its body, once those have been read.
    pub fn header(&self) -> Option<(u8, usize)> {
        let &[tag, a, b, c, d] = self.input.first_chunk()?;
        Some((tag, (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4)))
    }

    /// The next message, if all of it has been read. An `ErrorResponse` is an error.
    pub fn take_message(&mut self) -> Result<Option<(u8, Bytes)>, Error> {
        let Some((tag, length)) = self.header() else { return Ok(None) };
        if length > LONGEST_MESSAGE {
            return Err(Error::Unreachable(
                "what answers does not speak Postgres's protocol".into(),
            ));
        }
        if self.input.len() < 5 + length {
            return Ok(None);
        }
        let body = self.input.split_to(5 + length).freeze().split_off(5);
        if tag != b'E' {
            return Ok(Some((tag, body)));
        }
        let field = |code: u8| {
            let found = body.split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[code]));
            String::from_utf8_lossy(found.unwrap_or_default())
        };
        let (code, message) = (field(b'C'), field(b'M'));
        self.has_refused = !["28", "3D", "53", "57"].iter().any(|class| code.starts_with(class));
        Err(Error::said(&code, &message))
    }
}
