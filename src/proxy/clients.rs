//! One thread's clients. Invariant: each is answered and closed before the thread ends, unless
//! `drain_timeout` passes first.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc};

use super::session::Session;
use super::worker::Worker;
use crate::net::Accepted;
use crate::proxy::client::replies::Replies;

pub struct NewClient {
    pub connection: Accepted,
    pub permit: OwnedSemaphorePermit,
}

pub struct Clients {
    worker: Rc<Worker>,
    clients: RefCell<HashMap<u64, Rc<Replies>>>,
    departure: Notify,
}

impl Clients {
    pub fn new(worker: Rc<Worker>) -> Rc<Self> {
        Rc::new(Self { worker, clients: RefCell::default(), departure: Notify::new() })
    }

    pub async fn run(self: Rc<Self>, mut incoming: mpsc::Receiver<NewClient>) {
        let mut number = 0;
        while let Some(client) = incoming.recv().await {
            number += 1;
            self.admit(number, client);
        }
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

    fn admit(self: &Rc<Self>, number: u64, NewClient { connection, permit }: NewClient) {
        let Ok((reader, writer)) = connection.split() else { return };
        let replies =
            Replies::new(writer, self.worker.config.limits, self.worker.cache.metrics.clone());
        self.clients.borrow_mut().insert(number, replies.clone());
        self.worker.cache.metrics.clients.raise();
        let (this, mut session) =
            (self.clone(), Box::new(Session::new(self.worker.clone(), reader, replies)));
        tokio::task::spawn_local(async move {
            session.run().await;
            this.clients.borrow_mut().remove(&number);
            this.worker.cache.metrics.clients.lower();
            this.departure.notify_one();
            drop(permit);
        });
    }
}
