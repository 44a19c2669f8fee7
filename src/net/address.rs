//! Where a server is, and dialling it. Invariant: a name is resolved afresh for each connection.

use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

pub trait Duplex: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Duplex for T {}

/// TCP, a Unix socket, or TLS over either.
pub type Stream = Box<dyn Duplex>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// `host:port`.
    Tcp(String),
    Unix(PathBuf),
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
            return Ok(Self::Unix(path.into()));
        }
        match text.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => {
                Ok(Self::Tcp(text.to_owned()))
            }
            _ => Err("expected HOST:PORT, such as 127.0.0.1:6380, or unix:PATH".into()),
        }
    }

    pub fn tcp(host: &str, port: impl fmt::Display) -> Self {
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        Self::Tcp(if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    pub fn host(&self) -> &str {
        match self {
            Self::Tcp(address) => {
                address.rsplit_once(':').unwrap_or_default().0.trim_matches(['[', ']'])
            }
            Self::Unix(_) => "localhost",
        }
    }

    pub async fn dial(&self) -> io::Result<Stream> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                tune(&stream, Duration::from_secs(10))?;
                Ok(Box::new(stream))
            }
        }
    }
}

/// Keepalives find a vanished peer on a connection that is rightly silent, such as a subscriber's.
pub(super) fn tune(stream: &TcpStream, idle: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(idle).with_interval(idle / 3).with_retries(3);
    SockRef::from(stream).set_tcp_keepalive(&keepalive)
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => out.write_str(address),
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
        }
    }
}
