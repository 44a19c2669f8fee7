//! The servers that a URL names, and how to reach each, with libpq's defaults.
//!
//! Invariant: a server on another machine is verified unless the URL says otherwise, and an
//! authority that the URL names replaces the system's.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use crate::config::PostgresUrl;
use crate::net::{Address, Keepalive, Tls, TlsSettings, TlsVersions, Verify};
use crate::postgres::error::Error;

pub const APPLICATION: &str = "snowshed";
const SOCKET_FOLDERS: [&str; 3] = ["/var/run/postgresql", "/private/tmp", "/tmp"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require(Verify),
}

pub struct Host {
    /// What its certificate and `.pgpass` call it.
    pub name: String,
    pub port: String,
    pub address: Address,
    pub ssl_mode: SslMode,
    /// Kept, because reading the system's authorities is slow.
    tls: Mutex<Option<Tls>>,
}

pub struct Target {
    pub url: PostgresUrl,
    pub hosts: Vec<Host>,
    pub user: String,
}

impl Target {
    pub fn new(url: &PostgresUrl) -> Result<Self, Error> {
        let unfit = |why: String| Error::unfit(format!("the Postgres URL cannot be used: {why}"));
        let url = url.with_defaults().map_err(unfit)?;
        let system_user = || sqlx::postgres::PgConnectOptions::new_without_pgpass();
        let user = url.get("user").map_or_else(|| system_user().get_username().into(), From::from);
        let target = Self { hosts: hosts(&url).map_err(unfit)?, user, url };
        let names_files = ["sslrootcert", "sslcert", "sslkey", "sslcrl"]
            .iter()
            .any(|name| target.url.get(name).is_some());
        for host in target.hosts.iter().filter(|it| names_files && it.ssl_mode != SslMode::Disable)
        {
            target.tls(host)?;
        }
        Ok(target)
    }

    pub fn database(&self) -> &str {
        self.url.get("dbname").unwrap_or(&self.user)
    }

    pub fn application(&self) -> &str {
        let fallback = self.url.get("fallback_application_name");
        self.url.get("application_name").or(fallback).unwrap_or(APPLICATION)
    }

    pub fn connect_timeout(&self) -> Option<Duration> {
        self.positive("connect_timeout").map(Duration::from_secs)
    }

    pub fn keepalive(&self) -> Option<Keepalive> {
        let usual = Keepalive::TO_SERVERS;
        let seconds = |name| self.positive(name).map(Duration::from_secs);
        (self.url.get("keepalives") != Some("0")).then(|| Keepalive {
            idle: seconds("keepalives_idle").unwrap_or(usual.idle),
            interval: seconds("keepalives_interval").unwrap_or(usual.interval),
            retries: self.positive("keepalives_count").map_or(usual.retries, |count| count as u32),
            user_timeout: self.positive("tcp_user_timeout").map(Duration::from_millis),
        })
    }

    pub fn needs_writes(&self) -> bool {
        self.url.get("target_session_attrs") == Some("read-write")
    }

    pub fn starts_with_tls(&self) -> bool {
        self.url.get("sslnegotiation") == Some("direct")
    }

    pub fn tls(&self, host: &Host) -> Result<Tls, Error> {
        let mut kept = host.tls.lock();
        let tls = kept.take().map_or_else(|| Tls::new(self.tls_settings(host)), Ok);
        Ok(kept.insert(tls.map_err(Error::unfit)?).clone())
    }

    fn tls_settings(&self, host: &Host) -> TlsSettings {
        let url = &self.url;
        let path = |name: &str| url.get(name).map(PathBuf::from);
        let (root, sends_certificate) =
            (url.get("sslrootcert"), url.get("sslcertmode") != Some("disable"));
        let cert_file =
            path("sslcert").or_else(|| at_home("postgresql.crt")).filter(|_| sends_certificate);
        let key_file = path("sslkey").or_else(|| at_home("postgresql.key")).or(cert_file.clone());
        let is_version = |name: &str, version: &str| url.get(name) == Some(version);
        TlsSettings {
            verify: if let SslMode::Require(verify) = host.ssl_mode {
                verify
            } else {
                Verify::Nothing
            },
            ca_file: match root {
                Some("system") => None,
                Some(file) => Some(file.into()),
                None => at_home("root.crt"),
            },
            trusts_system_cas: matches!(root, None | Some("system")),
            crl_file: path("sslcrl").or_else(|| at_home("root.crl")).filter(|path| path.exists()),
            crl_folder: url.get("sslcrldir").map(From::from),
            key_file: cert_file.as_ref().and(key_file),
            cert_file,
            key_password: url.key_password.iter().flat_map(|it| it.expose()).copied().collect(),
            server_name: None,
            omits_sni: url.get("sslsni").is_some_and(|it| !it.starts_with('1')),
            versions: match () {
                () if is_version("ssl_min_protocol_version", "tlsv1.3") => TlsVersions::Only13,
                () if is_version("ssl_max_protocol_version", "tlsv1.2") => TlsVersions::Only12,
                () => TlsVersions::Both,
            },
            protocols: b"\x0apostgresql",
            ca_remedy: "name its authority with sslrootcert=FILE in the URL, or add sslmode=require to encrypt without checking",
            name_remedy: "use a name that it has, with hostaddr=IP if need be, or add sslmode=verify-ca to the URL",
        }
    }

