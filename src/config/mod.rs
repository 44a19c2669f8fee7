//! Settings in: the file, overridden by variables and flags.
//!
//! Invariant: a `Config` exists only if every setting in it was understood.

mod client_tls;
mod overrides;
mod restart;
mod route;
mod section;
mod servers;
mod value;

use std::path::Path;
use std::time::Duration;

pub use overrides::Overrides;

pub use route::advice::{LOCAL_ADVICE, would_local_pay};
pub use route::id::RouteId;
pub use route::kind::{Expiry, Jitter, Loading, RouteKind, Serving};
pub use route::route::{OnInvalid, RouteConfig};
pub use route::source::{ClientLoader, Source};
pub use route::value_type::{AlsoLoad, ValueType};
use section::{Document, Places, Section};
pub use servers::changes::Changes;
pub use servers::postgres_url::PostgresUrl;
pub use servers::redis_url::{Deployment, RedisLogin, RedisUrl};
pub use servers::secret::Secret;
pub use servers::servers::{LoadLimits, Pooling, Postgres, Redis, TimeZone};
use value::{boolean, duration, integer, nonzero_duration, parsed, size};

use crate::net::{Address, TlsAcceptor};

pub const MAX_WORKERS: i64 = 256;
const MIB: usize = 1 << 20;

#[derive(Debug)]
pub struct Config {
    pub listen: Address,
    pub admin: Address,
    pub namespace: String,
    pub workers: usize,
    pub memory: usize,
    pub shutdown_delay: Duration,
    pub drain_timeout: Duration,
    pub limits: Limits,
    pub slow_read: Duration,
    pub watch_config: bool,
    pub tls: Option<TlsAcceptor>,
    pub redis: Redis,
    /// Present if any route needs it.
    pub postgres: Option<Postgres>,
    pub routes: Vec<RouteConfig>,
    /// One for each route.
    pub route_places: Vec<Places>,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_clients: usize,
    pub max_request_size: usize,
    pub max_pending_replies: usize,
    pub max_output_buffer: usize,
    pub max_buffer_memory: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Faults(pub Vec<String>);

impl Config {
    pub fn load(path: Option<&Path>, overrides: Overrides) -> Result<Self, Faults> {
        let Some(path) = path else { return Self::parse(None, "", overrides) };
        let name = path.display().to_string();
        let text = std::fs::read_to_string(path).map_err(|error| {
            Faults(vec![format!("cannot read {name}: {error}; it must be a UTF-8 text file")])
        })?;
        // A file that was cut short would otherwise make a plain proxy, which gives nil for every row.
        if text.parse::<toml::Table>().is_ok_and(|settings| settings.is_empty())
            && overrides.routes.is_empty()
        {
            return Err(Faults(vec![format!(
                "{name} has no settings; fill it in, or for a plain proxy leave out --config"
            )]));
        }
        Self::parse(Some(name), &text, overrides)
    }

    pub fn parse(name: Option<String>, text: &str, overrides: Overrides) -> Result<Self, Faults> {
        let flagged = overrides.routes.iter().map(|(key, table)| {
            let [key, table] = [key, table].map(|text| toml::Value::from(text.as_str()));
            format!("[[route]]\nkey = {key}\ntable = {table}\n")
        });
        let flagged: String = flagged.collect();
        let (file, flags) = (Document::new(name, text), Document::new(None, &flagged));
        let config = match (file.root(), flags.root()) {
            (Ok(root), Ok(flags)) => Self::read(root, flags, overrides),
            (Err(fault), _) | (_, Err(fault)) => return Err(Faults(vec![fault])),
        };
        let faults = [file.faults(), flags.faults()].concat();
        if faults.is_empty() { Ok(config) } else { Err(Faults(faults)) }
    }

    fn read<'a>(mut root: Section<'a>, mut flags: Section<'a>, overrides: Overrides) -> Self {
        let redis = Redis::read(root.section("redis", "[redis]"), &overrides);
        let mut postgres = root.section("postgres", "[postgres]");
        let namespace = (overrides.namespace.clone().or(root.get("namespace", parsed(namespace))))
            .unwrap_or("snowshed".into());
        let setting = route::route::Setting {
            namespace: &namespace,
            db: redis.url.db,
            changes: Changes::read(&mut postgres),
            cluster: matches!(redis.url.deployment, Deployment::Cluster { .. }),
        };
        let routes = [&mut flags, &mut root]
            .map(|from| route::route::read_all(from.sections("route", "a route"), setting));
        let (routes, route_places) =
            routes.into_iter().find(|(routes, _)| !routes.is_empty()).unwrap_or_default();
        let loopback = |port: u16| Address::Tcp(format!("127.0.0.1:{port}"));
        Self {
            redis,
            postgres: Postgres::read(postgres, &overrides, setting.changes, &routes),
            listen: (overrides.listen.or(root.get("listen", parsed(Address::parse))))
                .unwrap_or(loopback(6380)),
            admin: (overrides.admin.or(root.get("admin", parsed(Address::parse))))
                .unwrap_or(loopback(9380)),
            namespace,
            workers: overrides
                .workers
                .or(root.get("workers", integer(1..=MAX_WORKERS)))
                .unwrap_or(1),
            memory: root.get("memory", size).unwrap_or(64 * MIB),
            shutdown_delay: root.get("shutdown_delay", duration).unwrap_or_default(),
            drain_timeout: root.get("drain_timeout", duration).unwrap_or(Duration::from_secs(20)),
            limits: Limits {
                max_clients: root.get("max_clients", integer(1..=1_000_000)).unwrap_or(10_000),
                max_request_size: root.get("max_request_size", size).unwrap_or(512 * MIB),
                max_pending_replies: (root.get("max_pending_replies", integer(1..=65_536)))
                    .unwrap_or(256),
                max_output_buffer: root.get("max_output_buffer", size).unwrap_or(256 * MIB),
                max_buffer_memory: root
                    .get("max_buffer_memory", size)
                    .unwrap_or_else(default_buffer_memory),
            },
            slow_read: root
                .get("slow_read", nonzero_duration)
                .unwrap_or(Duration::from_millis(250)),
            watch_config: root.get("watch_config", boolean).unwrap_or(false),
            tls: client_tls::read_client_tls(&mut root),
            routes,
            route_places,
        }
    }
}

