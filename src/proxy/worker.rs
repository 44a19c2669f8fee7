//! What one thread's clients share. Invariant: a client and its connections to Redis
//! stay on one thread, so the path of a hit takes no lock.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::Mutex;

use super::login::local_only::LocalOnly;
use super::login::login_checker::{HandshakeCache, LoginChecker};
use super::routed::sampling::Sampling;
use crate::cache::{Cache, Route, RoutedKey, WorkerCache};
use crate::config::Config;
use crate::context::Context;
use crate::feed::{Announcer, Feed, ProbeWaiter};
use crate::redis::{Client, Commands, ConnectOrder, Failure, Pool, Profile, Topology};
use crate::resp::{Protocol, Request};

/// An unknown command may be a new module's, so it prompts another look, this often at most.
const RELEARN_AFTER: Duration = Duration::from_secs(60);

pub struct Worker {
    pub config: Arc<Config>,
    pub feed: Arc<Feed>,
    pub cache: Arc<Cache>,
    pub topology: Arc<Topology>,
    pub worker_cache: WorkerCache,
    pub announcer: Rc<Announcer>,
    pub probe_waiter: ProbeWaiter,
    /// For snowshed's own commands.
    pub redis: Client,
    /// For the clients' commands.
    pub pool: Rc<Pool>,
    pub script_pool: Pool,
    /// The clients' dedicated connections that are being opened.
    pub connect_order: ConnectOrder,
    pub login_checker: LoginChecker,
    pub local_only: LocalOnly,
    pub draining: Cell<bool>,
    pub sampling: Sampling,
    commands: RefCell<Rc<Commands>>,
    learnt_at: Mutex<Option<Instant>>,
}

impl Worker {
    pub fn new(
        config: Arc<Config>,
        context: &Context,
        handshakes: Arc<HandshakeCache>,
    ) -> Rc<Self> {
        let (cache, topology, feed) =
            (context.cache.clone(), context.topology.clone(), context.feed.clone());
        let redis = Client::new(topology.clone());
        let worker_cache = WorkerCache::new(&cache, &redis);
        let (pool, script_pool, connect_order, draining, commands, learnt_at) = Default::default();
        let (announcer, login_checker) =
            (Announcer::new(&cache, &redis), LoginChecker::new(topology.clone(), handshakes));
        Rc::new(Self {
            config,
            feed,
            sampling: Sampling::default(),
            cache,
            topology,
            worker_cache,
            announcer,
            probe_waiter: ProbeWaiter::default(),
            local_only: LocalOnly::new(&redis),
            redis,
            pool,
            script_pool,
            connect_order,
            login_checker,
            draining,
            commands,
            learnt_at,
        })
    }

    /// Drops what this process remembers of a key that a client has set, and tells the fleet if the feed would not.
    #[inline]
    pub fn note_written(&self, route: &Arc<Route>, key: &[u8]) {
        self.cache.forget_written(route, key);
        if Announcer::must_announce_writes(route) {
            self.announcer
                .tell(&[RoutedKey { route: route.clone(), key: key.to_vec().into() }], &[]);
        }
    }

    #[inline]
    pub fn commands(&self) -> Rc<Commands> {
        self.commands.borrow().clone()
    }

    /// Asks Redis for its commands, as snowshed or else as the client, unless it just has.
    pub async fn learn_commands(&self, client: &Profile) -> Result<(), Failure> {
        let mut learnt_at = self.learnt_at.lock().await;
        if learnt_at.is_some_and(|at| at.elapsed() < RELEARN_AFTER) {
            return Ok(());
        }
        let as_client =
            self.redis.with_profile(Profile { protocol: Protocol::Resp2, ..client.clone() });
        for redis in [&self.redis, &as_client] {
            match redis.raw(None, Request::new(&["COMMAND"])).await {
                Ok(reply) if reply.starts_with(b"*") => {
                    *self.commands.borrow_mut() =
                        Rc::new(Commands::parse(&crate::resp::Value::decode(&reply)));
                    break;
                }
                Ok(reply) if crate::redis::is_unavailable(&reply) => {
                    return Err(Failure::Error(crate::resp::error_text(&reply).into()));
                }
                Err(failure) if failure.is_outage() => return Err(failure),
                _ => {}
            }
        }
        if self.commands().is_empty() {
            tracing::warn!(
                "Redis refuses COMMAND, so each client needs a connection of its own; allow +command for snowshed's user"
            );
        }
        *learnt_at = Some(Instant::now());
        Ok(())
    }
}
