//! The `[redis]` and `[postgres]` tables. Invariant: certificates are read here, so a bad file is
//! a fault with a line, not a failed connection later.

use std::path::PathBuf;
use std::time::Duration;

use crate::config::section::Section;
use crate::config::value::{integer, names, nonzero_duration, one_of, parsed, text};
use crate::config::{Changes, Deployment, Overrides, PostgresUrl, RedisUrl, RouteConfig, Secret};
use crate::net::{Tls, TlsSettings, Verify};

/// Redis answers `BUSY` after 5 s of a slow script, and that is the answer to wait for.
const FORWARDING_TIMEOUT: Duration = Duration::from_secs(8);
const MOST_REPLICAS: usize = 16;

#[derive(Clone, Debug)]
pub struct Redis {
    pub url: RedisUrl,
    pub pooling: Pooling,
    /// For snowshed's own commands, and for reads that Postgres can answer instead.
    pub timeout: Duration,
    /// For clients' other commands.
    pub forwarding_timeout: Duration,
    pub tls: Option<Tls>,
    pub sentinel_username: Option<String>,
    pub sentinel_password: Option<Secret>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Shared,
    Dedicated,
}

#[derive(Clone, Debug)]
pub struct Postgres {
    pub url: PostgresUrl,
    /// Set where `url` leads through a transaction pooler: the way around it.
    pub direct_url: Option<PostgresUrl>,
    pub replicas: Vec<PostgresUrl>,
    /// As at the start. The queue of loads has the present ones.
    pub limits: LoadLimits,
    pub timeout: Duration,
    pub changes: Changes,
    pub max_lag: Duration,
    pub time_zone: Option<TimeZone>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LoadLimits {
    pub max_connections: usize,
    pub max_queries_per_second: u32,
    pub fleet_queries_per_second: Option<u32>,
    /// Whether the user has set either. Only then do the application's own queries count.
    pub is_budget_chosen: bool,
}

impl Default for LoadLimits {
    fn default() -> Self {
        Self {
            max_connections: 4,
            max_queries_per_second: 2000,
            fleet_queries_per_second: None,
            is_budget_chosen: false,
        }
    }
}

impl LoadLimits {
    fn read(section: &mut Section<'_>) -> Self {
        let [own, fleet] = ["max_queries_per_second", "fleet_queries_per_second"]
            .map(|key| section.get(key, integer(1..=10_000_000)));
        let defaults = Self::default();
        Self {
            max_connections: (section.get("max_connections", integer(1..=1000)))
                .unwrap_or(defaults.max_connections),
            max_queries_per_second: own.or(fleet).unwrap_or(defaults.max_queries_per_second),
            fleet_queries_per_second: fleet,
            is_budget_chosen: own.or(fleet).is_some(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum TimeZone {
    Named(String),
    /// Whichever the database gives a session of this role.
    Database,
}

impl Redis {
    pub(in crate::config) fn read(mut section: Section<'_>, overrides: &Overrides) -> Self {
        let url = overrides.redis.clone().or(section.get("url", parsed(RedisUrl::parse)));
        let mut url = url.unwrap_or_default();
        let from_file = section.get("password_file", parsed(Secret::from_file));
        if let Some(password) = overrides.redis_password.clone().or(from_file) {
            url.login = url.login.with_password(password);
        }
        let timeout = section.get("timeout", nonzero_duration);
        let poolings = [("shared", Pooling::Shared), ("dedicated", Pooling::Dedicated)];
        let pooling = section.get("pooling", one_of(&poolings)).unwrap_or(Pooling::Shared);
        if pooling == Pooling::Dedicated && matches!(url.deployment, Deployment::Cluster { .. }) {
            section.fault("pooling", "Redis Cluster needs pooling = \"shared\"");
        }
        let sentinel_username = section.get("sentinel_username", text);
        let from_file = section.get("sentinel_password_file", parsed(Secret::from_file));
        let has_sentinels = matches!(url.deployment, Deployment::Sentinel { .. });
        for key in ["sentinel_username", "sentinel_password_file"] {
            if section.has(key) && !has_sentinels {
                section.fault(key, format_args!("`{key}` needs a redis+sentinel:// URL"));
            }
        }
        Self {
            tls: Self::read_tls(&mut section, url.tls),
            timeout: timeout.unwrap_or(Duration::from_secs(2)),
            forwarding_timeout: timeout.unwrap_or(FORWARDING_TIMEOUT),
            sentinel_password: overrides.sentinel_password.clone().or(from_file),
            sentinel_username,
            pooling,
            url,
        }
    }

    fn read_tls(section: &mut Section<'_>, wanted: bool) -> Option<Tls> {
        let keys = ["tls_ca_file", "tls_cert_file", "tls_key_file", "tls_server_name"];
        let [ca, cert, key, name] =
            keys.map(|key| section.get(key, parsed(|text| Ok(text.to_owned()))));
        let verify =
            section.get("tls_verify", one_of(&[("full", Verify::Full), ("ca", Verify::Authority)]));
        let first = keys.into_iter().chain(["tls_verify"]).find(|key| section.has(key));
        if !wanted {
            let key = first?;
            section.fault(key, format_args!("`{key}` needs a URL that starts with rediss"));
            return None;
        }
        let [ca_file, cert_file, key_file] = [ca, cert, key].map(|path| path.map(PathBuf::from));
        let tls = Tls::new(TlsSettings {
            verify: verify.unwrap_or_default(),
            trusts_system_cas: ca_file.is_none(),
            ca_file,
            cert_file,
            key_file,
            server_name: name,
            ca_remedy: "name its authority with `tls_ca_file` in [redis]",
            name_remedy: "set `tls_server_name` in [redis] to a name that it has, or tls_verify = \"ca\" to check only its authority, as redis-cli does",
            ..TlsSettings::default()
        });
        tls.map_err(|why| section.fault(first.unwrap_or("url"), why)).ok()
    }
}

impl TimeZone {
    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.contains(char::is_control) {
            return Err("expected a zone's name, such as \"Asia/Tokyo\", or \"database\"".into());
        }
        Ok(if text.eq_ignore_ascii_case("database") {
            Self::Database
        } else {
            Self::Named(text.into())
        })
    }
}

impl Postgres {
    /// Every setting at its default.
    pub fn at(url: PostgresUrl) -> Self {
        Self {
            url,
            direct_url: None,
            replicas: Vec::new(),
            limits: LoadLimits::default(),
            timeout: Duration::from_secs(2),
            changes: Changes::Auto,
            max_lag: Duration::from_secs(5),
            time_zone: None,
        }
    }

    pub(in crate::config) fn read(
        mut section: Section<'_>,
        overrides: &Overrides,
        changes: Changes,
        routes: &[RouteConfig],
    ) -> Option<Self> {
        let url = overrides.postgres.clone().or(section.get("url", parsed(PostgresUrl::parse)));
        let direct = section.get("direct_url", parsed(PostgresUrl::parse));
        let from_file = section.get("password_file", parsed(Secret::from_file));
        let replicas = section.get("replicas", |value| {
            let urls = names(value)
                .map_err(|_| "expected a list such as [\"postgres://app@replica-1/shop\"]")?;
            if urls.len() > MOST_REPLICAS {
                return Err(format!("{MOST_REPLICAS} replicas are the most; list fewer"));
            }
            urls.iter().map(|url| PostgresUrl::parse(url.trim())).collect::<Result<Vec<_>, _>>()
        });
        let limits = LoadLimits::read(&mut section);
        let timeout = section.get("timeout", nonzero_duration);
        if timeout.is_some_and(|timeout| timeout > Duration::from_secs(3600)) {
            section.fault("timeout", "`timeout` can be \"1h\" at most");
        }
        let max_lag = section.get("max_lag", nonzero_duration);
        if max_lag.is_some_and(|lag| lag < Duration::from_secs(1)) {
            section.fault("max_lag", "`max_lag` must be at least \"1s\", to span a few heartbeats");
        }
        let time_zone = section.get("time_zone", parsed(TimeZone::parse));
        if !routes.iter().any(RouteConfig::has_tables) {
            return None;
        }
        if url.is_none() && !section.has("url") {
            section.fault("url", "routes need a database; set `url` in [postgres], or --postgres");
        }
        let password = overrides.postgres_password.clone().or(from_file);
        let with_password = |url: PostgresUrl| url.with_password(password.as_ref());
        let defaults = Self::at(with_password(url?));
        Some(Self {
            direct_url: overrides.postgres_direct.clone().or(direct).map(with_password),
            replicas: replicas.into_iter().flatten().map(with_password).collect(),
            limits,
            timeout: timeout.unwrap_or(defaults.timeout),
            max_lag: max_lag.unwrap_or(defaults.max_lag),
            changes,
            time_zone,
            ..defaults
        })
    }
}
