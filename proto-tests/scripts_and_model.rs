//! The simulation's model of Redis gives the same answers as the real scripts on a real Redis.

#[path = "simulation/redis_model.rs"]
mod redis_model;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::{join_all, try_join_all};
use redis_model::RedisModel;
use snowshed::cache::{
    Cache, Claim, Effect, FillGuard, Invalidator, Lease, LeaseStore, MissKind, RoutedKey,
    Settlement, Write, count_miss,
};
use snowshed::config::Config;
use snowshed::feed::{
    Appended, Author, ChangeStream, EntryId, Head, Heartbeat, LeaderState, Mark, Marks, Page,
};

use snowshed::redis::{Client, Topology};
use snowshed::resp::Value;

use crate::rig::{Redis, Server};

/// Nothing expires by itself: an expiry is played as a delete.
const LIFE: Duration = Duration::from_secs(600);

fn against_redis(steps: impl AsyncFnOnce(&Arc<Cache>, &Client, &Redis)) {
    let server = Redis::start(&[]);
    let text = format!(
        "[redis]\nurl = '{}'\ntimeout = '60s'\n[[route]]\nkey = 'k:{{id}}'\nloader = 'client'\n\
         [[route]]\nkey = 'b:{{id}}'\nloader = 'client'\ntable = 't'\nconsistency = 'strict'\n\
         hold = '1500s'\nbuild_timeout = '5500s'\n[postgres]\nurl = 'postgres://app@127.0.0.1/shop'",
        server.url()
    );
    let config = Config::parse(None, &text, Default::default()).unwrap();
    let cache = Cache::new(&config, None, Arc::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    fastrand::seed(1);
    tokio::task::LocalSet::new().block_on(&runtime, async {
        steps(&cache, &Client::new(Topology::new(&config.redis, Arc::default())), &server).await
    });
}

#[test]
fn leases_and_fills() {
    against_redis(async |cache, redis, _| {
        let (store, invalidator) = (LeaseStore::new(cache, redis), Invalidator::new(cache, redis));
        let (route, key) = (&cache.routes().iter().next().unwrap().clone(), Bytes::from("k:1"));
        let (routed, now) =
            ([RoutedKey { route: route.clone(), key: key.clone() }], Instant::now());
        let (mut model, mut held, mut fills) = (RedisModel::default(), Vec::<Lease>::new(), 0);
        for step in 0..3000 {
            let token_of =
                |lease: Option<&Lease>| lease.map(|it| it.token.clone()).unwrap_or_default();
            match fastrand::u8(..8) {
                0 | 1 => {
                    let real = store.acquire(route, &key, LIFE).await.unwrap();
                    let token = token_of(if let Claim::Granted(lease) = &real {
                        Some(lease)
                    } else {
                        None
                    });
                    // The mark of an absence lasts 200 ms, which a slow machine may already have
                    // passed.
                    if model.leases.get(&key, now).is_some_and(|it| it == "absent")
                        && real != Claim::Absent
                    {
                        model.leases.0.clear();
                    }
                    assert_eq!(model.acquire(&key, token, LIFE, now), real, "step {step}");
                    held.extend(if let Claim::Granted(lease) = real { Some(lease) } else { None });
                }
                2 => {
                    let window = if fastrand::bool() { LIFE * 2 } else { LIFE / 2 };
                    let real = store.acquire_for_refresh(route, &key, LIFE, window).await;
                    assert_eq!(
                        model.acquire_for_refresh(&key, token_of(real.as_ref()), LIFE, window, now),
                        real,
                        "step {step}"
                    );
                    held.extend(real);
                }
                3..6 if !held.is_empty() => {
                    let lease = held.swap_remove(fastrand::usize(..held.len()));
                    // A refresh replaces only a value that is about to expire.
                    let life = if fastrand::bool() { LIFE } else { Duration::from_secs(5) };
                    let value = Settlement::Value(step.to_string().into(), Some(life));
                    let settlement =
                        fastrand::choice([value, Settlement::Absent, Settlement::Release]).unwrap();
                    let real = store.settle(route, &key, lease.clone(), settlement.clone()).await;
                    assert_eq!(
                        model.settle(&key, lease, settlement, now),
                        real.unwrap(),
                        "step {step}"
                    );
                    fills += usize::from(model.values.get(&key, now).is_some());
                }
                6 => {
                    invalidator.revoke_leases(&routed).await.unwrap();
                    model.leases.0.clear();
                }
                7 => {
                    redis.call(&[b"DEL", &key]).await.unwrap();
                    model.values.0.clear();
                }
                _ => {}
            }
            let expected = model.values.get(&key, now).cloned().map_or(Value::Nil, Value::Text);
            assert_eq!(redis.call(&[b"GET", &key]).await.unwrap(), expected, "step {step}");
        }
        assert!(fills > 20);
    });
}

#[test]
fn entries_for_one_key_in_one_script_call_see_each_other() {
    against_redis(async |cache, redis, server| {
        let (invalidator, route) =
            (Invalidator::new(cache, redis), cache.routes().guarded().next().unwrap().clone());
        let keys = ["b:1", "b:2", "b:1", "b:1"]
            .map(|key| RoutedKey { route: route.clone(), key: key.into() });
        let open_misses = || ["b:1", "b:2"].map(|key| server.open_misses(key, "fresh_misses"));
        join_all(keys.iter().map(|key| count_miss(&invalidator, key, MissKind::Untrusted))).await;
        assert_eq!(open_misses(), [3, 1]);
        let guard = FillGuard::new(cache, &invalidator);
        let fill = async |it: &RoutedKey| {
            let words = ["SET".into(), it.key.clone(), "v".into()].into();
            guard.store(it, &[Write { effect: Effect::Set, words }], false).await
        };
        try_join_all(keys[..3].iter().map(fill)).await.unwrap();
        assert_eq!(open_misses(), [1, 0]);
        assert!(server.call("INFO commandstats").contains("cmdstat_eval:calls=2,"));
        assert!(server.call("INFO commandstats").contains("cmdstat_evalsha:calls=2,"));
    });
}

#[test]
fn terms_and_the_stream() {
    against_redis(async |cache, redis, server| {
        let (stream, route) =
            (ChangeStream::new(cache, redis), &cache.routes().iter().next().unwrap().clone());
        let (mut model, mut ids, mut outcomes) = (RedisModel::default(), vec![None], Vec::new());
        let lineage = |state: Option<LeaderState>| state.map(|it| it.lineage);
        for step in 0..1000_u64 {
            let (term, id) = (
                fastrand::u8(..2).to_string(),
                ids[fastrand::usize(ids.len().saturating_sub(4)..ids.len())],
            );
            match fastrand::u8(..12) {
                0 => assert_eq!(
                    lineage(stream.claim(&term).await.unwrap()),
                    lineage(model.claim(&term))
                ),
                1 => {
                    server.call("DEL snowshed:1:{feed}:state");
                    (model.term, model.state) = (None, None);
                }
                2 => {
                    drop(model.stream.pop_back().map(|it| {
                        server.call(&format!("XDEL snowshed:1:{{feed}}:stream {}", it.id))
                    }))
                }
                3 => {
                    let shown = |page: Page| {
                        let entries = page
                            .entries
                            .into_iter()
                            .map(|it| (it.id, it.previous, it.head.position, it.keys));
                        (entries.collect::<Vec<_>>(), page.is_last)
                    };
                    let cursor = id.filter(|_| fastrand::bool()).unwrap_or_default();
                    assert_eq!(
                        shown(stream.read(cursor, Duration::ZERO).await.unwrap()),
                        shown(model.read(cursor))
                    );
                }
                _ => {
                    let author = (fastrand::u8(..4) > 0).then_some(Author { term, last_entry: id });
                    let state = LeaderState { lineage: step.to_string(), ..Default::default() };
                    let beat = fastrand::bool().then(|| Heartbeat { state, ..Default::default() });
                    let (head, key) = (
                        Head { position: Some(step), beat, ..Head::default() },
                        Bytes::from(format!("k:{step}")),
                    );
                    let real = stream
                        .append(
                            author.as_ref(),
                            &[RoutedKey { route: route.clone(), key: key.clone() }],
                            &head,
                        )
                        .await
                        .unwrap();
                    let id = if let Appended::Yes(id) = real { Some(id) } else { None };
                    assert_eq!(
                        model.append(
                            author.as_ref(),
                            vec![(0, key)],
                            head,
                            id.unwrap_or(EntryId(0, 0))
                        ),
                        real,
                        "step {step}"
                    );
                    ids.extend(id.map(Some));
                    outcomes.push(real);
                }
            }
            assert_eq!(stream.tail().await.unwrap(), model.tail());
            assert_eq!(stream.latest_term().await.unwrap(), model.term);
            assert_eq!(lineage(stream.leader_state().await.unwrap()), lineage(model.state.clone()));
        }
        assert!(
            [Appended::Deposed, Appended::Forgotten, Appended::Undone]
                .iter()
                .all(|it| outcomes.contains(it))
        );
    });
}

#[test]
fn marks() {
    against_redis(async |cache, redis, _| {
        let (marks, mut model) = (Marks::new(cache, redis), RedisModel::default());
        let mut read = vec![model.read_mark()];
        for checkpoint in 0..200 {
            let old = &read[fastrand::usize(read.len().saturating_sub(3)..read.len())];
            let new = Mark { position: 7, term: "t".into(), checkpoint };
            let was_replaced = marks.replace(std::slice::from_ref(old), &new).await.is_ok();
            assert_eq!(was_replaced, model.replace_mark(old, &new));
            read.extend(marks.read(&[0]).await.unwrap());
            assert_eq!(read.last().unwrap().text, model.mark);
        }
    });
}
