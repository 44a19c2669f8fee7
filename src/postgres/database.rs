//! How to reach the database, and the names of what snowshed keeps there.
//!
//! Invariant: a connection that runs a user's SQL is read-only and sees every row or fails.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::{Connection, Error};
use crate::config::{self, PostgresUrl};
use crate::net::TlsFiles;

pub const APPLICATION: &str = "snowshed";
const CONTROL_TIMEOUT: Duration = Duration::from_secs(5);
const LONG_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// Time for the server's own timeout to arrive before the connection counts as silent.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Load,
    /// Reading a whole table's keys.
    Scan,
    /// The catalog and the feed's bookkeeping.
    Control,
    /// Changes that may have to wait for open transactions.
    Setup,
}

/// The namespace allows only characters that need no escaping in any of these.
#[derive(Clone)]
pub struct Names {
    pub publication: String,
    pub slot: String,
    pub trial_slot: String,
    pub outbox: String,
}

pub struct Database {
    pub settings: config::Postgres,
    pub names: Names,
    loads: PgConnectOptions,
    pub(super) direct: PgConnectOptions,
    pub(super) tls_files: TlsFiles,
}

impl Database {
    pub fn new(settings: &config::Postgres, namespace: &str) -> Result<Self, Error> {
        let direct = settings.direct_url.as_ref().unwrap_or(&settings.url);
        Ok(Self {
            loads: options(&settings.url)?,
            direct: options(direct)?,
            tls_files: tls_files(direct),
            settings: settings.clone(),
            names: Names {
                publication: namespace.to_owned(),
                slot: namespace.to_owned(),
                trial_slot: format!("{namespace}_trial"),
                outbox: format!("{namespace}_outbox"),
            },
        })
    }

    pub async fn connect(&self, purpose: Purpose) -> Result<Connection, Error> {
        let timeout = match purpose {
            Purpose::Load => self.settings.timeout,
            Purpose::Control => CONTROL_TIMEOUT,
            Purpose::Scan | Purpose::Setup => LONG_TIMEOUT,
        };
        let milliseconds = timeout.as_millis().to_string();
        let mut session =
            vec![("statement_timeout", milliseconds.as_str()), ("row_security", "off")];
        session.push(match purpose {
            Purpose::Load | Purpose::Scan => ("default_transaction_read_only", "on"),
            // Our own bookkeeping must not wait for a standby.
            Purpose::Control | Purpose::Setup => ("synchronous_commit", "local"),
        });
        // A transaction pooler keeps no session settings, so each load brings its own.
        let pooled = purpose == Purpose::Load && self.settings.direct_url.is_some();
        let begin = pooled.then(|| format!("begin read only; set local statement_timeout = {milliseconds}; set local row_security = off"));
        let options =
            if pooled { self.loads.clone() } else { self.direct.clone().options(session) };
        let connecting =
            tokio::time::timeout(timeout.min(CONTROL_TIMEOUT) + GRACE, options.connect());
        match connecting.await?.map_err(Error::from) {
            Err(Error::Unreachable(why)) if why.contains("unsupported startup parameter") => {
                Err(Error::unfit(
                    "the URL leads to a connection pooler; set `direct_url` in [postgres] to the server itself",
                ))
            }
            Err(Error::Unreachable(why)) => Err(Error::Unreachable(
                format!("{}:{}: {why}", options.get_host(), options.get_port()).into(),
            )),
            inner => {
                let mut connection = Connection { inner: inner?, patience: timeout + GRACE, begin };
                if matches!(purpose, Purpose::Load | Purpose::Scan)
                    && connection.is_standby().await?
                {
                    return Err(Error::unfit(
                        "the server is a standby, which could refill old values; point `url` at the primary",
                    ));
                }
                Ok(connection)
            }
        }
    }
}

fn setting(url: &PostgresUrl, name: &str) -> Option<String> {
    let in_url =
        url.url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned());
    in_url.or_else(|| std::env::var(format!("PG{}", name.to_uppercase())).ok())
}

fn tls_files(url: &PostgresUrl) -> TlsFiles {
    let [ca, cert, key] =
        ["sslrootcert", "sslcert", "sslkey"].map(|name| setting(url, name).map(PathBuf::from));
    TlsFiles { ca, cert, key }
}

fn options(url: &PostgresUrl) -> Result<PgConnectOptions, Error> {
    let unfit = |error| Error::unfit(format!("the Postgres URL cannot be used: {error}"));
    let mut options = PgConnectOptions::from_url(&url.url).map_err(unfit)?;
    if let Some(password) = &url.password {
        options = options.password(password.expose());
    }
    if options.get_application_name().is_none() {
        options = options.application_name(APPLICATION);
    }
    let host = options.get_host().trim_matches(['[', ']']).to_owned();
    let is_local = options.get_socket().is_some()
        || host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let files = tls_files(url);
    for path in [&files.ca, &files.cert, &files.key].into_iter().flatten() {
        std::fs::File::open(path)
            .map_err(|error| Error::unfit(format!("cannot read {path:?}: {error}")))?;
    }
    let mode = match (setting(url, "sslmode"), options.get_ssl_mode()) {
        (None, _) if is_local && files.ca.is_none() => PgSslMode::Prefer,
        (None, _) => PgSslMode::VerifyFull,
        // As in libpq, naming an authority means checking against it.
        (_, PgSslMode::Require) if files.ca.is_some() => PgSslMode::VerifyCa,
        (_, mode) => mode,
    };
    Ok(options.host(&host).ssl_mode(mode).extra_float_digits(None).disable_statement_logging())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_server_is_verified_unless_the_url_says_otherwise() {
        let mode = |url| {
            format!("{:?}", options(&PostgresUrl::parse(url).unwrap()).unwrap().get_ssl_mode())
        };
        assert_eq!(mode("postgres://db.example/shop"), "VerifyFull");
        assert_eq!(mode("postgres://db.example/shop?sslmode=disable"), "Disable");
        assert_eq!(mode("postgres://[::1]/shop"), "Prefer");
    }
}
