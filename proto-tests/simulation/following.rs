//! The tasks that every sidecar runs for the feed. Invariant: they only carry out what the real
//! `Follower` and `Barrier` decide.

use std::rc::Rc;
use std::time::Duration;

use snowshed::feed::{Follower, FollowerAction, FollowerEvent, LONGEST_BARRIER_WAIT};
use tokio::time::timeout;

use crate::postgres_model::ROWS;
use crate::sidecar::Sidecar;

const RETRY: Duration = Duration::from_millis(50);
const LONGEST_BLOCK: Duration = Duration::from_millis(300);

pub async fn follow(sidecar: Rc<Sidecar>, mut follower: Follower) {
    let (world, mut event) = (&sidecar.world, FollowerEvent::Restart);
    loop {
        let outcome = match follower.handle(event, &sidecar.feed, sidecar.now()) {
            FollowerAction::ReadTail => {
                sidecar.redis(|redis, _| FollowerEvent::Tail(redis.tail())).await
            }
            FollowerAction::ReadAfter(cursor) => {
                if world.redis.borrow().tail() <= cursor {
                    sidecar.wait(timeout(LONGEST_BLOCK, world.appended.notified())).await.ok();
                }
                sidecar.redis(|redis, _| FollowerEvent::Page(redis.read(cursor))).await
            }
        };
        if outcome.is_err() {
            sidecar.sleep(RETRY).await;
        }
        event = outcome.unwrap_or(FollowerEvent::Restart);
    }
}

pub async fn reassess(sidecar: Rc<Sidecar>) {
    loop {
        sidecar.sleep(RETRY * 2).await;
        sidecar.feed.reassess(sidecar.now());
    }
}

pub async fn probe(sidecar: Rc<Sidecar>) {
    let strict_reads = &sidecar.feed.strict_reads;
    loop {
        sidecar.wait(timeout(LONGEST_BARRIER_WAIT / 10, strict_reads.wanted.notified())).await.ok();
        let probe = strict_reads.barrier.lock().begin_probe(sidecar.now());
        if let Some(probe) = probe {
            let position = sidecar.postgres(|postgres| postgres.position()).await;
            strict_reads.barrier.lock().end_probe(probe, Some(position), sidecar.now());
        }
        strict_reads.barrier.lock().release(sidecar.now());
    }
}

pub async fn build_filters(sidecar: Rc<Sidecar>) {
    loop {
        for route in sidecar.routes().filter(|route| route.needs_filter_built(false)) {
            let bloom = route.filter.begin(0, 1e-9);
            let rows = sidecar.postgres(|postgres| postgres.rows).await;
            for row in (0..ROWS).filter(|row| rows[*row].exists) {
                bloom.add(sidecar.world.settings.key(route, row));
            }
            route.filter.finish(true);
        }
        sidecar.sleep(RETRY).await;
    }
}
