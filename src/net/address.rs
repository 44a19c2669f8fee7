//! Where a server is, and dialling it. Invariant: a name is resolved afresh for each connection.

use std::net::IpAddr;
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

    /// The host and port in a URL's `HOST:PORT` or `[IPV6]:PORT`. Either may be empty.
    pub fn split(text: &str) -> Option<(&str, &str)> {
        let Some(bracketed) = text.strip_prefix('[') else {
            return Some(text.split_once(':').unwrap_or((text, "")));
        };
        let (host, rest) = bracketed.split_once(']').filter(|(host, _)| !host.is_empty())?;
        Some((host, if rest.is_empty() { rest } else { rest.strip_prefix(':')? }))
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

    pub fn is_on_this_machine(&self) -> bool {
        self.host() == "localhost" || self.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    pub async fn dial(&self) -> io::Result<Stream> {
        self.dial_with(Some(Keepalive::TO_SERVERS)).await
    }

    pub async fn dial_with(&self, keepalive: Option<Keepalive>) -> io::Result<Stream> {
        match self {
            Self::Unix(path) => Ok(Box::new(UnixStream::connect(path).await?)),
            Self::Tcp(address) => {
                let stream = TcpStream::connect(address).await?;
                tune(&stream, keepalive)?;
                Ok(Box::new(stream))
            }
        }
    }
}

/// Keepalives find a vanished peer on a connection that is rightly silent, such as a subscriber's.
#[derive(Clone, Copy)]
pub struct Keepalive {
    pub idle: Duration,
    pub interval: Duration,
    pub retries: u32,
    /// How long sent data may go unacknowledged. Only Linux has this.
    pub user_timeout: Option<Duration>,
}

impl Keepalive {
    pub const TO_SERVERS: Self = Self::after(10);
    pub(super) const TO_CLIENTS: Self = Self::after(300);

    const fn after(seconds: u64) -> Self {
        let (idle, interval) = (Duration::from_secs(seconds), Duration::from_secs(seconds / 3));
        Self { idle, interval, retries: 3, user_timeout: None }
    }
}

pub(super) fn tune(stream: &TcpStream, keepalive: Option<Keepalive>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (socket, Some(keepalive)) = (SockRef::from(stream), keepalive) else { return Ok(()) };
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(keepalive.user_timeout)?;
    let timing = TcpKeepalive::new().with_time(keepalive.idle).with_interval(keepalive.interval);
    socket.set_tcp_keepalive(&timing.with_retries(keepalive.retries))
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => out.write_str(address),
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
        }
    }
}
