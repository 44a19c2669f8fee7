//! The Redis half of `snowshed check`. Invariant: permissions are tested by queueing commands in
//! a transaction that is then discarded, so nothing runs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::check::Report;
use super::wiring::Parts;
use crate::config::{Config, Expiry};
use crate::redis::{Failure, Link, Node, keep_watch};
use crate::resp::Request;

pub async fn check_redis(config: &Config, parts: &Parts, report: &mut Report) {
    keep_watch(&parts.feed.topology).await;
    let map = parts.feed.topology.map();
    if let Err(failure) = map.node(None) {
        report.fault(format_args!("{failure}; check `url` in [redis]"));
    }
    for node in &map.nodes {
        match check_node(config, parts, node, report).await {
            Err(Failure::Error(said)) if said.starts_with("NOAUTH") && config.routes.is_empty() => {
                report.fine(format_args!(
                    "Redis at {} answers, and clients bring their own passwords",
                    node.address
                ));
            }
            Err(Failure::Error(said)) if said.starts_with("NOAUTH") => {
                report.fault("Redis wants a password; set SNOWSHED_REDIS_PASSWORD, or `password_file` in [redis]");
            }
            Err(failure) => report.fault(format_args!("{failure}; check `url` in [redis]")),
            Ok(()) => {}
        }
    }
}

async fn check_node(
    config: &Config,
    parts: &Parts,
    node: &Arc<Node>,
    report: &mut Report,
) -> Result<(), Failure> {
    let (redis, address) = (&parts.redis, &node.address);
    let hello = redis.call_node(node, &[b"HELLO", b"2"]).await?;
    let version = String::from_utf8_lossy(hello.field("version").text());
    match version.split('.').next().and_then(|major| major.parse().ok()) {
        Some(7_u32..) => report.fine(format_args!("Redis {version} answers at {address}")),
        _ => report.fault(format_args!(
            "Redis at {address} is version {version}; upgrade to 7.0 or later"
        )),
    }
    if hello.field("role").text() == b"replica" {
        report.fault(format_args!("Redis at {address} is a replica; point `url` at the primary"));
    }
    if hello.field("mode").text() == b"cluster" && !redis.topology.is_cluster() {
        report.fault(format_args!(
            "Redis at {address} is part of a cluster; start its URL with redis+cluster://"
        ));
    }
    if config.routes.is_empty() {
        return Ok(());
    }
    for db in config.routes.iter().map(|route| route.db).collect::<BTreeSet<_>>() {
        if let Err(failure) = redis.in_db(db).call_node(node, &[b"HELLO", b"2"]).await {
            report.fault(format_args!(
                "database {db} cannot be used: {failure}; choose another `db`"
            ));
        }
    }
    check_permissions(config, &Link::open(node.clone(), redis.profile(), None), report).await?;

    let Ok(info) = redis.call_node(node, &[b"INFO", b"memory", b"persistence"]).await else {
        report
            .warning("eviction and persistence were not checked; allow +info for snowshed's user");
        return Ok(());
    };
    let info = String::from_utf8_lossy(info.text());
    let field = |name: &str| {
        info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default()
    };
    let has_lasting_keys =
        config.routes.iter().any(|route| route.has_sql() && route.expiry == Expiry::Never);
    match (field("maxmemory"), field("maxmemory_policy")) {
        ("0", _) => report.warning(format_args!("Redis at {address} has no memory limit; run CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru, with your size")),
        (_, "noeviction") => report.warning(format_args!("Redis at {address} evicts nothing, so once full every miss is a query; run CONFIG SET maxmemory-policy volatile-lru")),
        (_, "allkeys-random") => report.warning(format_args!("Redis at {address} may evict the feed's own keys, which costs a purge; run CONFIG SET maxmemory-policy allkeys-lru")),
        (_, policy) if policy.starts_with("volatile") && has_lasting_keys => {
            report.warning(format_args!("Redis at {address} cannot evict keys with ttl = \"never\"; run CONFIG SET maxmemory-policy allkeys-lru"));
        }
        _ => {}
    }
    let snapshots = redis.call_node(node, &[b"CONFIG", b"GET", b"save"]).await;
    if field("aof_enabled") == "0"
        && snapshots.is_ok_and(|found| found.field("save").text().is_empty())
    {
        report.warning(format_args!("Redis at {address} has no persistence, so a restart empties the cache; run CONFIG SET appendonly yes"));
    }
    Ok(())
}

/// Each command that snowshed or its scripts send, with `K` where a key goes.
const NEEDED: &[&str] = &[
    "hgetall K",
    "get K",
    "set K v",
    "del K",
    "unlink K",
    "pttl K",
    "scan 0",
    "eval return 1 K",
    "evalsha 0 1 K",
    "command",
    "ping",
    "select 0",
    "xadd K * f v",
    "xread STREAMS K 0",
    "xrevrange K + -",
    "xtrim K MAXLEN 1",
    "hget K f",
    "hset K f v",
    "time",
    "zadd K 0 m",
    "zcard K",
    "zrangebyscore K 0 0",
    "zscore K m",
    "zrem K m",
    "asking",
    "cluster shards",
    "client tracking on",
];

async fn check_permissions(
    config: &Config,
    link: &Link,
    report: &mut Report,
) -> Result<(), Failure> {
    if link.call(Request::new(&["MULTI"])).await? != "+OK\r\n" {
        report.warning("permissions were not checked; allow +multi for snowshed's user");
        return Ok(());
    }
    let is_refused = async |words: Vec<&[u8]>, about: &str| {
        let reply = link.call(Request::new(&words)).await?;
        Ok::<_, Failure>(
            reply.starts_with(b"-NOPERM") && String::from_utf8_lossy(&reply).contains(about),
        )
    };
    let (own_key, mut grants) = (format!("{}:1:check", config.namespace), Vec::new());
    let uses = |line: &&&str| match line.split(' ').next() {
        Some("asking" | "cluster") => {
            matches!(config.redis.url.deployment, crate::config::Deployment::Cluster { .. })
        }
        Some("client") => config.routes.iter().any(|route| route.local),
        Some("select") => config.routes.iter().any(|route| route.db != 0),
        Some("time" | "zadd" | "zcard" | "zrangebyscore" | "zscore" | "zrem") => {
            config.routes.iter().any(|route| route.delete_again_after.is_some())
        }
        _ => true,
    };
    for line in NEEDED.iter().filter(uses) {
        let words: Vec<_> =
            line.split(' ').map(|word| if word == "K" { &own_key } else { word }).collect();
        if is_refused(words.iter().map(|word| word.as_bytes()).collect(), " command").await? {
            grants.push(format!(
                "+{}",
                words[..if matches!(words[0], "client" | "cluster") { 2 } else { 1 }].join("|")
            ));
        }
    }
    let keys = config.routes.iter().map(|route| route.key.sample("*")).chain([format!(
        "{}:*",
        config.namespace
    )
    .into_bytes()]);
    for key in keys {
        if is_refused(vec![b"SET", &key, b"v", b"GET"], " key").await? {
            grants.push(format!("~{}", String::from_utf8_lossy(&key)));
        }
    }
    if !grants.is_empty() {
        let user = config.redis.url.username.as_deref().unwrap_or("default");
        report.fault(format_args!(
            "snowshed's Redis user lacks permissions; run ACL SETUSER {user} {}",
            grants.join(" ")
        ));
    }
    Ok(())
}
