//! Accepts connections. Invariant: no failure to accept, running out of descriptors included,
//! ends the listener.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream};

use super::address::{Address, Keepalive, tune};
use super::halves::{Reader, Writer};
use super::socket::Socket;
use super::tls_acceptor::TlsAcceptor;

const BACKLOG: u32 = 4096;
const RETRY: Duration = Duration::from_millis(100);

pub struct Listener {
    socket: Listening,
    failing: bool,
}

enum Listening {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

/// A connection that belongs to no thread yet.
pub enum Accepted {
    Tcp(std::net::TcpStream),
    Unix(std::os::unix::net::UnixStream),
}

impl Listener {
    pub async fn bind(address: &Address) -> io::Result<Self> {
        let socket = match address {
            Address::Tcp(address) => {
                let found = tokio::net::lookup_host(address).await?.next();
                let address = found.ok_or(io::ErrorKind::AddrNotAvailable)?;
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
                socket.set_reuseaddr(true)?;
                socket.bind(address)?;
                Listening::Tcp(socket.listen(BACKLOG)?)
            }
            Address::Unix(path) => {
                // A killed process leaves its socket file behind.
                let is_socket = path.metadata().is_ok_and(|file| file.file_type().is_socket());
                let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
                if is_socket && UnixStream::connect(path).await.is_err_and(refused) {
                    std::fs::remove_file(path)?;
                }
                Listening::Unix(UnixListener::bind(path)?, path.clone())
            }
        };
        Ok(Self { socket, failing: false })
    }

    /// The address, with the port that the system chose if it was 0.
    pub fn address(&self) -> io::Result<Address> {
        Ok(match &self.socket {
            Listening::Tcp(listener) => Address::Tcp(listener.local_addr()?.to_string()),
            Listening::Unix(_, path) => Address::Unix(path.clone()),
        })
    }

    pub async fn accept(&mut self) -> Accepted {
        loop {
            let accepted = match &self.socket {
                Listening::Tcp(listener) => listener
                    .accept()
                    .await
                    .and_then(|(stream, _)| stream.into_std().map(Accepted::Tcp)),
                Listening::Unix(listener, _) => listener
                    .accept()
                    .await
                    .and_then(|(stream, _)| stream.into_std().map(Accepted::Unix)),
            };
            let was_failing = std::mem::replace(&mut self.failing, accepted.is_err());
            match accepted {
                Ok(accepted) => return accepted,
                Err(_) if was_failing => {}
                Err(error) => tracing::warn!(
                    "cannot accept a connection: {error}; if files have run out, raise `ulimit -n`"
                ),
            }
            tokio::time::sleep(RETRY).await;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Listening::Unix(_, path) = &self.socket {
            std::fs::remove_file(path).ok();
        }
    }
}

impl Accepted {
    /// As Redis 7.0 judges that. A service mesh forwards other hosts from elsewhere in 127.0.0.0/8.
    pub fn is_from_this_machine(&self) -> bool {
        let own = [Ipv4Addr::LOCALHOST.into(), IpAddr::from(Ipv6Addr::LOCALHOST)];
        match self {
            Self::Tcp(stream) => {
                stream.peer_addr().is_ok_and(|peer| own.contains(&peer.ip().to_canonical()))
            }
            Self::Unix(_) => true,
        }
    }

    /// Says why, if the socket takes it at once, and hangs up.
    pub fn refuse(self, reason: &[u8]) {
        let socket = match self {
            Self::Tcp(stream) => socket2::Socket::from(stream),
            Self::Unix(stream) => socket2::Socket::from(stream),
        };
        socket.send(reason).ok();
    }

    /// Registers the connection with the calling thread's runtime.
    pub async fn split(self, tls: Option<&TlsAcceptor>) -> io::Result<(Reader, Writer)> {
        Ok(match self {
            Self::Tcp(stream) => {
                let stream = TcpStream::from_std(stream)?;
                tune(&stream, Some(Keepalive::TO_CLIENTS))?;
                if let Some(tls) = tls {
                    return tls.accept(Socket::Tcp(stream.into())).await;
                }
                let (reader, writer) = stream.into_split();
                (Box::new(reader), Writer::Tcp(writer))
            }
            Self::Unix(stream) => {
                let stream = UnixStream::from_std(stream)?;
                if let Some(tls) = tls {
                    return tls.accept(Socket::Unix(stream.into())).await;
                }
                let (reader, writer) = stream.into_split();
                (Box::new(reader), Writer::Unix(writer))
            }
        })
    }

    pub fn into_stream(self) -> io::Result<super::Stream> {
        Ok(match self {
            Self::Tcp(stream) => {
                stream.set_nodelay(true)?;
                Box::new(TcpStream::from_std(stream)?)
            }
            Self::Unix(stream) => Box::new(UnixStream::from_std(stream)?),
        })
    }
}
