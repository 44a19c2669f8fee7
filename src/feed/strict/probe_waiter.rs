//! Waits at the barrier for all of one worker's reads, so that a probe wakes the thread
//! once and its reads go to Redis in one write.
//!
//! Invariant: a read gets the result of the probe that it joined, and of no other. Its reads time
//! out together, so while the prober is stuck, later ones go to Postgres without waiting.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::SetOnce;

use super::barrier::{BarrierResult, SharedProbe};
use super::strict_reads::StrictReads;
use crate::redis::Recipient;

/// Goes on with a read, and gives whoever must then write its reply out.
type Parked = Box<dyn FnOnce(BarrierResult) -> Rc<dyn Recipient>>;

#[derive(Default)]
pub struct ProbeWaiter {
    /// The last two probes joined: one that is out, and the next.
    joined: RefCell<VecDeque<(SharedProbe, Rc<Waiters>)>>,
}

/// This thread's reads that wait for one probe.
#[derive(Default)]
struct Waiters {
    result: SetOnce<BarrierResult>,
    parked: RefCell<Vec<Parked>>,
}

impl ProbeWaiter {
    /// As `StrictReads::pass`.
    pub async fn pass(&self, strict_reads: &StrictReads) -> BarrierResult {
        let probe = strict_reads.barrier.lock().join();
        *self.join(strict_reads, probe).result.wait().await
    }

    /// The same with no task, for a read that arrived a while ago.
    pub fn park(
        &self,
        strict_reads: &StrictReads,
        arrived_at: Instant,
        go_on: impl FnOnce(BarrierResult) -> Rc<dyn Recipient> + 'static,
    ) {
        let probe = strict_reads.barrier.lock().join_since(arrived_at);
        let waiters = self.join(strict_reads, probe);
        match waiters.result.get() {
            Some(result) => go_on(*result).flush(),
            None => waiters.parked.borrow_mut().push(Box::new(go_on)),
        }
    }

    /// The outcome of a probe that was sent after this time, if one has passed already.
    pub fn passed_since(&self, arrived_at: Instant) -> Option<BarrierResult> {
        let joined = self.joined.borrow();
        let mut results = joined.iter().filter_map(|(_, waiters)| waiters.result.get().copied());
        results.find(|it| it.era.is_some() && it.covers(arrived_at))
    }

    fn join(&self, strict_reads: &StrictReads, probe: SharedProbe) -> Rc<Waiters> {
        let mut joined = self.joined.borrow_mut();
        if let Some((_, waiters)) = joined.iter().find(|(it, _)| Arc::ptr_eq(it, &probe)) {
            return waiters.clone();
        }
        strict_reads.wanted.notify_one();
        let waiters = Rc::new(Waiters::default());
        joined.truncate(1);
        joined.push_front((probe.clone(), waiters.clone()));
        let own = waiters.clone();
        tokio::task::spawn_local(async move {
            let result = StrictReads::result_of(&probe).await;
            own.result.set(result).ok();
            let answered: Vec<_> =
                own.parked.take().into_iter().map(|go_on| go_on(result)).collect();
            answered.iter().for_each(|it| it.flush());
        });
        waiters
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    fn join(waiter: &ProbeWaiter, strict_reads: &StrictReads) -> Rc<Waiters> {
        let probe = strict_reads.barrier.lock().join();
        waiter.join(strict_reads, probe)
    }

    #[tokio::test]
    async fn a_read_that_joins_while_a_probe_is_out_waits_for_the_next() {
        let (reads, waiter) = (StrictReads::default(), ProbeWaiter::default());
        let begin_probe = || reads.barrier.lock().begin_probe(Instant::now()).unwrap();
        let steps = async {
            reads.advance(7, 1, Instant::now());
            let (first, second) = (join(&waiter, &reads), join(&waiter, &reads));
            let probe = begin_probe();
            let late = join(&waiter, &reads);
            reads.barrier.lock().end_probe(probe, Some(7), Instant::now());
            assert_eq!(
                [first.result.wait().await.era, second.result.wait().await.era],
                [Some(1); 2]
            );
            assert!(late.result.get().is_none());
            let probe = begin_probe();
            reads.barrier.lock().end_probe(probe, None, Instant::now());
            assert_eq!(late.result.wait().await.era, None);
        };
        tokio::task::LocalSet::new().run_until(steps).await;
    }

    #[tokio::test(start_paused = true)]
    async fn reads_stop_waiting_for_a_stuck_prober_until_it_sends_their_probe() {
        let (reads, waiter) = (StrictReads::default(), ProbeWaiter::default());
        let steps = async {
            assert_eq!(waiter.pass(&reads).await.era, None);
            assert_eq!(join(&waiter, &reads).result.get().map(|result| result.era), Some(None));
            reads.barrier.lock().begin_probe(Instant::now()).unwrap();
            assert!(join(&waiter, &reads).result.get().is_none());
        };
        tokio::task::LocalSet::new().run_until(steps).await;
    }
}
