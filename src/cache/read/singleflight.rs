//! One load at a time for each key in this process, however many clients wait for it.
//!
//! Invariant: a load belongs to no client, so it ends even if all who wanted it have left. A
//! change does not start a second, or a row that keeps changing would take every connection.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use dashmap::{DashMap, Entry};
use tokio::sync::SetOnce;

use crate::cache::load::scheduler::Refusal;
use crate::config::RouteId;

const MAX_LOADS: usize = 32_768;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct LoadKey {
    pub route: RouteId,
    pub key: Bytes,
    /// A load that does not fill takes no lease, and never answers from Redis.
    pub fills: bool,
}

pub struct Singleflight<T> {
    running: DashMap<LoadKey, Arc<SetOnce<T>>, foldhash::fast::RandomState>,
    count: AtomicUsize,
}

impl<T> Default for Singleflight<T> {
    fn default() -> Self {
        Self { running: DashMap::default(), count: AtomicUsize::new(0) }
    }
}

impl<T: From<Refusal> + 'static> Singleflight<T> {
    /// The load of `key` that is running. If there is none, `start` makes one on this thread.
    pub fn join<F>(
        self: &Arc<Self>,
        key: &LoadKey,
        start: impl FnOnce() -> F + 'static,
    ) -> Arc<SetOnce<T>>
    where
        F: Future<Output = T> + 'static,
    {
        let load = match self.running.entry(key.clone()) {
            Entry::Occupied(entry) => return entry.get().clone(),
            Entry::Vacant(_) if self.count.load(SeqCst) >= MAX_LOADS => {
                let refusal = Refusal::Shed("too many keys are being loaded".into());
                return Arc::new(SetOnce::from(T::from(refusal)));
            }
            Entry::Vacant(entry) => entry.insert(Arc::default()).clone(),
        };
        self.count.fetch_add(1, SeqCst);
        let (this, key, own) = (self.clone(), key.clone(), load.clone());
        tokio::task::spawn_local(async move {
            let result = start().await;
            this.running.remove(&key);
            this.count.fetch_sub(1, SeqCst);
            own.set(result).ok();
        });
        load
    }
}
