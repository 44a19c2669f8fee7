//! Gathers the routes that need a scan at about the same time, so that they share one.
//!
//! Invariant: a route is answered only by a scan that began after it asked.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::cache::{KeyIndex, Route};
use crate::redis::Failure;

/// A scan begins when no route has asked for this long.
const QUIET: Duration = Duration::from_millis(30);
const LONGEST_GATHERING: Duration = Duration::from_millis(500);
const MOST_WAITING: usize = 4096;

type Order = (Arc<Route>, oneshot::Sender<Result<(), Failure>>);

pub struct SharedScan {
    orders: mpsc::Sender<Order>,
    task: JoinHandle<()>,
}

impl SharedScan {
    pub fn new(index: Rc<KeyIndex>) -> Self {
        let (orders, waiting) = mpsc::channel(MOST_WAITING);
        Self { orders, task: tokio::task::spawn_local(keep_scanning(index, waiting)) }
    }

    pub async fn purge(&self, route: &Arc<Route>) -> Result<(), Failure> {
        let (answer, outcome) = oneshot::channel();
        self.orders.send((route.clone(), answer)).await.ok();
        outcome.await.unwrap_or_else(|_| Err(Failure::Lost("the scan was given up".into())))
    }
}

impl Drop for SharedScan {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn keep_scanning(index: Rc<KeyIndex>, mut waiting: mpsc::Receiver<Order>) {
    loop {
        let first = tokio::select! {
            first = waiting.recv() => first,
            () = index.keep_up() => waiting.recv().await,
        };
        let Some(first) = first else { return };
        let (mut orders, began) = (vec![first], Instant::now());
        while began.elapsed() < LONGEST_GATHERING
            && let Ok(Some(order)) = timeout(QUIET, waiting.recv()).await
        {
            orders.push(order);
        }
        orders.retain(|(_, answer)| !answer.is_closed());
        let routes: Vec<_> = orders.iter().map(|(route, _)| route.clone()).collect();
        let outcome = index.purge_by_scan(&routes).await;
        orders.into_iter().for_each(|(_, answer)| drop(answer.send(outcome.clone())));
    }
}
