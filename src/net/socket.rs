//! An accepted connection of either kind, for TLS to run over. Invariant: reading and writing
//! never wait.

use std::io;
use std::net::Shutdown;
use std::rc::Rc;
use std::task::{Context, Poll};

use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};

#[derive(Clone)]
pub enum Socket {
    Tcp(Rc<TcpStream>),
    Unix(Rc<UnixStream>),
}

/// The two kinds of stream have the same methods, and no trait for them.
macro_rules! either {
    ($socket:expr, $stream:ident => $call:expr) => {
        match $socket {
            Socket::Tcp($stream) => $call,
            Socket::Unix($stream) => $call,
        }
    };
}

impl Socket {
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, stream => stream.poll_read_ready(context))
    }

    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, stream => stream.poll_write_ready(context))
    }

    pub async fn writable(&self) -> io::Result<()> {
        either!(self, stream => stream.writable().await)
    }

    pub fn shutdown(&self, how: Shutdown) {
        either!(self, stream => SockRef::from(&**stream).shutdown(how)).ok();
    }
}

impl io::Read for Socket {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        either!(self, stream => stream.try_read(room))
    }
}

impl io::Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        either!(self, stream => stream.try_write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
