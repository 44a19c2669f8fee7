//! The config that `init` or `learn` prints, with its notes.
//!
//! Invariant: it loads as it stands, and holds no password.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::cli::options::Servers;
use crate::cli::terminal::{complain, say};
use crate::config::{
    self, Config, Deployment, Overrides, PostgresUrl, RedisLogin, RedisUrl, RouteId,
};
use crate::learning::Account;
use crate::postgres::{Connection, Database};
use crate::redis::{Client, Topology, start_discovery};
use crate::resp::{Request, Value};

pub struct ProposedConfig<'a> {
    servers: &'a Servers,
    pub redis: RedisUrl,
    pub database: Arc<Database>,
    pub notes: Vec<String>,
}

impl<'a> ProposedConfig<'a> {
    pub fn new(servers: &'a Servers) -> Result<Self> {
        let overrides = servers.overrides()?;
        let url = overrides
            .postgres
            .context("name the database, as in --postgres postgres://app@127.0.0.1/shop")?;
        let with_password =
            |url: PostgresUrl| url.with_password(overrides.postgres_password.as_ref());
        let settings = config::Postgres {
            direct_url: overrides.postgres_direct.map(with_password),
            ..config::Postgres::at(with_password(url))
        };
        let database = Arc::new(Database::new(&settings, "snowshed")?);
        Ok(Self {
            servers,
            redis: overrides.redis.unwrap_or_default(),
            database,
            notes: Vec::new(),
        })
    }

    pub async fn connect_to_redis(&self) -> Result<Client> {
        let config = Config::parse(None, "", self.servers.overrides()?)?;
        let topology = Topology::new(&config.redis, Arc::default());
        start_discovery(&topology).await;
        let redis = Client::new(topology);
        let hello =
            redis.raw(None, Request::new(&["HELLO", "2"])).await.context("check --redis")?;
        if Value::decode(&hello).field("mode").text() == b"cluster" && !redis.topology.is_cluster()
        {
            bail!("Redis is part of a cluster; start its URL with redis+cluster://");
        }
        Ok(redis)
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub fn note_observing(&mut self, accounts: &[Account], if_none: &str) {
        self.note(match accounts.iter().filter_map(Account::proposal).count() {
            0 => format!("no route could be proposed: {if_none}"),
            routes => format!("routes proposed: {routes}. They only observe; run snowshed, point the application at it, and later run `snowshed report`"),
        });
        self.note("the file quotes parts of keys, so read it before you commit it");
    }

    /// With a connection, it also says what stands in the way of following the routes.
    pub async fn print(mut self, routes: &str, connection: Option<Connection>) -> Result<()> {
        let text = preamble(&self.redis, &self.database.settings) + routes;
        text.lines().for_each(say);
        if let Some(connection) = connection {
            self.note_obstacles(&text, connection).await?;
        }
        if self.redis.login != RedisLogin::None {
            self.note("Redis's password was left out; put it in SNOWSHED_REDIS_PASSWORD, or name a `password_file`");
        }
        if self.database.settings.url.password.is_some() {
            self.note("the password was left out; put it in SNOWSHED_POSTGRES_PASSWORD, or name a `password_file`");
        }
        self.notes.iter().for_each(|note| complain(format_args!("note: {note}")));
        Ok(())
    }

    async fn note_obstacles(&mut self, text: &str, mut connection: Connection) -> Result<()> {
        let routes = Config::parse(None, text, Overrides::default())?.routes;
        let routes = || RouteId::sequence().zip(&routes);
        let derivations = connection.derive_all(&self.database, routes()).await?;
        let survey = connection.survey(&self.database, None, routes(), &derivations).await?;
        connection.close().await;
        let mut obstacles =
            survey.obstacles.iter().chain(survey.routes.values().flat_map(|it| &it.obstacles));
        if let Some(first) = obstacles.next() {
            let more = match obstacles.count() {
                0 => String::new(),
                more => format!(" (and {more} more, which `snowshed check` lists)"),
            };
            let limit = match routes().all(|(_, it)| it.kind.is_observed()) {
                true => "cannot count stale values with this config",
                false => "refuses this config",
            };
            self.note(format!(
                "`snowshed run` {limit} until its changes can be followed: {first}{more}"
            ));
        }
        Ok(())
    }
}

fn preamble(redis: &RedisUrl, postgres: &config::Postgres) -> String {
    let kind = match &redis.deployment {
        Deployment::Single(crate::net::Address::Unix(_)) => "+unix",
        Deployment::Single(_) => "",
        Deployment::Sentinel { .. } => "+sentinel",
        Deployment::Cluster { .. } => "+cluster",
    };
    let user = redis.login.username().map(|name| {
        percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC)
    });
    let (user, place) =
        (user.map_or_else(String::new, |name| format!("{name}@")), redis.deployment.to_string());
    let redis = toml::Value::from(format!(
        "redis{}{kind}://{user}{}{}",
        if redis.tls { "s" } else { "" },
        place.trim_start_matches("unix:"),
        if redis.db == 0 { String::new() } else { format!("/{}", redis.db) }
    ));
    let direct = postgres.direct_url.as_ref().map_or_else(String::new, |direct| {
        format!("direct_url = {}\n", toml::Value::from(direct.to_string()))
    });
    let postgres = toml::Value::from(postgres.url.to_string());
    format!(
        r#"# Check this file with `snowshed check --config FILE`, then serve it with `snowshed run --config FILE`.
# A setting that is commented out shows its default, or an example.

listen = "127.0.0.1:6380"        # point the application's Redis client here
admin = "127.0.0.1:9380"         # /status, /metrics and `snowshed top`

[redis]
url = {redis}
# password_file = "/run/secrets/redis"       # or SNOWSHED_REDIS_PASSWORD

[postgres]
url = {postgres}
{direct}# password_file = "/run/secrets/postgres"    # or SNOWSHED_POSTGRES_PASSWORD
# max_queries_per_second = 2000  # the most that this sidecar asks of Postgres
# changes = "auto"               # follow the log where possible; or "logical", "outbox", "off"
"#
    )
}
