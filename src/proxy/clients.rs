//! One thread's clients. Invariant: each is answered and closed before the thread ends, unless
//! `drain_timeout` passes first.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::{Notify, mpsc, watch};

use super::client::buffer_memory::{BufferMemory, BufferShare};
use super::client::replies::Replies;
use super::session::Session;
use super::worker::Worker;
use crate::config::Limits;
use crate::net::Accepted;

/// It is already counted among the clients.
pub struct NewClient {
    pub connection: Accepted,
    /// No other has it, on any worker.
    pub number: u64,
}

pub struct Clients {
    worker: Rc<Worker>,
    limits: watch::Receiver<Limits>,
    memory: Arc<BufferMemory>,
    clients: RefCell<HashMap<u64, Rc<Replies>>>,
    departure: Notify,
}

impl Clients {
    pub fn new(
        worker: Rc<Worker>,
        limits: watch::Receiver<Limits>,
        memory: Arc<BufferMemory>,
    ) -> Rc<Self> {
        Rc::new(Self {
            worker,
            limits,
            memory,
            clients: RefCell::default(),
            departure: Notify::new(),
        })
    }

    pub async fn run(self: Rc<Self>, mut incoming: mpsc::Receiver<NewClient>) {
        let (closer, to_close) = mpsc::unbounded_channel();
        tokio::task::spawn_local(self.clone().keep_to_limits(to_close));
        while let Some(client) = incoming.recv().await {
            let share = BufferShare::new(&self.memory, client.number, &closer);
            tokio::task::spawn_local(self.clone().serve(client, share));
        }
        // Lets those that have just arrived be listed.
        tokio::task::yield_now().await;
        self.worker.draining.set(true);
        self.clients.borrow().values().for_each(|replies| replies.wake());
        let emptied = async {
            while !self.clients.borrow().is_empty() {
                self.departure.notified().await;
            }
        };
        if tokio::time::timeout(self.worker.config.drain_timeout, emptied).await.is_err() {
            tracing::warn!(
                "closing {} clients that were still busy after drain_timeout",
                self.clients.borrow().len()
            );
        }
    }

    async fn keep_to_limits(self: Rc<Self>, mut to_close: mpsc::UnboundedReceiver<u64>) {
        let mut limits = self.limits.clone();
        loop {
            tokio::select! {
                Some(number) = to_close.recv() => {
                    self.clients.borrow().get(&number).inspect(|replies| replies.abort());
                }
                Ok(()) = limits.changed() => {
                    self.clients.borrow().values().for_each(|it| it.limits.set(*limits.borrow()));
                }
                else => return,
            }
        }
    }

    async fn serve(
        self: Rc<Self>,
        NewClient { connection, number }: NewClient,
        share: BufferShare,
    ) {
        let (metrics, tls) = (&self.worker.cache.metrics, self.worker.config.tls.as_ref());
        let is_from_elsewhere = !connection.is_from_this_machine();
        match Box::pin(connection.split(tls)).await {
            Ok((reader, writer)) => {
                let replies = Replies::new(writer, *self.limits.borrow(), share, metrics.clone());
                self.clients.borrow_mut().insert(number, replies.clone());
                let mut session =
                    Box::new(Session::new(self.worker.clone(), reader, replies, is_from_elsewhere));
                session.run().await;
                self.clients.borrow_mut().remove(&number);
            }
            Err(error) if tls.is_some() => {
                metrics.tls_failures.add(1);
                tracing::debug!("a client's TLS handshake failed: {error}");
            }
            Err(_) => {}
        }
        metrics.clients.lower();
        self.departure.notify_one();
    }
}
