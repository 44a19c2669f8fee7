//! A sample of a database's keys, which is fair because `SCAN`'s order is a hash's.
//!
//! Invariant: it asks for a bounded number of small pages, however many keys there are, and leaves
//! Redis idle for most of the time.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;

use super::client::Client;
use super::connection::node::Failure;

/// About how many keys Redis looks at for one page.
const PAGE: usize = 250;
const SHORTEST_REST: Duration = Duration::from_millis(2);

impl Client {
    /// Whether no more than half of these keys are known to have no TTL.
    pub async fn mostly_expire(&self, keys: &[impl AsRef<[u8]>]) -> bool {
        let life = async |key: &[u8]| self.call(&[b"PTTL", key]).await.ok()?.integer();
        let lives = join_all(keys.iter().map(|key| life(key.as_ref()))).await;
        lives.iter().filter(|life| **life == Some(-1)).count() * 2 <= keys.len()
    }

    /// Looks at about `most` keys, shared among the primaries. `visit` gets each page of those that
    /// match `pattern`, and says whether to go on.
    pub async fn sample(
        &self,
        pattern: &[u8],
        most: usize,
        mut visit: impl FnMut(Vec<Bytes>) -> bool,
    ) -> Result<(), Failure> {
        let map = self.topology.map();
        map.node(None)?;
        for node in &map.nodes {
            let mut cursor = Bytes::from_static(b"0");
            for _ in 0..most.div_ceil(PAGE * map.nodes.len()) {
                let began = Instant::now();
                let keys = self.scan_page(node, &mut cursor, pattern, PAGE).await?;
                let took = began.elapsed();
                if !visit(keys) {
                    return Ok(());
                }
                if cursor == "0" {
                    break;
                }
                tokio::time::sleep((took * 3).max(SHORTEST_REST)).await;
            }
        }
        Ok(())
    }
}
