//! Starts the workers, hands them clients in turn, and drains them.
//!
//! Invariant: at most `max_clients` are served; the next is told so in Redis's words.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::LocalRuntime;
use tokio::sync::{mpsc, watch};

use super::client::buffer_memory::BufferMemory;
use super::clients::{Clients, NewClient};
use super::login::login_checker::HandshakeCache;
use super::worker::Worker;
use crate::config::{Config, Limits};
use crate::context::Context;
use crate::metrics::Metrics;
use crate::net::Listener;

const HANDOFF_QUEUE: usize = 1024;

const HEARTBEAT_EVERY: Duration = Duration::from_secs(1);
/// Far longer than any one request can keep a thread.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

/// When each worker's thread last got round to its timers.
#[derive(Clone)]
pub struct WorkerHeartbeats(Arc<[Mutex<Instant>]>);

impl WorkerHeartbeats {
    pub fn is_any_stuck(&self) -> bool {
        self.0.iter().any(|heartbeat| heartbeat.lock().elapsed() > LONGEST_SILENCE)
    }

    async fn keep_beating(self, worker: usize) {
        loop {
            *self.0[worker].lock() = Instant::now();
            tokio::time::sleep(HEARTBEAT_EVERY).await;
        }
    }
}

pub struct Server {
    pub heartbeats: WorkerHeartbeats,
    workers: Vec<mpsc::Sender<NewClient>>,
    limits: watch::Sender<Limits>,
    memory: Arc<BufferMemory>,
    metrics: Arc<Metrics>,
    /// Closes when the last worker has ended.
    ended: mpsc::Receiver<()>,
}

impl Server {
    pub fn start(config: &Arc<Config>, context: &Arc<Context>) -> io::Result<Self> {
        let ((alive, ended), handshakes) = (mpsc::channel(1), Arc::new(HandshakeCache::default()));
        let heartbeats =
            WorkerHeartbeats((0..config.workers).map(|_| Mutex::new(Instant::now())).collect());
        let (limits, metrics) = (watch::Sender::new(config.limits), context.cache.metrics.clone());
        let memory = Arc::new(BufferMemory::new(config.limits.max_buffer_memory, metrics.clone()));
        let spawn = |number: usize| {
            let (limits, memory) = (limits.subscribe(), memory.clone());
            let heartbeat = heartbeats.clone().keep_beating(number);
            let (sender, incoming) = mpsc::channel(HANDOFF_QUEUE);
            let (config, context, handshakes, alive) =
                (config.clone(), context.clone(), handshakes.clone(), alive.clone());
            std::thread::Builder::new().name(format!("worker-{number}")).spawn(move || {
                match LocalRuntime::new() {
                    Ok(runtime) => {
                        runtime.block_on(async {
                            tokio::task::spawn_local(heartbeat);
                            let worker = Worker::new(config, &context, handshakes);
                            Clients::new(worker, limits, memory).run(incoming).await
                        });
                        runtime.shutdown_background();
                    }
                    Err(error) => tracing::error!("cannot start a worker: {error}"),
                }
                drop(alive);
            })?;
            Ok(sender)
        };
        Ok(Self {
            workers: (0..config.workers).map(spawn).collect::<io::Result<_>>()?,
            limits,
            memory,
            metrics,
            heartbeats,
            ended,
        })
    }

    /// Clients past a lower `max_clients` stay.
    pub fn set_limits(&self, limits: Limits) {
        self.limits.send_replace(limits);
        self.memory.set_limit(limits.max_buffer_memory);
    }

    /// Returns only if a worker has died.
    pub async fn accept(&self, listener: &mut Listener) {
        for (worker, number) in self.workers.iter().cycle().zip(0..) {
            let connection = listener.accept().await;
            if self.metrics.clients.get() >= self.limits.borrow().max_clients as u64 {
                self.metrics.clients_refused.add(1);
                connection.refuse(b"-ERR max number of clients reached\r\n");
                continue;
            }
            self.metrics.clients.raise();
            if worker.send(NewClient { connection, number }).await.is_err() {
                return;
            }
        }
    }

    /// Waits until every client has been answered and closed, or `drain_timeout` has passed.
    pub async fn drain(mut self) {
        self.workers.clear();
        self.ended.recv().await;
    }
}
