//! Fills, loads and heartbeats in a set order. Invariant: each test forces an interleaving that
//! seeds reach too rarely, or in which a second guard usually hides the loss of the first.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use snowshed::cache::{
    ChangeStep, Claim, Coverage, Effect, FillAction, FillEvent, FillGuard, FillPolicy, Invalidator,
    Lease, LocalValue, MissKind, RoutedKey, Settled, Write, count_miss,
};
use snowshed::feed::{EntryId, Follower, FollowerEvent, Head, Heartbeat, Page, StreamEntry};
use tokio::time::sleep;

use crate::habits::Unlimited;
use crate::run::{in_virtual_time, join_feed};
use crate::sidecar::Sidecar;
use crate::world::{Settings, World};

const SETTLED: Duration = Duration::from_secs(70);

/// A sidecar, and one key of its strict client-loaded route.
struct Member {
    sidecar: Rc<Sidecar>,
    invalidator: Invalidator,
    routed: RoutedKey,
}

/// Two members whose feed has been live for this long.
fn with_fleet(age: Duration, script: impl AsyncFnOnce(&Member, &Member)) {
    let settings = Settings::of(
        "[postgres]\nurl = 'postgres://app@127.0.0.1/shop'\nchanges = 'logical'
        [[route]]\nkey = 'built:{id}'\nloader = 'client'\ntable = 't'\nconsistency = 'strict'",
    );
    in_virtual_time(0, async {
        let world = Rc::new(World::calm(&settings));
        let [one, other] = [(); 2].map(|()| {
            let sidecar = Sidecar::new(&world);
            let route = sidecar.routes().next().unwrap().clone();
            let invalidator = sidecar.invalidator(Rc::new(Unlimited(sidecar.clone())));
            Member {
                routed: RoutedKey { key: settings.key(&route, 0).clone(), route },
                sidecar,
                invalidator,
            }
        });
        for member in [&one, &other] {
            join_feed(&member.sidecar, Rc::default()).await;
        }
        sleep(age).await;
        assert_eq!(one.routed.route.coverage(), Coverage::Live);
        script(&one, &other).await;
    });
}

impl Member {
    async fn miss(&self) {
        count_miss(&self.invalidator, &self.routed, MissKind::Untrusted).await;
    }

    /// As the leader, and then as a follower.
    async fn change(&self) {
        self.invalidator.records.change(&self.routed, ChangeStep::DeleteKey).await.unwrap();
        self.sidecar.cache.forget(&self.routed.route, &self.routed.key, self.sidecar.now());
    }

    /// Gives whether the value has stayed.
    async fn fill(&self) -> bool {
        let words = vec![
            "SET".into(),
            self.routed.key.clone(),
            "old".into(),
            "PX".into(),
            "3600000".into(),
        ];
        let guard = FillGuard::new(&self.sidecar.cache, &self.invalidator);
        guard.store(&self.routed, &[Write { effect: Effect::Set, words }], false).await.unwrap();
        self.sidecar.world.redis.borrow().values.get(&self.routed.key, self.sidecar.now()).is_some()
    }
}

#[test]
fn a_fill_stays_if_nothing_has_changed_since_its_miss() {
    with_fleet(SETTLED, async |one, _| {
        one.change().await;
        one.miss().await;
        assert!(one.fill().await);
    });
}

#[test]
fn a_later_miss_does_not_vouch_for_a_build_from_before_the_change() {
    for loses_record in [false, true] {
        with_fleet(SETTLED, async |one, other| {
            one.miss().await;
            one.change().await;
            one.sidecar.world.redis.borrow_mut().records.0.retain(|_, _| !loses_record);
            other.miss().await;
            assert!(!one.fill().await);
        });
    }
}

#[test]
fn a_record_from_before_the_miss_does_not_vouch_for_it() {
    with_fleet(SETTLED, async |one, other| {
        let redis = &one.sidecar.world.redis;
        other.miss().await;
        let snapshot = redis.borrow().records.0.clone();
        sleep(Duration::from_millis(5)).await;
        one.miss().await;
        one.change().await;
        redis.borrow_mut().records.0 = snapshot;
        one.sidecar.topology.begin_era();
        assert!(!one.fill().await);
    });
}

#[test]
fn a_write_with_no_miss_is_dropped_after_redis_has_forgotten_the_change() {
    with_fleet(SETTLED, async |one, _| {
        one.change().await;
        sleep(Duration::from_secs(10)).await;
        assert!(!one.fill().await);
    });
}

#[test]
fn a_write_with_no_miss_is_dropped_after_a_purge() {
    with_fleet(Duration::from_secs(10), async |one, _| assert!(!one.fill().await));
}

#[test]
fn a_position_does_not_vouch_for_a_route_that_is_not_live() {
    with_fleet(SETTLED, async |Member { sidecar, routed, .. }, _| {
        assert!(sidecar.feed.vouched_era(&routed.route).is_some());
        routed.route.set_coverage(Coverage::Uncovered);
        assert_eq!(sidecar.feed.vouched_era(&routed.route), None);
    });
}

#[test]
fn a_load_that_a_change_overtakes_is_neither_remembered_nor_taken_for_recent() {
    with_fleet(SETTLED, async |Member { sidecar, routed: RoutedKey { route, key }, .. }, _| {
        let (local, began) = (&sidecar.cache.local, sidecar.now());
        let (later, life) = (began + Duration::from_millis(9), Duration::from_secs(1));
        let reservation = local.reserve(route, key, began);
        local.forget(route, key);
        local.store(route, key, reservation, LocalValue::Absent, life, began);
        assert!(local.get(route, key).is_none());

        let mut policy = FillPolicy::new(route.clone(), key.clone(), local, life, began);
        let lease = Lease { token: "t".into(), digest: Bytes::new() };
        policy.handle(FillEvent::Claimed(Some(Claim::Granted(lease))), local, began);
        policy.handle(FillEvent::Loaded(Ok(Some("old".into()))), local, later);
        let refused = policy.handle(FillEvent::Settled(Some(Settled::Refused)), local, later);
        assert!(matches!(refused, FillAction::Finish(result) if result.as_of == began));
    });
}

#[test]
fn trust_takes_two_heartbeats_from_after_the_doubt() {
    in_virtual_time(0, async {
        let sidecar = Sidecar::new(&Rc::new(World::calm(&Settings::new())));
        let (feed, mut follower, now) =
            (&sidecar.feed, Follower::new(Some(EntryId(0, 0))), Instant::now());
        follower.handle(FollowerEvent::Restart, feed, now);
        follower.handle(FollowerEvent::Tail(EntryId(2, 0)), feed, now);
        let is_trusted_after = |n: u64| {
            let head =
                Head { position: Some(n), beat: Some(Heartbeat::default()), ..Head::default() };
            let entry = StreamEntry {
                id: EntryId(n, 0),
                previous: Some(EntryId(n - 1, 0)),
                head,
                keys: Vec::new(),
            };
            follower.handle(
                FollowerEvent::Page(Page { entries: vec![entry], is_last: true }),
                feed,
                now,
            );
            feed.strict_reads.holds_in(sidecar.topology.era())
        };
        assert_eq!([1, 2, 3, 4].map(is_trusted_after), [false, false, false, true]);
    });
}
