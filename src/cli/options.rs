//! Flags and variables that override the file. Invariant: a URL is parsed here and not by clap,
//! whose errors would quote its password.

use std::path::PathBuf;

use clap::Args;

use crate::config::{self, Config, Faults, MAX_WORKERS, Overrides, PostgresUrl, RedisUrl, Secret};
use crate::net::Address;

#[derive(Args)]
pub struct Servers {
    /// The real Redis [default: redis://127.0.0.1:6379]. Its password can be in SNOWSHED_REDIS_PASSWORD
    #[arg(long, env = "SNOWSHED_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// The database. Its password can be in SNOWSHED_POSTGRES_PASSWORD
    #[arg(long, env = "SNOWSHED_POSTGRES", value_name = "URL", hide_env_values = true)]
    postgres: Option<String>,
    /// The database itself, where --postgres leads to a transaction pooler
    #[arg(long, env = "SNOWSHED_POSTGRES_DIRECT", value_name = "URL", hide_env_values = true)]
    postgres_direct: Option<String>,
}

#[derive(Args)]
pub struct Options {
    /// The config file. Flags and variables override it
    #[arg(long, short, env = "SNOWSHED_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    servers: Servers,
    /// A table route, such as 'product:{id}=products'. Can be repeated, and replaces the file's routes
    #[arg(long = "route", env = "SNOWSHED_ROUTE", value_name = "KEY=TABLE", value_parser = route)]
    routes: Vec<(String, String)>,
    /// Where clients connect [default: 127.0.0.1:6380]
    #[arg(long, env = "SNOWSHED_LISTEN", value_name = "ADDRESS", value_parser = Address::parse)]
    listen: Option<Address>,
    /// The admin port [default: 127.0.0.1:9380]
    #[arg(long, env = "SNOWSHED_ADMIN", value_name = "ADDRESS", value_parser = Address::parse)]
    admin: Option<Address>,
    /// Names snowshed's Redis keys, slot, publication and outbox [default: snowshed]
    #[arg(long, env = "SNOWSHED_NAMESPACE", value_name = "NAME", value_parser = config::namespace)]
    namespace: Option<String>,
    /// Threads that serve clients [default: 1]
    #[arg(long, env = "SNOWSHED_WORKERS", value_name = "COUNT", value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS))]
    workers: Option<u16>,
}

#[derive(Args)]
pub struct RelayAddresses {
    /// Where the application finds Redis
    #[arg(long, value_name = "ADDRESS", value_parser = Address::parse, default_value = "127.0.0.1:6380")]
    pub listen: Address,
    /// Where the application finds Postgres
    #[arg(long, value_name = "ADDRESS", value_parser = Address::parse, default_value = "127.0.0.1:5433")]
    pub postgres_listen: Address,
}

fn route(text: &str) -> Result<(String, String), &'static str> {
    let (key, table) =
        text.rsplit_once('=').ok_or("expected KEY=TABLE, such as 'product:{id}=products'")?;
    Ok((key.into(), table.into()))
}

fn url<T>(
    flag: &str,
    text: Option<&str>,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Option<T>, Faults> {
    text.map(|text| parse(text.trim()))
        .transpose()
        .map_err(|why| Faults(vec![format!("{flag}: {why}")]))
}

impl Servers {
    pub fn overrides(&self) -> Result<Overrides, Faults> {
        Ok(Overrides {
            redis: url("--redis", self.redis.as_deref(), RedisUrl::parse)?,
            postgres: url("--postgres", self.postgres.as_deref(), PostgresUrl::parse)?,
            postgres_direct: url(
                "--postgres-direct",
                self.postgres_direct.as_deref(),
                PostgresUrl::parse,
            )?,
            redis_password: Secret::from_variable("SNOWSHED_REDIS_PASSWORD"),
            postgres_password: Secret::from_variable("SNOWSHED_POSTGRES_PASSWORD"),
            sentinel_password: Secret::from_variable("SNOWSHED_SENTINEL_PASSWORD"),
            ..Overrides::default()
        })
    }
}

impl Options {
    pub fn file_contents(&self) -> Option<Vec<u8>> {
        std::fs::read(self.config.as_ref()?).ok()
    }

    pub fn load(&self) -> Result<Config, Faults> {
        let overrides = Overrides {
            listen: self.listen.clone(),
            admin: self.admin.clone(),
            namespace: self.namespace.clone(),
            workers: self.workers.map(usize::from),
            routes: self.routes.clone(),
            ..self.servers.overrides()?
        };
        Config::load(self.config.as_deref(), overrides)
    }
}
