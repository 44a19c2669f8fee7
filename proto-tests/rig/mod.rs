//! Servers on loopback that end with the test, and a client that shows exactly what they say.

mod certificates;
mod client;
mod cluster;
mod pooler;
mod postgres;
mod process;
mod redis;
mod relay;
mod sidecar;

use std::fmt::Debug;
use std::time::{Duration, Instant};

pub use certificates::{authority, self_signed};
pub use client::{Client, Server, encode};
pub use cluster::Cluster;
pub use pooler::Pooler;
pub use postgres::Postgres;
pub use process::{Process, free_port, unprivileged};
pub use redis::Redis;
pub use relay::Relay;
pub use sidecar::{Settings, Sidecar};

/// Only a hung test waits this long, so it is no measure of speed.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const NIL: &str = "(nil)";
pub const PRODUCTS: &str = "[[route]]\nkey = 'product:{id}'\ntable = 'products'\nvalue = 'name'\n";
/// Its loads read the row, then wait while `Postgres::close_gate` is held.
pub const GATED: &str =
    "[[route]]\nkey = 'product:{id}'\ntable = 'products'\nvalue = 'gated(name)'\n";
pub const BUILT: &str = "[[route]]\nkey = 'product:{id}'\nloader = 'client'\ntable = 'products'\n";
/// For loads that a test holds up.
pub const SLOW: &str = "timeout = '60s'\n";
pub const NO_FEED: &str = "changes = 'off'\ntimeout = '60s'\n";

#[track_caller]
pub fn eventually<T: Debug + PartialEq<U>, U: Debug>(read: impl FnMut() -> T, expected: U) {
    within(PATIENCE, read, expected);
}

/// For a time that is promised. `limit` leaves room for a busy machine, and is less than what
/// would pass without the promise.
#[track_caller]
pub fn within<T: Debug + PartialEq<U>, U: Debug>(
    limit: Duration,
    mut read: impl FnMut() -> T,
    expected: U,
) {
    let began = Instant::now();
    loop {
        let got = read();
        if got == expected {
            return;
        }
        assert!(began.elapsed() < limit, "wanted {expected:?}, still got {got:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}

/// One Redis and one Postgres.
pub struct World {
    pub redis: Redis,
    pub pg: Postgres,
}

impl World {
    pub fn new() -> Self {
        Self { redis: Redis::start(&[]), pg: Postgres::start(&[]) }
    }

    /// `rest` starts inside `[postgres]`, and goes on to the routes.
    pub fn settings(&self, rest: &str) -> Settings {
        Settings::new(&self.redis.url()).postgres(&self.pg.url(), rest)
    }

    pub fn sidecar(&self, rest: &str) -> Sidecar {
        self.settings(rest).start()
    }

    pub fn setup(&self, rest: &str) {
        self.settings(rest).succeed(&["setup"]);
    }
}

/// The keys in `redis` whose value is not their row's. An empty Redis has none, so a caller must
/// show that keys were cached.
pub fn stale_keys(redis: &impl Server, pg: &Postgres) -> Vec<String> {
    let (mut client, keys) = (redis.client(), redis.list("KEYS product:*"));
    let rows = pg
        .column("select 'product:' || id || '=' || name from products")
        .into_iter()
        .collect::<std::collections::HashSet<_>>();
    let held = keys.into_iter().map(|key| format!("{key}={}", client.call(&format!("GET {key}"))));
    held.filter(|pair| !pair.ends_with(NIL) && !rows.contains(pair)).collect()
}
