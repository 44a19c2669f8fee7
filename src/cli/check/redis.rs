//! The Redis half of `snowshed check`. Invariant: it touches no key of the application's.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::redis_acl::check_access;
use super::report::Report;
use crate::app::Parts;
use crate::config::{Config, Expiry, Pooling};
use crate::redis::{Failure, Link, Node, Script, Sender};

const MAY_EVICT: &str = "; if it holds no sessions, locks or queues that must not be lost, run CONFIG SET maxmemory-policy volatile-lru, which may evict any key with a TTL";

pub async fn check_redis(config: &Config, parts: &Parts, report: &mut Report) {
    let (map, faults_before) = (parts.context.topology.map(), report.failures());
    if let Err(failure) = map.node(None) {
        report.passing_fault(format_args!("{failure}; check `url` in [redis]"));
    }
    for node in &map.nodes {
        match check_node(config, parts, node, report).await {
            Err(failure) if failure.has_code("NOAUTH") && config.routes.is_empty() => {
                report.fine(format_args!(
                    "Redis at {} answers, and clients bring their own passwords",
                    node.address
                ));
            }
            Err(failure) if failure.has_code("NOAUTH") => {
                report.fault("Redis wants a password; set SNOWSHED_REDIS_PASSWORD, or `password_file` in [redis]");
            }

            Err(failure) if failure.is_unknown_command() => {
                report.fault("Redis lacks HELLO, by which its version and role are told; use Redis 7.0 or later, and remove its `rename-command` line");
            }
            Err(failure) => report.passing_fault(format_args!("{failure}; check `url` in [redis]")),
            Ok(()) => {}
        }
    }
    if report.failures() == faults_before {
        check_scripts(parts, report).await;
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
        report.passing_fault(format_args!(
            "Redis at {address} is a replica; point `url` at the primary"
        ));
    }
    if hello.field("mode").text() == b"cluster" && !redis.topology.is_cluster() {
        report.passing_fault(format_args!(
            "Redis at {address} is part of a cluster; start its URL with redis+cluster://"
        ));
    }
    check_access(
        config,
        &Link::open(node.clone(), Sender::Snowshed, redis.profile(), None),
        report,
    )
    .await?;
    let idle_limit = redis.call_node(node, &[b"CONFIG", b"GET", b"timeout"]).await;
    if let Some(seconds @ 1..) = idle_limit.ok().and_then(|found| found.field("timeout").integer())
        && config.redis.pooling == Pooling::Shared
    {
        report.warning(format_args!("Redis at {address} closes clients that are idle for {seconds} s, but cannot see those that share snowshed's connections; if you rely on that, set pooling = \"dedicated\""));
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

    let Ok(info) = redis.call_node(node, &[b"INFO", b"memory", b"persistence"]).await else {
        report
            .warning("eviction and persistence were not checked; allow +info for snowshed's user");
        return Ok(());
    };
    let info = String::from_utf8_lossy(info.text());
    let field = |name: &str| {
        info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default()
    };
    let has_lasting_keys = config
        .routes
        .iter()
        .any(|route| route.kind.is_sql() && route.kind.loading().expiry == Expiry::Never);
    match (field("maxmemory"), field("maxmemory_policy")) {
        ("0", _) => report.warning(format_args!("Redis at {address} has no memory limit; run CONFIG SET maxmemory 1gb, with your size{MAY_EVICT}")),
        (_, "noeviction") => report.warning(format_args!("Redis at {address} evicts nothing, so once full every miss is a query{MAY_EVICT}")),
        (_, "volatile-ttl") if config.routes.iter().any(|it| it.kind.is_guarded()) => report.warning(format_args!("Redis at {address} evicts short-lived keys first, and without its build record a fill does not stay{MAY_EVICT}")),
        (_, "allkeys-random") => report.warning(format_args!("Redis at {address} may evict the feed's own keys, which costs a purge; run CONFIG SET maxmemory-policy allkeys-lru")),
        (_, policy) if policy.starts_with("volatile") && has_lasting_keys => {
            report.warning(format_args!("Redis at {address} cannot evict keys with ttl = \"never\"; give them a `ttl`, or if it holds nothing but a cache, run CONFIG SET maxmemory-policy allkeys-lru"));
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

/// Runs a script as a load would, since a service may have `EVAL` and still refuse one.
async fn check_scripts(parts: &Parts, report: &mut Report) {
    let guards_fills = parts.table.has_guarded_routes();
    let source = if guards_fills {
        "#!lua flags=allow-oom\nreturn redis.acl_check_cmd('GET', KEYS[1])"
    } else {
        "#!lua flags=allow-oom\nreturn 1"
    };
    let trial = async {
        parts.worker_cache.filler.leases.try_leases().await?;
        if !parts.table.is_empty() {
            parts
                .redis
                .eval(&Script::new(source), &[&parts.context.cache.keyspace.feed("trial")], &[])
                .await?;
        }
        Ok::<_, Failure>(())
    };
    let Err(failure) = trial.await else { return };
    let text = format!("no key could be stored, because a trial lease failed: {failure}");
    let is_of_state = |said: &str| said.starts_with("OOM") || said.starts_with("READONLY");
    if failure.is_unavailable() || matches!(&failure, Failure::Error(said) if is_of_state(said)) {
        return report.passing_fault(text);
    }
    report.fault(format_args!(
        "{text}; snowshed needs scripts as Redis 7.0 runs them, with flags and redis.acl_check_cmd"
    ));
}
