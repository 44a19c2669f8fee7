//! Keeps a client that tracks keys from caching a reply of which Redis knows nothing.
//!
//! Invariant: a reply that Redis does not hold under the key that was read is invalidated at once.

use bytes::Bytes;

use super::pending_read::ClientContext;
use crate::cache::RoutedKey;
use crate::proxy::command::TrackingMode;
use crate::resp::{self, Protocol};

pub fn invalidation<K: AsRef<[u8]>>(keys: &[K]) -> Bytes {
    [&b">2\r\n$10\r\ninvalidate\r\n"[..], &resp::command(keys)].concat().into()
}

impl ClientContext {
    #[inline]
    pub fn is_tracking(&self) -> bool {
        self.replies.tracking.get() != TrackingMode::Off
    }

    /// `keys` are those whose parts of `reply` snowshed has made.
    pub fn with_invalidation(&self, reply: Bytes, mut keys: Vec<RoutedKey>) -> Bytes {
        match (self.replies.tracking.get(), self.redis.profile().protocol) {
            _ if keys.is_empty() => {}
            (TrackingMode::Pushed, Protocol::Resp3) => {
                let names: Vec<_> = keys.iter().map(|it| &it.key).collect();
                return [reply, invalidation(&names)].concat().into();
            }
            // Only Redis can reach that connection. It tells of a fill or a delete by itself.
            (TrackingMode::Redirected, _) => {
                keys.retain(|it| !self.in_flight.may_be_watching(&it.key));
                let invalidator = self.worker.worker_cache.invalidator.clone();
                tokio::task::spawn_local(
                    async move { invalidator.touch_missing(&keys).await.ok() },
                );
            }
            _ => {}
        }
        reply
    }
}