    fn positive(&self, name: &str) -> Option<u64> {
        self.url.get(name)?.parse().ok().filter(|number| *number > 0)
    }
}

impl Host {
    /// After a failure, since its files may have been renewed.
    pub fn forget_tls(&self) {
        self.tls.lock().take();
    }
}

fn at_home(name: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".postgresql").join(name)).filter(|path| path.exists())
}

fn hosts(url: &PostgresUrl) -> Result<Vec<Host>, String> {
    let list = |name| url.get(name).map_or(Vec::new(), |all| all.split(',').collect::<Vec<_>>());
    let (names, ips, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = names.len().max(ips.len()).max(1);
    if ![names.len(), ips.len()].iter().all(|length| [0, count].contains(length))
        || ![0, 1, count].contains(&ports.len())
    {
        return Err("it needs as many ports and hostaddrs as hosts".into());
    }
    let host = |at: usize| {
        let given = |list: &[&str], at| {
            list.get(at).filter(|it: &&&str| !it.is_empty()).map(|it| it.to_string())
        };
        let port = given(&ports, if ports.len() == 1 { 0 } else { at }).unwrap_or("5432".into());
        let socket = |folder: &str| Path::new(folder).join(format!(".s.PGSQL.{port}"));
        let usual =
            || SOCKET_FOLDERS.into_iter().find(|it| socket(it).exists()).unwrap_or("localhost");
        let ip = given(&ips, at);
        let name = given(&names, at).or(ip.clone()).unwrap_or_else(|| usual().into());
        let address = match (&ip, name.strip_prefix('@')) {
            (Some(ip), _) if ip.parse::<IpAddr>().is_err() => {
                return Err("hostaddr must be an IP address".to_owned());
            }
            (Some(ip), _) => Address::tcp(ip, &port),
            (None, Some(abstract_name)) => Address::Unix(socket(&format!("\0{abstract_name}"))),
            (None, None) if name.starts_with('/') => Address::Unix(socket(&name)),
            (None, None) => Address::tcp(&name, &port),
        };
        Ok(Host { ssl_mode: ssl_mode(url, &address)?, name, port, address, tls: Mutex::default() })
    };
    (0..count).map(host).collect()
}

fn ssl_mode(url: &PostgresUrl, address: &Address) -> Result<SslMode, String> {
    let (is_local, root) = (address.is_on_this_machine(), url.get("sslrootcert"));
    let mode = match url.get("sslmode") {
        // As in libpq, a socket is never encrypted, and naming an authority means checking against
        // it.
        _ if matches!(address, Address::Unix(_)) => return Ok(SslMode::Disable),
        None if is_local && root.is_none() => SslMode::Prefer,
        Some("disable") => SslMode::Disable,
        Some("allow") => SslMode::Allow,
        Some("prefer") => SslMode::Prefer,
        Some("require") if root.is_none() && at_home("root.crt").is_none() => {
            SslMode::Require(Verify::Nothing)
        }
        Some("require" | "verify-ca") => SslMode::Require(Verify::Authority),
        _ => SslMode::Require(Verify::Full),
    };
    if root == Some("system") && mode != SslMode::Require(Verify::Full) {
        return Err("sslrootcert=system needs sslmode=verify-full".into());
    }
    if url.get("sslnegotiation") == Some("direct") && !matches!(mode, SslMode::Require(_)) {
        return Err("sslnegotiation=direct needs sslmode=require, or a stricter one".into());
    }
    Ok(mode)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(url: &str) -> Result<Vec<String>, String> {
        let show = |it: Host| format!("{} at {}: {:?}", it.name, it.address, it.ssl_mode);
        Ok(hosts(&PostgresUrl::parse(url)?)?.into_iter().map(show).collect())
    }

    #[test]
    fn a_remote_server_is_verified_unless_the_url_says_otherwise() {
        assert_eq!(
            listed("postgres://db,[::1]:1,%2Frun/shop").unwrap(),
            [
                "db at db:5432: Require(Full)",
                "::1 at [::1]:1: Prefer",
                "/run at unix:/run/.s.PGSQL.5432: Disable"
            ]
        );
        assert_eq!(
            listed("host=db hostaddr=10.0.0.1 sslmode=require sslrootcert=ca").unwrap(),
            ["db at 10.0.0.1:5432: Require(Authority)"]
        );
    }

    #[test]
    fn what_libpq_refuses_is_refused() {
        for url in [
            "host=a,b port=1,2,3",
            "hostaddr=db",
            "host=db sslrootcert=system sslmode=require",
            "host=db sslnegotiation=direct sslmode=prefer",
        ] {
            assert!(listed(url).is_err(), "{url}");
        }
    }
}
