//! What all clients' buffers hold together, on every worker.
//!
//! Invariant: past `max_buffer_memory`, the clients that hold most are closed until the rest fit.
//! One request or reply of the client that holds most does not count, so any size gets through.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::metrics::Metrics;

/// A client is counted in whole steps, so that one with small requests takes no lock.
const STEP: usize = 16 * 1024;

pub struct BufferMemory {
    holders: Mutex<Holders>,
    metrics: Arc<Metrics>,
}

#[derive(Default)]
struct Holders {
    limit: usize,
    total: usize,
    /// By bytes and client, each with its largest request or reply, and the way to its worker.
    by_size: BTreeMap<(usize, u64), (usize, mpsc::UnboundedSender<u64>)>,
    /// Those that have been chosen, and no longer count.
    closing: BTreeSet<u64>,
}

/// One client's part.
pub struct BufferShare {
    memory: Arc<BufferMemory>,
    client: u64,
    /// Takes the clients to close. Each is sent once, so it holds no more than there are.
    worker: mpsc::UnboundedSender<u64>,
    input: Cell<usize>,
    output: Cell<usize>,
    /// The reply that is being written, or the requests that await theirs.
    largest_output: Cell<usize>,
    /// A transaction that is kept here until its `EXEC`.
    queued: Cell<usize>,
    /// The loaded parts of replies that are not yet whole, in steps and exactly.
    gathered: Cell<usize>,
    gathered_bytes: Cell<usize>,
}

impl BufferMemory {
    pub fn new(limit: usize, metrics: Arc<Metrics>) -> Self {
        Self { holders: Mutex::new(Holders { limit, ..Holders::default() }), metrics }
    }

    pub fn set_limit(&self, limit: usize) {
        let mut holders = self.holders.lock();
        holders.limit = limit;
        self.enforce(&mut holders);
    }

    fn enforce(&self, holders: &mut Holders) {
        let spared = |holders: &Holders| holders.by_size.last_key_value().map_or(0, |(_, it)| it.0);
        while holders.total > holders.limit + spared(holders)
            && let Some(((bytes, client), (_, worker))) = holders.by_size.pop_last()
        {
            holders.total -= bytes;
            holders.closing.insert(client);
            worker.send(client).ok();
            self.metrics.clients_dropped.add(1);
            tracing::warn!(
                bytes,
                "dropped the client that held most, as all together passed max_buffer_memory"
            );
        }
        self.metrics.buffer_bytes.set(holders.total);
    }
}

impl BufferShare {
    pub fn new(
        memory: &Arc<BufferMemory>,
        client: u64,
        worker: &mpsc::UnboundedSender<u64>,
    ) -> Self {
        let (input, output, largest_output, queued, gathered, gathered_bytes) = Default::default();
        let (memory, worker) = (memory.clone(), worker.clone());
        Self {
            memory,
            client,
            worker,
            input,
            output,
            largest_output,
            queued,
            gathered,
            gathered_bytes,
        }
    }

    #[inline]
    pub fn set_input(&self, bytes: usize) {
        self.set(&self.input, bytes);
    }

    #[inline]
    pub fn set_queued(&self, bytes: usize) {
        self.set(&self.queued, bytes);
    }

    /// False if the client is to be closed.
    pub fn add_gathered(&self, bytes: usize) -> bool {
        self.gathered_bytes.update(|total| total + bytes);
        self.set(&self.gathered, self.gathered_bytes.get())
    }

    pub fn remove_gathered(&self, bytes: usize) {
        self.gathered_bytes.update(|total| total - bytes);
        self.set(&self.gathered, self.gathered_bytes.get());
    }

    /// False if the client is to be closed.
    #[inline]
    pub fn set_output(&self, bytes: usize, largest: usize) -> bool {
        self.largest_output.set(largest);
        self.set(&self.output, bytes)
    }

    #[inline]
    fn set(&self, part: &Cell<usize>, bytes: usize) -> bool {
        let bytes = bytes / STEP * STEP;
        part.get() == bytes || self.recount(part, bytes)
    }

    #[cold]
    fn recount(&self, part: &Cell<usize>, bytes: usize) -> bool {
        let held =
            || self.input.get() + self.output.get() + self.queued.get() + self.gathered.get();
        let (before, mut holders) = (held(), self.memory.holders.lock());
        part.set(bytes);
        if !holders.closing.contains(&self.client) {
            holders.by_size.remove(&(before, self.client));
            if held() > 0 {
                let largest = self.input.get().max(self.largest_output.get());
                holders.by_size.insert((held(), self.client), (largest, self.worker.clone()));
            }
            holders.total = holders.total - before + held();
            self.memory.enforce(&mut holders);
        }
        !holders.closing.contains(&self.client)
    }
}

impl Drop for BufferShare {
    fn drop(&mut self) {
        self.set_input(0);
        self.set_output(0, 0);
        self.set_queued(0);
        self.set(&self.gathered, 0);
        self.memory.holders.lock().closing.remove(&self.client);
    }
}
