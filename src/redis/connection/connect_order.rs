//! Starts new connections in the order that they were opened. Redis answers handshakes that arrive
//! together in reverse, and so would put the last client to block at the head of a queue.
//!
//! Invariant: a connection that is slow to open holds up the next for `TIMEOUT` at most.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::oneshot;

const TIMEOUT: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct ConnectOrder {
    last: Cell<Option<oneshot::Receiver<()>>>,
}

/// Dropping it lets the next go.
pub struct Turn {
    ahead: Option<oneshot::Receiver<()>>,
    place: oneshot::Sender<()>,
}

impl ConnectOrder {
    pub fn join(&self) -> Turn {
        let (place, leaving) = oneshot::channel();
        Turn { ahead: self.last.replace(Some(leaving)), place }
    }
}

impl Turn {
    pub async fn wait(self) {
        if let Some(ahead) = self.ahead {
            tokio::time::timeout(TIMEOUT, ahead).await.ok();
        }
        drop(self.place);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_turn_comes_when_the_one_ahead_is_done_or_has_taken_too_long() {
        let connect_order = ConnectOrder::default();
        let [first, second, _stuck, last] = [(); 4].map(|()| connect_order.join());
        let mut second = pin!(second.wait());
        assert_eq!((&mut second).now_or_never(), None);
        assert_eq!(first.wait().now_or_never(), Some(()));
        assert_eq!(second.now_or_never(), Some(()));
        last.wait().await;
    }
}
