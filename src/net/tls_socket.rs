//! A client's socket under TLS, shared by its reader and its writer.
//!
//! Invariant: OpenSSL never waits. Whoever it turns away waits for the socket instead.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind, Write};
use std::net::Shutdown;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use openssl::ssl::{self, ErrorCode, Ssl, SslStream};
use tokio::io::{AsyncRead, ReadBuf};

use super::socket::Socket;

/// What one TLS record holds at most.
const RECORD: usize = 16 * 1024;

#[derive(Clone)]
pub struct TlsSocket {
    stream: Rc<RefCell<SslStream<Socket>>>,
    pub socket: Socket,
}

impl TlsSocket {
    pub fn new(ssl: Ssl, socket: Socket) -> io::Result<Self> {
        Ok(Self { stream: Rc::new(RefCell::new(SslStream::new(ssl, socket.clone())?)), socket })
    }

    pub async fn handshake(&self) -> io::Result<()> {
        poll_fn(|context| self.poll(context, SslStream::accept)).await
    }

    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.borrow_mut().write(bytes)
    }

    pub fn shutdown(&self, how: Shutdown) {
        if how == Shutdown::Write {
            self.stream.borrow_mut().shutdown().ok();
        }
        self.socket.shutdown(how);
    }

    fn poll<T>(
        &self,
        context: &mut Context<'_>,
        mut step: impl FnMut(&mut SslStream<Socket>) -> Result<T, ssl::Error>,
    ) -> Poll<io::Result<T>> {
        loop {
            let error = match step(&mut self.stream.borrow_mut()) {
                Ok(done) => return Poll::Ready(Ok(done)),
                Err(error) => error,
            };
            match error.code() {
                ErrorCode::WANT_READ => ready!(self.socket.poll_read_ready(context))?,
                ErrorCode::WANT_WRITE => ready!(self.socket.poll_write_ready(context))?,
                _ => return Poll::Ready(Err(io::Error::new(ErrorKind::InvalidData, error))),
            }
        }
    }
}

impl AsyncRead for TlsSocket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A client that never pauses must still give the others a turn.
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        let room = buffer.initialize_unfilled_to(buffer.remaining().min(RECORD));
        let count = ready!(self.poll(context, |stream| stream.ssl_read(room)))?;
        buffer.advance(count);
        turn.made_progress();
        Poll::Ready(Ok(()))
    }
}
