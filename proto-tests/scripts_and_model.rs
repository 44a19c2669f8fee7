//! The simulation's model of Redis gives the same answers as the real scripts on a real Redis.

#[path = "simulation/record_model.rs"]
mod record_model;
#[path = "simulation/redis_model.rs"]
mod redis_model;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use redis_model::RedisModel;
use snowshed::cache::{
    Cache, ChangeStep, Claim, Effect, Invalidator, KeyHistory, Lease, LeaseStore, MissKind,
    OwnMisses, RecordStore, RecordedMiss, RoutedKey, Settlement, Write,
};
use snowshed::config::Config;
use snowshed::feed::{
    Appended, Author, ChangeStream, EntryId, Head, Heartbeat, LeaderState, Mark, Marks, Page,
};
use snowshed::metrics::Verdict;
use snowshed::redis::{Client, Companion, Topology};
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

/// Moves the times in a key's build record by `milliseconds`. Gives its id, unless it is gone.
async fn shift_record(cache: &Cache, redis: &Client, key: &[u8], milliseconds: i64) -> Option<u64> {
    let name = cache.keyspace.beside(Companion::BuildRecord, key);
    let stored = redis.call(&[b"GET", &name]).await.unwrap();
    let mut record: serde_json::Map<_, _> = serde_json::from_slice(stored.text()).ok()?;
    let mut last = 0;
    for (field, value) in record.iter_mut().filter(|(field, _)| field.ends_with("_until")) {
        // Going forward, only the one that real time could overtake is moved.
        if milliseconds < 0 || field == "changed_until" {
            *value = (value.as_i64().unwrap() + milliseconds).into();
        }
        last = value.as_i64().unwrap().max(last);
    }
    let (text, last) = (serde_json::to_vec(&record).unwrap(), last.to_string());
    redis.call(&[b"SET", &name, &text, b"PXAT", last.as_bytes()]).await.unwrap();
    record["id"].as_str()?.parse().ok()
}

#[test]
fn build_records() {
    against_redis(async |cache, redis, server| {
        let (store, route) =
            (RecordStore::new(cache, redis), &cache.routes().guarded().next().unwrap().clone());
        let (key, mut now, mut own) = (Bytes::from("b:1"), Instant::now(), OwnMisses::default());
        let (mut model, mut verdicts) = (RedisModel::default(), [0; 3]);
        for step in 0..3000 {
            (own.recorded, own.unrecorded) =
                (u32::from(fastrand::u8(..8) == 0), u32::from(fastrand::u8(..30) == 0));
            match fastrand::u8(..20) {
                ..5 => {
                    let real = store.miss(route, &key, MissKind::Untrusted, own).await.unwrap();
                    let RecordedMiss::Counted(id) = real else { panic!("step {step}") };
                    let record =
                        model.record(route, &key, id, now).add_lost_misses(route, own, now);
                    assert_eq!(record.miss(route, now), id, "step {step}");
                    own.record = id;
                }
                5..12 => {
                    let history =
                        [KeyHistory::Unchanged, KeyHistory::Changed][fastrand::usize(..2)];
                    let words = ["SET".into(), key.clone(), "v".into()].into();
                    let writes = [Write { effect: Effect::Set, words }];
                    let real = store.fill(route, &key, history, own, &writes).await.unwrap();
                    let record = model.record(route, &key, real.record.unwrap(), now);
                    let (verdict, life) =
                        record.add_lost_misses(route, own, now).fill(route, history, now);
                    assert_eq!(real.outcomes[0].1, Some(verdict), "step {step}");
                    assert_eq!(server.call("EXISTS b:1") == "0", life.is_zero(), "step {step}");
                    verdicts[verdict as usize] += 1;
                    // The two draw different caps, which would keep their records for different
                    // times.
                    if verdict == Verdict::Capped {
                        store.change(route, &key, ChangeStep::DeleteKey).await.unwrap();
                        shift_record(cache, redis, &key, 300_000).await;
                        model.change(route, &key, 0, now);
                    }
                }
                12..14 => {
                    store.change(route, &key, ChangeStep::DeleteKey).await.unwrap();
                    let id = shift_record(cache, redis, &key, 300_000).await.unwrap();
                    model.change(route, &key, id, now);
                    assert_eq!(server.call("EXISTS b:1"), "0");
                }
                14 => {
                    server.call("FLUSHALL");
                    model.records.clear();
                }
                _ => {
                    let seconds = fastrand::u32(1..4) * 1000;
                    shift_record(cache, redis, &key, -i64::from(seconds) * 1000).await;
                    now += Duration::from_secs(seconds.into());
                }
            }
        }
        assert!(verdicts.iter().all(|count| *count > 20), "{verdicts:?}");
    });
}

#[test]
fn entries_for_one_key_in_one_script_call_see_each_other() {
    against_redis(async |cache, redis, server| {
        let (store, route) =
            (RecordStore::new(cache, redis), &cache.routes().guarded().next().unwrap().clone());
        let keys = ["b:1", "b:2", "b:1", "b:1"].map(Bytes::from);
        let open_misses = async |key: &[u8]| {
            let name = cache.keyspace.beside(Companion::BuildRecord, key);
            let stored = redis.call(&[b"GET", &name]).await.unwrap();
            serde_json::from_slice::<serde_json::Value>(stored.text()).unwrap()["fresh"].clone()
        };
        let miss = |key| store.miss(route, key, MissKind::Untrusted, OwnMisses::default());
        try_join_all(keys.iter().map(miss)).await.unwrap();
        assert_eq!([open_misses(b"b:1").await, open_misses(b"b:2").await], [3, 1]);
        let fill = async |key: &Bytes| {
            let words = ["SET".into(), key.clone(), "v".into()].into();
            let writes = [Write { effect: Effect::Set, words }];
            store.fill(route, key, KeyHistory::Unchanged, OwnMisses::default(), &writes).await
        };
        try_join_all(keys[..3].iter().map(fill)).await.unwrap();
        assert_eq!([open_misses(b"b:1").await, open_misses(b"b:2").await], [1, 0]);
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
