//! A replica that falls behind, at times for longer than `build_timeout`.
//!
//! Invariant: it only ever shows a state that the primary has had, and never goes back.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use crate::clock::milliseconds;
use crate::postgres_model::{ROWS, Row};
use crate::world::{BUILD_TIMEOUT, World, pick};

pub const NAME: &str = "replica";

#[derive(Default)]
pub struct ReplicaModel {
    pub replayed: u64,
    pub rows: [Row; ROWS],
}

pub async fn keep_replaying(world: Rc<World>) {
    let Some(replica) = &world.replica else { return };
    let (mut received, mut paused_until) = (VecDeque::new(), world.clock.now());
    loop {
        tokio::time::sleep(milliseconds(1..10)).await;
        let (postgres, now) = (world.postgres.borrow(), world.clock.now());
        // Only then do the rows show all of the log.
        received
            .extend(postgres.invisible.is_empty().then(|| (postgres.position(), postgres.rows)));
        if now < paused_until {
            continue;
        }
        if let Some((replayed, rows)) = received.drain(..received.len().min(50)).next_back() {
            replica.replace(ReplicaModel { replayed, rows });
        }
        if !world.is_calm.get() && fastrand::u8(..100) == 0 {
            paused_until = now + pick([Duration::from_millis(300), BUILD_TIMEOUT * 2]);
        }
    }
}
