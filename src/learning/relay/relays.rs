//! Accepts an application's connections, and gives each one of its own to the real server.
//!
//! Invariant: the application logs in as itself. A client on another machine gains nothing from what the
//! servers allow to this one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::postgres_tap::PostgresTap;
use super::pump::pump;
use super::redis_tap::RedisTap;
use crate::learning::watching::timeline::ConnectionId;
use crate::learning::watching::watcher::Watcher;
use crate::net::{Accepted, Listener};
use crate::postgres::{Database, pass_login_on};
use crate::proxy::{LocalOnly, LoginChecker};
use crate::redis::{Client, Commands};

/// To each server. Any more wait to be accepted.
const MOST_CONNECTIONS: usize = 1000;
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Relays {
    pub watcher: Rc<RefCell<Watcher>>,
    redis: Client,
    commands: Rc<Commands>,
    local_only: (LocalOnly, LoginChecker),
    database: Arc<Database>,
    held_by_taps: Cell<usize>,
    last_id: Cell<ConnectionId>,
}

impl Relays {
    pub async fn new(
        watcher: Watcher,
        redis: &Client,
        database: Arc<Database>,
    ) -> Result<Rc<Self>> {
        let commands = Commands::parse(&redis.call(&[b"COMMAND"]).await?);
        if commands.is_empty() {
            bail!("Redis lists no commands; allow COMMAND for the user in --redis");
        }
        Ok(Rc::new(Self {
            watcher: Rc::new(RefCell::new(watcher)),
            redis: redis.clone(),
            commands: Rc::new(commands),
            local_only: (
                LocalOnly::new(redis),
                LoginChecker::new(redis.topology.clone(), Arc::default()),
            ),
            database,
            held_by_taps: Cell::new(0),
            last_id: Cell::new(0),
        }))
    }

    /// It never returns.
    pub async fn serve(self: &Rc<Self>, redis: Listener, postgres: Listener) {
        tokio::join!(
            self.accept(redis, "Redis", Self::relay_to_redis),
            self.accept(postgres, "Postgres", Self::relay_to_postgres)
        );
    }

    async fn accept<F>(
        self: &Rc<Self>,
        mut listener: Listener,
        server: &'static str,
        relay: fn(Rc<Self>, ConnectionId, Accepted) -> F,
    ) where
        F: Future<Output = Result<bool>> + 'static,
    {
        let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            let (accepted, this) = (listener.accept().await, self.clone());
            self.last_id.update(|it| it.wrapping_add(1));
            let relaying = relay(self.clone(), self.last_id.get(), accepted);
            tokio::task::spawn_local(async move {
                match relaying.await {
                    Ok(heard_all) => {
                        this.watcher.borrow_mut().counts.unwatched += u64::from(!heard_all)
                    }
                    Err(error) => {
                        tracing::warn!("a connection was not passed on to {server}: {error:#}")
                    }
                }
                drop(place);
            });
        }
    }

    async fn relay_to_redis(self: Rc<Self>, id: ConnectionId, client: Accepted) -> Result<bool> {
        let is_from_elsewhere = !client.is_from_this_machine();
        if is_from_elsewhere
            && let Some(refusal) = self.local_only.0.refusal(&self.local_only.1).await
        {
            client.refuse(&refusal);
            return Ok(true);
        }
        let map = self.redis.topology.map();
        let server = timeout(LOGIN_TIMEOUT, map.node(None)?.dial()).await??;
        let tap = RedisTap::new(id, self.watcher.clone(), self.commands.clone(), is_from_elsewhere);
        Ok(pump(client.into_stream()?, server, tap, &self.held_by_taps).await)
    }

    async fn relay_to_postgres(self: Rc<Self>, id: ConnectionId, client: Accepted) -> Result<bool> {
        let (needs_password, mut client) = (!client.is_from_this_machine(), client.into_stream()?);
        let Some(server) =
            timeout(LOGIN_TIMEOUT, pass_login_on(&mut client, &self.database, needs_password))
                .await??
        else {
            return Ok(true);
        };
        Ok(pump(client, server, PostgresTap::new(id, self.watcher.clone()), &self.held_by_taps)
            .await)
    }
}
