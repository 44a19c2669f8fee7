//! Redis's URL, as `redis-cli` reads it, with forms for Sentinel, Cluster and a Unix socket.
//!
//! Invariant: no error quotes any part of the URL, which may hold a password.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::config::Secret;
use crate::net::Address;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;
const EXPECTED: &str = "expected redis://HOST:PORT, redis+unix:///PATH, redis+cluster://H:P,H:P or \
                        redis+sentinel://H:P,H:P/NAME (rediss for TLS)";

/// How to find the Redis server or servers.
#[derive(Clone, Debug, PartialEq)]
pub enum Deployment {
    Single(Address),
    Sentinel { sentinels: Vec<Address>, primary: String },
    Cluster { seeds: Vec<Address> },
}

impl fmt::Display for Deployment {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list =
            |all: &[Address]| all.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        match self {
            Self::Single(address) => address.fmt(out),
            Self::Sentinel { sentinels, primary } => write!(out, "{}/{primary}", list(sentinels)),
            Self::Cluster { seeds } => out.write_str(&list(seeds)),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RedisLogin {
    None,
    Password {
        username: Option<String>,
        password: Secret,
    },
    /// One word before the `@`, which is a password to `redis-cli`.
    Word(Secret),
}

impl RedisLogin {
    /// With a password from elsewhere, a lone word is the user's name.
    pub fn with_password(self, password: Secret) -> Self {
        let username = match self {
            Self::None => None,
            Self::Password { username, .. } => username,
            Self::Word(word) => Some(String::from_utf8_lossy(word.expose()).into_owned()),
        };
        Self::Password { username, password }
    }

    /// The user's name, where it is certain not to be a password.
    pub fn username(&self) -> Option<&str> {
        if let Self::Password { username, .. } = self { username.as_deref() } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RedisUrl {
    pub deployment: Deployment,
    pub tls: bool,
    pub login: RedisLogin,
    /// The database of routes that name none.
    pub db: u32,
}

impl RedisUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").ok_or(EXPECTED)?;
        let scheme = scheme.to_ascii_lowercase();
        let (scheme, kind) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let tls = match scheme {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(EXPECTED.into()),
        };
        let is_only_a_path = kind == "unix" && rest.starts_with('/');
        let (user, rest) = rest.rsplit_once('@').filter(|_| !is_only_a_path).unwrap_or(("", rest));
        if rest.contains(['?', '#']) {
            return Err("a Redis URL takes no ?options; use the settings in [redis]".into());
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let path = percent_decode_str(path).decode_utf8_lossy();
        let addresses = |port: u16| {
            let all = hosts.split(',').map(|host| address(host.trim(), port));
            all.collect::<Option<Vec<_>>>().filter(|_| !hosts.is_empty()).ok_or(EXPECTED)
        };
        let (deployment, db) = match (kind, &*path) {
            ("unix", path) if !path.is_empty() && !tls => {
                (Deployment::Single(Address::Unix(format!("/{path}").into())), "")
            }
            ("sentinel", primary) if !primary.is_empty() => {
                let sentinels = addresses(SENTINEL_PORT)?;
                (Deployment::Sentinel { sentinels, primary: primary.to_owned() }, "")
            }
            ("cluster", "" | "0") => (Deployment::Cluster { seeds: addresses(REDIS_PORT)? }, ""),
            ("cluster", _) => return Err("Redis Cluster has only database 0; remove it".into()),
            ("", db) => {
                (Deployment::Single(address(hosts.trim(), REDIS_PORT).ok_or(EXPECTED)?), db)
            }
            _ => return Err(EXPECTED.into()),
        };
        let db = match db.trim_end_matches('/') {
            "" => 0,
            db => db.parse().map_err(|_| "what follows the host must be a database's number")?,
        };
        Ok(Self { deployment, tls, login: login(user), db })
    }
}

fn login(user: &str) -> RedisLogin {
    let secret = |text: &str| Secret::from(percent_decode_str(text).collect::<Vec<_>>());
    match user.split_once(':') {
        None if user.is_empty() => RedisLogin::None,
        None => RedisLogin::Word(secret(user)),
        Some(("", "")) => RedisLogin::None,
        Some((name, password)) => RedisLogin::Password {
            username: (!name.is_empty())
                .then(|| percent_decode_str(name).decode_utf8_lossy().into_owned()),
            password: secret(password),
        },
    }
}

fn address(text: &str, usual_port: u16) -> Option<Address> {
    let (host, port) = Address::split(text)?;
    let port = if port.is_empty() { usual_port } else { port.parse().ok()? };
    let host = if host.is_empty() { "127.0.0.1" } else { host };
    (!host.contains([',', ' '])).then(|| Address::tcp(host, port))
}

impl Default for RedisUrl {
    fn default() -> Self {
        let deployment = Deployment::Single(Address::tcp("127.0.0.1", REDIS_PORT));
        Self { deployment, tls: false, login: RedisLogin::None, db: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn password(username: Option<&str>, password: &[u8]) -> RedisLogin {
        RedisLogin::Password {
            username: username.map(From::from),
            password: password.to_vec().into(),
        }
    }

    #[test]
    fn a_url_can_list_hosts() {
        let url = RedisUrl::parse("rediss+sentinel://:a,b@one, two:1/main").unwrap();
        assert_eq!((url.deployment.to_string(), url.tls), ("one:26379,two:1/main".into(), true));
        assert_eq!(url.login, password(None, b"a,b"));
        for bad in [
            "redis://a,b",
            "redis+sentinel://a",
            "redis+cluster://",
            "cache:6379",
            "",
            "redis://a:b",
        ] {
            assert!(RedisUrl::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn what_redis_cli_reads_is_read_alike() {
        let cases = [
            ("REDIS://", "127.0.0.1:6379", RedisLogin::None, 0),
            ("valkey://[::1]/2", "[::1]:6379", RedisLogin::None, 2),
            ("redis://me:p@ss%2F@cache/", "cache:6379", password(Some("me"), b"p@ss/"), 0),
            ("redis://:a/b?c#%E9@my_cache:1", "my_cache:1", password(None, b"a/b?c#\xe9"), 0),
            ("redis://sesame@cache", "cache:6379", RedisLogin::Word(b"sesame".to_vec().into()), 0),
            ("redis+unix:///run/a@b", "unix:/run/a@b", RedisLogin::None, 0),
        ];
        for (text, place, login, db) in cases {
            let url = RedisUrl::parse(text).unwrap();
            assert!(!format!("{url:?}").contains("sesame"));
            assert_eq!((url.deployment.to_string(), url.login, url.db), (place.into(), login, db));
        }
    }
}
