//! Hands sqlx a connection that has already logged in. sqlx takes only an address, and by itself
//! would pin the time zone and judge URLs and certificates unlike libpq.
//!
//! Invariant: the listener lives for one connection, which must know a secret made for it.

use std::io;

use sqlx::postgres::{PgConnectOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;

use super::wire::Wire;
use crate::net::{Address, Listener, Stream};
use crate::postgres::error::Error;

/// `AuthenticationOk`, then `ReadyForQuery`.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";
const LONGEST_STARTUP: u32 = 10_000;

/// Dropping it closes the connection to Postgres.
pub struct Bridge(JoinHandle<()>);

impl Bridge {
    /// With `keeps_statements` off, no prepared statement outlives its query.
    pub async fn open(wire: Wire, keeps_statements: bool) -> Result<(PgConnection, Self), Error> {
        let secret = random_word()?;
        let options = PgConnectOptions::new_without_pgpass()
            .username(&secret)
            .ssl_mode(PgSslMode::Disable)
            .statement_cache_capacity(if keeps_statements { 100 } else { 0 })
            .disable_statement_logging();
        let (listener, options) = listen(options).await?;
        let bridge = Self(tokio::task::spawn_local(async move {
            relay(admit(listener, &secret).await, wire).await.ok();
        }));
        Ok((options.connect().await?, bridge))
    }

    /// Waits until both ends have hung up.
    pub async fn closed(mut self) {
        (&mut self.0).await.ok();
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.0.abort();
    }
}

fn random_word() -> io::Result<String> {
    let mut bytes = [0; 16];
    openssl::rand::rand_bytes(&mut bytes)?;
    Ok(format!("{:x}", u128::from_ne_bytes(bytes)))
}

/// Linux has sockets that need no file, and so no folder that can be written.
async fn listen(options: PgConnectOptions) -> io::Result<(Listener, PgConnectOptions)> {
    if cfg!(target_os = "linux") {
        let folder = format!("\0snowshed-{}", random_word()?);
        let listener =
            Listener::bind(&Address::Unix(format!("{folder}/.s.PGSQL.1").into())).await?;
        return Ok((listener, options.socket(folder).port(1)));
    }
    let listener = Listener::bind(&Address::tcp("127.0.0.1", 0)).await?;
    let address = listener.address()?.to_string();
    let port = Address::split(&address).and_then(|(_, port)| port.parse().ok()).unwrap_or(0);
    Ok((listener, options.host("127.0.0.1").port(port)))
}

async fn admit(mut listener: Listener, secret: &str) -> Stream {
    loop {
        let Ok(mut stream) = listener.accept().await.into_stream() else { continue };
        let length = stream.read_u32().await.unwrap_or(0).min(LONGEST_STARTUP);
        let mut startup = vec![0; length.saturating_sub(4) as usize];
        if stream.read_exact(&mut startup).await.is_ok()
            && memchr::memmem::find(&startup, secret.as_bytes()).is_some()
        {
            return stream;
        }
    }
}

async fn relay(mut driver: Stream, Wire { mut stream, input, .. }: Wire) -> io::Result<()> {
    driver.write_all(&[WELCOME, &input].concat()).await?;
    drop(input);
    tokio::io::copy_bidirectional(&mut driver, &mut stream).await.map(drop)
}