/// A quarter of the container's memory, where that is less than usual.
fn default_buffer_memory() -> usize {
    let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits =
        files.iter().filter_map(|it| std::fs::read_to_string(it).ok()?.trim().parse().ok());
    limits.map(|limit: usize| limit / 4).fold(256 * MIB, usize::min)
}

/// The name goes unquoted into Redis keys and patterns, and into Postgres's identifiers.
pub fn namespace(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    if text.len() <= 40 && text.starts_with(char::is_alphabetic) && text.chars().all(allowed) {
        return Ok(text.to_owned());
    }
    Err("expected up to 40 of a-z, 0-9 and _, starting with a letter".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "[postgres]\nurl = \"postgres://db/shop\"\n[[route]]\nkey = \"p:{id}\"\ntable = \"p\"\n";

    fn parse(text: &str) -> Result<Config, Faults> {
        Config::parse(Some("f".into()), text, Overrides::default())
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = format!("{CLEAN}ttl = \"10m\"\ninvalid = \"error\"\n");
        let saved =
            format!("\u{feff}{CLEAN}  ttl=\" 10 M\"\t\ninvalid = 'Error' ").replace('\n', "\r\n");
        assert_eq!(
            format!("{:?}", parse(&saved).unwrap()),
            format!("{:?}", parse(&clean).unwrap())
        );
    }

    #[test]
    fn every_fault_comes_with_its_line_and_remedy() {
        let text = format!(
            "Workers = 2\n{CLEAN}ttl = 600\nkeys = 'x'\nparams.sku = {{ min = 1 }}\n\
             [[route]]\nkey = 'p:{{id}}:name'\nquery = 'select 1'\n[[route]]\nkey = 'q'\n"
        );
        let expected = [
            "line 1: `Workers` does not belong in the top level; did you mean `workers`?",
            "line 7: `ttl`: expected a time with its unit",
            "line 8: `keys` does not belong in a table route",
            "line 9: `sku` does not belong in `params`",
            "line 11: the route \"p:{id}\" takes all these keys",
            "line 13: a route needs exactly one of",
        ];
        let faults = parse(&text).unwrap_err().0;
        assert_eq!(faults.len(), expected.len(), "{faults:#?}");
        for (fault, expected) in faults.iter().zip(expected) {
            assert!(fault.contains(expected), "{fault}");
        }
    }

    #[test]
    fn a_route_inside_the_namespace_is_refused() {
        let faults = parse(&format!("namespace = 'p'\n{CLEAN}")).unwrap_err().to_string();
        assert!(
            faults.contains("line 5: keys that start with \"p:\" are snowshed's own"),
            "{faults}"
        );
        assert!(parse(&format!("namespace = 'p'\n{}", CLEAN.replace("p:{", "page:{"))).is_ok());
    }

    #[test]
    fn a_misspelt_source_is_named_at_its_own_line() {
        let faults = parse(&CLEAN.replace("table", "tabel")).unwrap_err().to_string();
        assert!(
            faults.contains("line 5: `tabel` is not a setting; did you mean `table`?"),
            "{faults}"
        );
    }

    #[test]
    fn a_fault_never_quotes_a_password() {
        for text in ["postgres = 'postgres://a:sesame@b'", "[redis]\nurl = redis://:sesame@b"] {
            let faults = parse(text).unwrap_err().to_string();
            assert!(faults.contains("line ") && !faults.contains("sesame"), "{faults}");
        }
    }

    #[test]
    fn flags_beat_the_file() {
        let routes = vec![("u:{id}".into(), "\"User\"".into())];
        let overrides = Overrides { workers: Some(3), routes, ..Overrides::default() };
        let config = Config::parse(None, &format!("workers = 2\n{CLEAN}"), overrides).unwrap();
        assert_eq!(config.workers, 3);
        assert_eq!(config.routes.iter().map(|r| r.key.to_string()).collect::<Vec<_>>(), ["u:{id}"]);
    }
}
