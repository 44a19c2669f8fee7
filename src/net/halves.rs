//! The halves of an accepted connection. Invariant: writing needs no task of its own, so whoever
//! has a reply can send it.

use std::io;
use std::net::Shutdown;

use socket2::SockRef;
use tokio::io::AsyncRead;
use tokio::net::{tcp, unix};

use super::tls_socket::TlsSocket;

pub type Reader = Box<dyn AsyncRead + Unpin>;

pub enum Writer {
    Tcp(tcp::OwnedWriteHalf),
    Unix(unix::OwnedWriteHalf),
    Tls(TlsSocket),
}

impl Writer {
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Tcp(half) => half.try_write(bytes),
            Self::Unix(half) => half.try_write(bytes),
            Self::Tls(tls) => tls.try_write(bytes),
        }
    }

    pub async fn writable(&self) -> io::Result<()> {
        match self {
            Self::Tcp(half) => half.writable().await,
            Self::Unix(half) => half.writable().await,
            Self::Tls(tls) => tls.socket.writable().await,
        }
    }

    pub fn shutdown(&self, how: Shutdown) {
        let socket = match self {
            Self::Tcp(half) => SockRef::from(half.as_ref()),
            Self::Unix(half) => SockRef::from(half.as_ref()),
            Self::Tls(tls) => return tls.shutdown(how),
        };
        socket.shutdown(how).ok();
    }
}
