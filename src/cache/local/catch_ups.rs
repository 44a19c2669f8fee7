//! Lets any thread learn when Redis's reports have covered every write before some moment.
//!
//! Invariant: a catch-up counts only for those who asked before it began.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

#[derive(Default)]
pub struct CatchUps {
    begun: AtomicU64,
    ended: AtomicU64,
    wanted: Notify,
}

#[derive(Clone, Copy)]
pub struct CatchUp(u64);

impl CatchUps {
    pub fn ask(&self) -> CatchUp {
        let next = CatchUp(self.begun.load(SeqCst) + 1);
        self.wanted.notify_one();
        next
    }

    pub fn has_ended(&self, CatchUp(number): CatchUp) -> bool {
        self.ended.load(SeqCst) >= number
    }

    /// Makes one for each request, and one at once for any that an earlier caller left unfinished.
    pub async fn serve<E>(&self, catch_up: impl AsyncFn() -> Result<(), E>) -> Result<(), E> {
        loop {
            let number = self.begun.fetch_add(1, SeqCst) + 1;
            catch_up().await?;
            self.ended.store(number, SeqCst);
            self.wanted.notified().await;
        }
    }
}
