//! Copies one connection's bytes both ways, and shows them to a tap.
//!
//! Invariant: every byte goes on as it came, whatever the tap makes of it. The taps together hold a bounded
//! number of bytes.

use std::cell::{Cell, RefCell};
use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::net::Stream;

const BUFFER: usize = 8 * 1024;
const MOST_HELD: usize = 32 << 20;
/// Past the limit, a tap that holds no more than this goes on.
const FAIR_SHARE: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub enum Speaker {
    Client,
    Server,
}

/// Why a tap hears no more.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// The rest is not requests and their replies.
    Unreadable,
    /// The client may not send this, and is cut off.
    Forbidden,
}

pub trait Tap {
    fn hear(&mut self, speaker: Speaker, bytes: &[u8]) -> Result<(), Stop>;
    fn held_bytes(&self) -> usize;
    /// Whether it also screens the client, who must then not go on unheard.
    fn screens(&self) -> bool;
}

/// `held` counts the bytes of all taps. Gives whether the tap heard everything.
pub async fn pump(client: Stream, server: Stream, tap: impl Tap, held: &Cell<usize>) -> bool {
    let ((from_client, to_client), (from_server, to_server)) =
        (tokio::io::split(client), tokio::io::split(server));
    let (screens, tap, own) = (tap.screens(), RefCell::new(Some(tap)), Cell::new(0));
    let show = |speaker, bytes: &[u8]| {
        let mut tap = tap.borrow_mut();
        let outcome = tap.as_mut().map_or(Ok(()), |it| it.hear(speaker, bytes));
        let bytes = tap.as_ref().map_or(0, Tap::held_bytes);
        let is_too_much = held.get() - own.get() + bytes > MOST_HELD && bytes > FAIR_SHARE;
        tap.take_if(|_| outcome.is_err() || is_too_much);
        let bytes = if tap.is_some() { bytes } else { 0 };
        held.set(held.get() - own.replace(bytes) + bytes);
        outcome != Err(Stop::Forbidden) && (tap.is_some() || !screens)
    };
    let requests = async {
        copy(from_client, to_server, |bytes| show(Speaker::Client, bytes)).await?;
        // A client that has finished may still be owed replies.
        std::future::pending().await
    };
    let _: io::Result<()> = tokio::select! {
        ended = requests => ended,
        ended = copy(from_server, to_client, |bytes| show(Speaker::Server, bytes)) => ended,
    };
    held.set(held.get() - own.get());
    tap.borrow().is_some()
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    may_pass: impl Fn(&[u8]) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    loop {
        let length = from.read(&mut buffer).await?;
        if length == 0 {
            return to.shutdown().await;
        }
        if !may_pass(&buffer[..length]) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        to.write_all(&buffer[..length]).await?;
        to.flush().await?;
    }
}
