//! Waits at the barrier for all of one worker's strict reads, so that a probe wakes the thread
//! once and its reads go to Redis in one write.
//!
//! Invariant: a read gets the result of the probe that it joined, and of no other. Its reads time
//! out together, so while the prober is stuck, later ones go to Postgres without waiting.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use tokio::sync::SetOnce;

use super::barrier::{BarrierResult, SharedProbe};
use super::strict_reads::StrictReads;

#[derive(Default)]
pub struct ProbeWaiter {
    /// The last probe joined, and where this thread's reads hear of its result.
    latest: RefCell<Option<(SharedProbe, Rc<SetOnce<BarrierResult>>)>>,
}

impl ProbeWaiter {
    /// As `StrictReads::pass`.
    pub async fn pass(&self, strict_reads: &StrictReads) -> BarrierResult {
        *self.join(strict_reads).wait().await
    }

    fn join(&self, strict_reads: &StrictReads) -> Rc<SetOnce<BarrierResult>> {
        let (probe, mut latest) = (strict_reads.barrier.lock().join(), self.latest.borrow_mut());
        if let Some((_, result)) = latest.as_ref().filter(|(it, _)| Arc::ptr_eq(it, &probe)) {
            return result.clone();
        }
        strict_reads.wanted.notify_one();
        let result = Rc::new(SetOnce::new());
        *latest = Some((probe.clone(), result.clone()));
        let own = result.clone();
        tokio::task::spawn_local(async move { own.set(StrictReads::result_of(&probe).await).ok() });
        result
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[tokio::test]
    async fn a_read_that_joins_while_a_probe_is_out_waits_for_the_next() {
        let (reads, waiter) = (StrictReads::default(), ProbeWaiter::default());
        let begin_probe = || reads.barrier.lock().begin_probe(Instant::now()).unwrap();
        let steps = async {
            reads.advance(7, 1, Instant::now());
            let (first, second) = (waiter.join(&reads), waiter.join(&reads));
            let probe = begin_probe();
            let late = waiter.join(&reads);
            reads.barrier.lock().end_probe(probe, Some(7), Instant::now());
            assert_eq!([first.wait().await.era, second.wait().await.era], [Some(1); 2]);
            assert!(late.get().is_none());
            let probe = begin_probe();
            reads.barrier.lock().end_probe(probe, None, Instant::now());
            assert_eq!(late.wait().await.era, None);
        };
        tokio::task::LocalSet::new().run_until(steps).await;
    }

    #[tokio::test(start_paused = true)]
    async fn reads_stop_waiting_for_a_stuck_prober_until_it_sends_their_probe() {
        let (reads, waiter) = (StrictReads::default(), ProbeWaiter::default());
        let steps = async {
            assert_eq!(waiter.pass(&reads).await.era, None);
            assert_eq!(waiter.join(&reads).get().map(|result| result.era), Some(None));
            reads.barrier.lock().begin_probe(Instant::now()).unwrap();
            assert!(waiter.join(&reads).get().is_none());
        };
        tokio::task::LocalSet::new().run_until(steps).await;
    }
}
