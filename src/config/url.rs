//! The URLs of Redis and Postgres. Invariant: a password is held only as a `Secret`, which never prints.

use std::fmt;

use ::url::Url;
use percent_encoding::percent_decode_str;

use crate::net::Address;

const REDIS_PORT: u16 = 6379;
const SENTINEL_PORT: u16 = 26379;

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Reads a file as editors and secret stores write it, with or without a last line end.
    pub fn from_file(path: &str) -> Result<Self, String> {
        let text =
            std::fs::read_to_string(path).map_err(|e| format!("cannot read {path:?}: {e}"))?;
        Ok(Self(text.trim_end_matches(['\r', '\n']).to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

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
pub struct RedisUrl {
    pub deployment: Deployment,
    pub tls: bool,
    pub username: Option<String>,
    pub password: Option<Secret>,
}

impl RedisUrl {
    pub fn parse(text: &str) -> Result<Self, String> {
        const FORMS: &str = "redis://HOST:PORT, redis+unix:///PATH, redis+cluster://H:P,H:P or \
                             redis+sentinel://H:P,H:P/NAME (rediss for TLS)";
        // A URL has room for one host, so a list of them is lifted out first.
        let start = text.rfind('@').map(|at| at + 1).or(text.find("://").map(|at| at + 3));
        let (front, rest) = text.split_at(start.unwrap_or(0));
        let (hosts, back) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let urls =
            hosts.split(',').map(|host| parse_url(&format!("{front}{}{back}", host.trim()), FORMS));
        let urls = urls.collect::<Result<Vec<_>, _>>()?;
        let addresses = |port: u16| {
            let address = |url: &Url| {
                Some(Address::Tcp(format!("{}:{}", url.host_str()?, url.port().unwrap_or(port))))
            };
            urls.iter().map(address).collect::<Option<Vec<_>>>().ok_or(format!("expected {FORMS}"))
        };
        let url = &urls[0];
        let (scheme, kind) = url.scheme().split_once('+').unwrap_or((url.scheme(), ""));
        let path = decoded(url.path());
        let deployment = match (scheme, kind) {
            ("redis", "unix") if path.len() > 1 => Deployment::Single(Address::Unix(path.into())),
            ("redis" | "rediss", "sentinel") if path.len() > 1 => Deployment::Sentinel {
                sentinels: addresses(SENTINEL_PORT)?,
                primary: path[1..].to_owned(),
            },
            ("redis" | "rediss", "" | "cluster") if !matches!(&*path, "" | "/" | "/0") => {
                return Err("remove the database from the URL: clients SELECT their own, \
                            and a route names its `db`"
                    .into());
            }
            ("redis" | "rediss", "cluster") => {
                Deployment::Cluster { seeds: addresses(REDIS_PORT)? }
            }
            ("redis" | "rediss", "") if urls.len() == 1 => {
                Deployment::Single(addresses(REDIS_PORT)?.remove(0))
            }
            _ => return Err(format!("expected {FORMS}")),
        };
        if url.query().is_some() {
            return Err("a Redis URL takes no ?options; use the settings in [redis]".into());
        }
        Ok(Self {
            deployment,
            tls: scheme == "rediss",
            username: Some(decoded(url.username())).filter(|name| !name.is_empty()),
            password: url.password().map(|password| decoded(password).into()),
        })
    }
}

impl Default for RedisUrl {
    fn default() -> Self {
        let deployment = Deployment::Single(Address::Tcp(format!("127.0.0.1:{REDIS_PORT}")));
        Self { deployment, tls: false, username: None, password: None }
    }
}

#[derive(Clone, Debug)]
pub struct PostgresUrl {
    /// The URL with its password taken out.
    pub url: Url,
    pub password: Option<Secret>,
}

impl PostgresUrl {
    const OPTIONS: [&str; 10] = [
        "host",
        "port",
        "dbname",
        "user",
        "sslmode",
        "sslrootcert",
        "sslcert",
        "sslkey",
        "application_name",
        "options",
    ];

    pub fn parse(text: &str) -> Result<Self, String> {
        let example = "postgres://app@127.0.0.1/shop";
        let mut url = parse_url(text, example)?;
        if !matches!(url.scheme(), "postgres" | "postgresql") {
            return Err(format!("expected a URL such as {example}"));
        }
        let mut password = url.password().map(|password| decoded(password).into());
        let options: Vec<(String, String)> = url.query_pairs().into_owned().collect();
        url.set_query(None);
        for (name, value) in options {
            if name == "password" {
                password = Some(value.into());
            } else if Self::OPTIONS.contains(&name.as_str()) {
                url.query_pairs_mut().append_pair(&name, &value);
            } else {
                return Err(format!(
                    "remove the option {name:?}; the URL takes password, {}",
                    Self::OPTIONS.join(", ")
                ));
            }
        }
        // This fails only for a URL with no host, which has no password either.
        url.set_password(None).ok();
        Ok(Self { url, password })
    }
}

/// A `/`, `?` or `#` in a password ends the host early, which shows as an `@` further on.
fn parse_url(text: &str, example: &str) -> Result<Url, String> {
    let after_host = text.split_once("://").and_then(|(_, rest)| {
        let after = &rest[rest.find(['/', '?', '#'])?..];
        after.split('=').next()
    });
    match Url::parse(text) {
        Ok(url) if url.fragment().is_none() && !after_host.is_some_and(|t| t.contains('@')) => {
            Ok(url)
        }
        _ if text.contains('@') => Err("the URL is not valid; if its password holds / ? or #, \
                                        write them as %2F %3F %23 or use `password_file`"
            .into()),
        _ => Err(format!("expected a URL such as {example}")),
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redis_url_can_list_hosts() {
        let url = RedisUrl::parse("rediss+sentinel://:a,b@one, two:1/main").unwrap();
        assert_eq!((url.deployment.to_string(), url.tls), ("one:26379,two:1/main".into(), true));
        assert_eq!(url.password.unwrap().expose(), "a,b");
        for bad in [
            "redis://a,b",
            "redis+sentinel://a",
            "redis+cluster://",
            "cache:6379",
            "",
            "redis://:a/b@c",
        ] {
            assert!(RedisUrl::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn passwords_are_decoded_or_explained_and_never_shown() {
        let url = RedisUrl::parse("redis://me:p@ss%2F@cache").unwrap();
        assert_eq!(url.deployment.to_string(), "cache:6379");
        assert_eq!(url.password.as_ref().unwrap().expose(), "p@ss/");
        let postgres =
            PostgresUrl::parse("postgres://db/shop?password=p@ss&sslmode=disable").unwrap();
        assert_eq!(postgres.password.as_ref().unwrap().expose(), "p@ss");
        assert!(!format!("{url:?}{postgres:?}").contains("p@ss"));
        for password in ["12/sesame", "a#sesame", "1?sesame", "a/sesame"] {
            let fault =
                PostgresUrl::parse(&format!("postgres://me:{password}@db/shop")).unwrap_err();
            assert!(fault.contains("%2F") && !fault.contains("sesame"), "{fault}");
        }
    }
}
