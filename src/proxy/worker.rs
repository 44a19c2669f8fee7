//! One thread's clients, and what they share. Invariant: a client and its connections to Redis
//! stay on one thread, so the path of a hit takes no lock.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, Notify, mpsc};

use super::doorman::{Doorman, Precedents};
use super::replies::Replies;
use super::server::Arrival;
use super::session::Session;
use crate::cache::{Cache, Reader};
use crate::config::Config;
use crate::feed::{Announcer, Feed};
use crate::redis::{Client, Commands, Failure, Line, Pool, Profile, Topology};
use crate::resp::{Protocol, Request};

/// An unknown command may be a new module's, so it prompts another look, this often at most.
const RELEARN_AFTER: Duration = Duration::from_secs(60);

pub struct Worker {
    pub config: Arc<Config>,
    pub feed: Arc<Feed>,
    pub cache: Arc<Cache>,
    pub topology: Arc<Topology>,
    pub reader: Rc<Reader>,
    pub announcer: Rc<Announcer>,
    /// For snowshed's own commands.
    pub redis: Client,
    /// For the clients' commands.
    pub pool: Rc<Pool>,
    pub script_pool: Pool,
    /// The clients' own connections that are being opened.
    pub line: Line,
    pub doorman: Doorman,
    pub draining: Cell<bool>,
    commands: RefCell<Rc<Commands>>,
    learnt_at: Mutex<Option<Instant>>,
    clients: RefCell<HashMap<u64, Rc<Replies>>>,
    departure: Notify,
}

impl Worker {
    pub fn new(config: Arc<Config>, feed: Arc<Feed>, precedents: Arc<Precedents>) -> Rc<Self> {
        let (cache, topology) = (feed.cache.clone(), feed.topology.clone());
        let redis = Client::new(topology.clone());
        let reader = Reader::new(cache.clone(), &redis);
        let (pool, script_pool, line, draining, commands, learnt_at, clients, departure) =
            Default::default();
        let (announcer, doorman) =
            (Announcer::new(&reader, &redis), Doorman::new(topology.clone(), precedents));
        Rc::new(Self {
            config,
            feed,
            cache,
            topology,
            reader,
            announcer,
            redis,
            pool,
            script_pool,
            line,
            doorman,
            draining,
            commands,
            learnt_at,
            clients,
            departure,
        })
    }

    pub async fn run(self: Rc<Self>, mut arrivals: mpsc::Receiver<Arrival>) {
        let mut number = 0;
        while let Some(arrival) = arrivals.recv().await {
            number += 1;
            self.admit(number, arrival);
        }
        self.draining.set(true);
        self.clients.borrow().values().for_each(|replies| replies.wake());
        let emptied = async {
            while !self.clients.borrow().is_empty() {
                self.departure.notified().await;
            }
        };
        if tokio::time::timeout(self.config.drain_timeout, emptied).await.is_err() {
            tracing::warn!(
                "closing {} clients that were still busy after drain_timeout",
                self.clients.borrow().len()
            );
        }
    }

    fn admit(self: &Rc<Self>, number: u64, Arrival { connection, seat }: Arrival) {
        let Ok((reader, writer)) = connection.split() else { return };
        let replies = Replies::new(writer, self.config.limits, self.cache.metrics.clone());
        self.clients.borrow_mut().insert(number, replies.clone());
        self.cache.metrics.clients.raise();
        let (worker, mut session) =
            (self.clone(), Box::new(Session::new(self.clone(), reader, replies)));
        tokio::task::spawn_local(async move {
            session.run().await;
            worker.clients.borrow_mut().remove(&number);
            worker.cache.metrics.clients.lower();
            worker.departure.notify_one();
            drop(seat);
        });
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
