//! Which settings a reload cannot change. Invariant: each one that differs is named.

use super::{Config, Postgres, Redis};

impl Config {
    /// The settings of `new` that this process, which started with `self`, cannot take on.
    pub fn needs_restart_for(&self, new: &Self) -> Vec<&'static str> {
        let mut differences = vec![
            ("listen", self.listen != new.listen),
            ("admin", self.admin != new.admin),
            ("namespace", self.namespace != new.namespace),
            ("workers", self.workers != new.workers),
            ("memory", self.memory != new.memory),
            ("shutdown_delay", self.shutdown_delay != new.shutdown_delay),
            ("drain_timeout", self.drain_timeout != new.drain_timeout),
            ("[tls]", self.tls != new.tls),
        ];
        differences.extend(in_redis(&self.redis, &new.redis));
        if let Some((old, new)) = self.postgres.as_ref().zip(new.postgres.as_ref()) {
            differences.extend(in_postgres(old, new));
        }
        differences.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
    }
}

fn in_redis(old: &Redis, new: &Redis) -> [(&'static str, bool); 6] {
    [
        ("redis.url or its password", old.url != new.url),
        ("redis.pooling", old.pooling != new.pooling),
        (
            "redis.timeout",
            old.forwarding_timeout != new.forwarding_timeout || old.timeout != new.timeout,
        ),
        ("redis.tls_*", old.tls != new.tls),
        ("redis.sentinel_username", old.sentinel_username != new.sentinel_username),
        ("redis.sentinel_password_file", old.sentinel_password != new.sentinel_password),
    ]
}

fn in_postgres(old: &Postgres, new: &Postgres) -> [(&'static str, bool); 7] {
    [
        ("postgres.url or its password", old.url != new.url),
        ("postgres.direct_url", old.direct_url != new.direct_url),
        ("postgres.replicas", old.replicas != new.replicas),
        ("postgres.timeout", old.timeout != new.timeout),
        ("postgres.changes", old.changes != new.changes),
        ("postgres.max_lag", old.max_lag != new.max_lag),
        ("postgres.time_zone", old.time_zone != new.time_zone),
    ]
}
