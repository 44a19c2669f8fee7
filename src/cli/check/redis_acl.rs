//! Whether Redis has, and allows snowshed's user, everything that `run` sends.
//!
//! Invariant: each command is sent in a form that changes no key of the application's, and leaves
//! none of ours behind.

use super::report::Report;
use crate::config::{Config, Deployment, ValueType};
use crate::key::glob_escaped;
use crate::redis::{Failure, Link};
use crate::resp::{self, Request};

/// Each command that snowshed or its scripts send, with `K` for a key that does not exist. Redis
/// checks names and permissions before arguments, so those that would write are given bad ones.
/// `SETNX` and `HSETNX` have none, and are undone.
const NEEDED: &[&str] = &[
    "hgetall K",
    "get K",
    "mget K",
    "exists K",
    "set K v XX",
    "del K",
    "pttl K",
    "scan 0",
    "eval return 1 K",
    "evalsha 0 1 K",
    "command",
    "ping",
    "select 0",
    "xadd K NOMKSTREAM * f v",
    "xread STREAMS K 0",
    "xrevrange K + -",
    "xtrim K MAXLEN 1",
    "hget K f",
    "hset K f v f",
    "hmset K f v f",
    "hsetnx K f v",
    "hincrby K f v",
    "hincrbyfloat K f v",
    "time",
    "zadd K XX 0 m",
    "zcard K",
    "zrangebyscore K 0 0",
    "zscore K m",
    "zrem K m",
    "setex K 0 v",
    "psetex K 0 v",
    "setnx K v",
    "unlink K",
    "mset K v K",
    "getex K",
    "expire K 1",
    "pexpire K 1",
    "expireat K 1",
    "pexpireat K 1",
    "persist K",
    "pexpiretime K",
    "asking",
    "cluster shards",
    "client tracking off",
];

const NO_TRACKING: &str = "Redis lacks or forbids CLIENT TRACKING, so each purge scans it; \
    allow +client|tracking, or give each entry of `depends_on` its `columns`";

fn is_used(config: &Config, command: &str) -> bool {
    let routes = || config.routes.iter();
    let has_hashes = routes().any(|route| route.kind.loading().value_type == ValueType::Hash);
    match command {
        "asking" | "cluster" => matches!(config.redis.url.deployment, Deployment::Cluster { .. }),
        "client" => routes().any(|route| route.kind.serving().local || route.is_purged_by_writes()),
        "select" => routes().any(|route| route.db != 0),
        "hmset" | "hsetnx" | "hincrby" | "hincrbyfloat" => has_hashes,
        "pexpire" if has_hashes => true,
        "setex" | "psetex" | "setnx" | "mset" | "getex" | "expire" | "pexpire" | "expireat"
        | "pexpireat" | "persist" => routes().any(|it| it.kind.is_guarded()),
        "pexpiretime" => routes().any(|route| route.kind.is_observed() && route.has_tables()),
        "time" => routes().any(|route| {
            route.kind.is_guarded() || route.kind.serving().delete_again_after.is_some()
        }),
        "zadd" | "zcard" | "zrangebyscore" | "zscore" | "zrem" => {
            routes().any(|route| route.kind.serving().delete_again_after.is_some())
        }
        _ => !config.routes.is_empty(),
    }
}

pub async fn check_access(
    config: &Config,
    link: &Link,
    report: &mut Report,
) -> Result<(), Failure> {
    let refusal = async |words: &[&[u8]]| {
        let reply = link.call(Request::new(words)).await?;
        Ok::<_, Failure>(if resp::is_error(&reply) {
            resp::error_text(&reply)
        } else {
            String::new()
        })
    };
    let (mut grants, mut missing) = (Vec::new(), Vec::new());
    let own_keys =
        (!config.routes.is_empty()).then(|| format!("{}:\0", config.namespace).into_bytes());
    let as_glob = |byte: u8| match byte {
        0 => b'*',
        b' ' => b'?',
        byte => byte,
    };
    for key in config.routes.iter().map(|route| route.key.sample("\0")).chain(own_keys) {
        let pattern: Vec<_> = glob_escaped(&key).into_iter().map(as_glob).collect();
        let key: Vec<_> = key.into_iter().map(|byte| if byte == 0 { b'*' } else { byte }).collect();
        // It asks to read and write, and fails on its last word. Without `+set`, there is no
        // telling.
        let said = refusal(&[b"SET", &key, b"v", b"GET", b"?"]).await?;
        if said.starts_with("NOPERM") {
            grants.push(format!("~{}", String::from_utf8_lossy(&pattern)));
        }
    }
    let has_local_routes = config.routes.iter().any(|it| it.kind.serving().local);
    let own_key = format!("{}:1:check", config.namespace);
    for line in NEEDED {
        let words: Vec<_> =
            line.split(' ').map(|word| if word == "K" { &own_key } else { word }).collect();
        let name = words[..if matches!(words[0], "client" | "cluster") { 2 } else { 1 }].join("|");
        if !is_used(config, words[0]) {
            continue;
        }
        match refusal(&words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>()).await? {
            said if !said.is_empty() && words[0] == "client" && !has_local_routes => {
                report.warning(NO_TRACKING)
            }
            said if said.starts_with("NOPERM") && said.contains(" command") => {
                grants.push(format!("+{name}"))
            }
            said if said.starts_with("ERR unknown ") => missing.push(name.to_uppercase()),
            _ => {}
        }
    }
    if !missing.is_empty() {
        report.fault(format_args!(
            "Redis lacks {}, which routes need; remove its `rename-command` lines, and restrict other users with ACLs",
            missing.join(", ")
        ));
    }
    grants.sort();
    let (login, grants) = (&config.redis.url.login, grants.join(" "));
    let lacks = "snowshed's Redis user lacks permissions; run ACL SETUSER";
    match login.username() {
        _ if grants.is_empty() => {}
        Some(user) => report.fault(format_args!("{lacks} {user} {grants}")),
        None => report.fault(format_args!(
            "Redis's default user lacks {grants}. Others share it, so give snowshed a user of its own, as the manual's page on compatibility shows, and name it in `url`"
        )),
    }
    Ok(())
}
