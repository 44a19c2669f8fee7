//! `snowshed init`. Invariant: what it prints loads as it stands, and holds no password.

use anyhow::{Context, Result, bail};

use super::children_route::children_route;
use super::from_redis::propose_routes;
use super::table_route::table_route;
use crate::cli::options::Servers;
use crate::cli::terminal::{complain, say};
use crate::config::{
    self, Config, Deployment, Faults, Overrides, PostgresUrl, RedisLogin, RedisUrl, RouteId,
};
use crate::postgres::{Database, Purpose};

pub async fn init(
    servers: &Servers,
    tables: &[String],
    with_children: bool,
    from_redis: bool,
) -> Result<()> {
    let overrides = servers.overrides()?;
    let url = overrides
        .postgres
        .context("name the database, as in --postgres postgres://app@127.0.0.1/shop")?;
    let with_password = |url: PostgresUrl| url.with_password(overrides.postgres_password.as_ref());
    let settings = config::Postgres {
        direct_url: overrides.postgres_direct.map(with_password),
        ..config::Postgres::at(with_password(url))
    };
    let database = Database::new(&settings, "snowshed")?;
    let mut connection = database.connect(Purpose::Control).await?;
    if tables.is_empty() && !from_redis {
        bail!(
            "name the tables to cache, or add --from-redis; this database has: {}",
            connection.table_names(200).await?.join(" ")
        );
    }
    let redis = overrides.redis.unwrap_or_default();
    let (mut text, mut faults, mut notes) = (preamble(&redis, &settings), Vec::new(), Vec::new());
    for table in tables {
        let route = async {
            let table = connection.relation(table, &database.names).await?;
            match with_children {
                true => children_route(&table, &mut connection, &database.names, &mut notes).await,
                false => table_route(&table, &mut notes),
            }
        };
        match route.await {
            Ok(route) => text += &route,
            Err(fault) => faults.push(fault.to_string()),
        }
    }
    if from_redis {
        let config = Config::parse(None, "", servers.overrides()?)?;
        text += &propose_routes(&config, &mut connection, &database.names, &mut notes).await?;
    }
    if !faults.is_empty() {
        bail!(Faults(faults));
    }
    let routes = Config::parse(None, &text, Overrides::default())?.routes;
    let routes = || RouteId::sequence().zip(&routes);
    let derivations = connection.derive_all(&database, routes()).await?;
    let survey = connection.survey(&database, None, routes(), &derivations).await?;
    connection.close().await;
    text.lines().for_each(say);
    notes.iter().for_each(|note| complain(format_args!("note: {note}")));
    if redis.login != RedisLogin::None {
        complain(
            "note: Redis's password was left out; put it in SNOWSHED_REDIS_PASSWORD, or name a `password_file`",
        );
    }
    let obstacles: Vec<_> = survey
        .obstacles
        .iter()
        .chain(survey.routes.values().flat_map(|route_survey| &route_survey.obstacles))
        .collect();
    if let [first, rest @ ..] = &obstacles[..] {
        let more = if rest.is_empty() {
            String::new()
        } else {
            format!(" (and {} more, which `snowshed check` lists)", rest.len())
        };
        complain(format_args!(
            "note: `snowshed run` refuses this config until its changes can be followed: {first}{more}"
        ));
    }
    if settings.url.password.is_some() {
        complain(
            "note: the password was left out; put it in SNOWSHED_POSTGRES_PASSWORD, or name a `password_file`",
        );
    }
    Ok(())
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
